"""`rx.nn.fuse` on published architectures in float32, beside plain PyTorch and `torch.compile`."""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import plain
import torch
import torch.nn.functional as F
import torchvision
from measure import Work, machine, peak_megabytes, publish, race, speed_row, table
from torch import Tensor, nn

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device

# The architecture, the batch and the side of an image. The first three make the geometric mean.
NETWORKS = {
    "ResNet-18": ("resnet18", 32, 64),
    "ResNet-50": ("resnet50", 8, 96),
    "MobileNetV2": ("mobilenet_v2", 16, 96),
    "ResNet-50, 224": ("resnet50", 4, 224),
    "EfficientNet-B0, 224": ("efficientnet_b0", 4, 224),
    "ViT-B/32, 224": ("vit_b_32", 4, 224),
}
EPS = 8 / 255
Loss = Callable[[Tensor], Tensor]


def network(arch: str, images: Tensor) -> nn.Module:
    """Random weights, with statistics that keep activations in range as a trained model's do."""
    model = torchvision.models.get_model(arch).to(images.device).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model(torch.rand_like(images))
    return model.eval().to(memory_format=torch.channels_last)


def descend(loss: Loss, images: Tensor) -> Work:
    images = images.clone().requires_grad_()
    optimizer = torch.optim.Adam([images], 1e-3, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss(images).backward()
        optimizer.step()

    return step


def inversion(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Work]:
    fast, peer = rx.nn.fuse(model), plain.hooked_loss(copy.deepcopy(model), labels)

    def ours(x: Tensor) -> Tensor:
        with rx.BNStatLoss(fast) as stats:
            return F.cross_entropy(fast(x), labels) + stats.loss()

    losses = {"ours": ours, "plain": peer, "torch.compile": torch.compile(peer)}
    return {name: descend(loss, images) for name, loss in losses.items()}


def pgd(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Work]:
    def stepper(network: Callable[[Tensor], Tensor], move: Callable[..., Tensor]) -> Work:
        def step() -> Tensor:
            adv = images.detach().requires_grad_()
            [grad] = torch.autograd.grad(F.cross_entropy(network(adv), labels), adv)
            return move(adv.detach(), images, grad, step_size=EPS / 4, eps=EPS)

        return step

    return {
        "ours": stepper(rx.nn.fuse(model), rx.ops.pgd_step),
        "plain": stepper(model, plain.pgd_step),
        "torch.compile": stepper(torch.compile(model), torch.compile(plain.pgd_step)),
    }


STEPS = {"inversion": inversion, "PGD": pgd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--network", action="append", choices=NETWORKS)
    parser.add_argument("--step", action="append", choices=STEPS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the batch sizes")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    device, results, rows = resolve_device(arguments.device), {}, []
    for step in arguments.step or STEPS:
        gains = []
        for name in arguments.network or NETWORKS:
            torch.manual_seed(0)
            torch.compiler.reset()
            arch, batch, side = NETWORKS[name]
            images = torch.rand(max(2, int(batch * arguments.scale)), 3, side, side, device=device)
            images = images.contiguous(memory_format=torch.channels_last)
            model = network(arch, images)
            if step == "inversion" and arch.startswith("vit"):  # It has no BatchNorm.
                continue
            work = STEPS[step](model, images, torch.arange(len(images), device=device))
            work["reference"] = rx.use_backend("reference")(work["ours"])
            if arguments.no_compile:
                del work["torch.compile"]
            times = results[f"{step}, {name}"] = race(work, device, arguments.rounds)
            peaks = (f"{peak_megabytes(work[who], device):.0f}" for who in ("ours", "plain"))
            rows.append(
                speed_row(f"{step}, {name}", times) | {"MB, ours / plain": " / ".join(peaks)}
            )
            print(*rows[-1].values(), sep="  ", flush=True)
            if name in list(NETWORKS)[:3]:
                gains.append(times["plain"]["median"] / times["ours"]["median"])
        if len(gains) == 3:
            mean = f"{statistics.geometric_mean(gains):.2f}"
            rows.append({"work": f"{step}, geometric mean of the first three", "over plain": mean})
    publish(arguments.out, "networks", machine(device), results, table(rows))


if __name__ == "__main__":
    main()
