"""`rx.nn.fuse` on published architectures in float32, beside plain PyTorch and its peers."""

import argparse
import statistics
from pathlib import Path

import network_steps
import torch
import torchvision
from measure import machine, peak_megabytes, publish, race, speed_row, table
from torch import Tensor, nn

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device

# The architecture, the batch and the side of an image. The first three make the geometric mean.
NETWORKS = {
    "ResNet-18": ("resnet18", 32, 64),
    "ResNet-50": ("resnet50", 8, 96),
    "MobileNetV2": ("mobilenet_v2", 16, 96),
    "ResNet-50, 224": ("resnet50", 4, 224),
    "MobileNetV2, 224": ("mobilenet_v2", 4, 224),
    "EfficientNet-B0, 224": ("efficientnet_b0", 4, 224),
    "ViT-B/32, 224": ("vit_b_32", 4, 224),
    "ResNet-18, a few": ("resnet18", 4, 64),
    "ResNet-18, one": ("resnet18", 1, 224),
    "MobileNetV2, one": ("mobilenet_v2", 1, 224),
}
_SMALL, _LARGE = list(NETWORKS)[:3], ["ResNet-50, 224", "MobileNetV2, 224", "EfficientNet-B0, 224"]
STEPS = {
    "inversion": (network_steps.inversion, _SMALL + _LARGE),
    "PGD": (network_steps.pgd, [*_SMALL, *_LARGE, "ViT-B/32, 224"]),
    "unfrozen PGD": (network_steps.unfrozen_pgd, ["ResNet-18"]),
    "adversarial training": (network_steps.adversarial_training, ["ResNet-18"]),
    "training": (network_steps.training, ["ResNet-18, a few"]),
    "MAML": (network_steps.maml, ["ResNet-18, a few"]),
    "inference": (
        network_steps.inference,
        ["ResNet-50, 224", "ResNet-18, one", "MobileNetV2, one"],
    ),
}


def network(arch: str, images: Tensor) -> nn.Module:
    """Random weights, with statistics that keep activations in range as a trained model's do."""
    model = torchvision.models.get_model(arch).to(images.device).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model(torch.rand_like(images))
    return model.eval().to(memory_format=torch.channels_last)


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
        (contenders, names), gains = STEPS[step], []
        for name in (name for name in names if name in (arguments.network or names)):
            torch.manual_seed(0)
            torch.compiler.reset()
            arch, batch, side = NETWORKS[name]
            batch = max(min(2, batch), int(batch * arguments.scale))
            images = torch.rand(batch, 3, side, side, device=device)
            images = images.contiguous(memory_format=torch.channels_last)
            model = network(arch, images)
            work = contenders(model, images, torch.arange(batch, device=device) % 1000)
            work["reference"] = rx.use_backend("reference")(work["ours"])
            if arguments.no_compile:
                work.pop("torch.compile", None)
            times = results[f"{step}, {name}"] = race(work, device, arguments.rounds)
            peaks = (f"{peak_megabytes(work[who], device):.0f}" for who in ("ours", "plain"))
            rows.append(
                speed_row(f"{step}, {name}", times) | {"MB, ours / plain": " / ".join(peaks)}
            )
            print(*rows[-1].values(), sep="  ", flush=True)
            if name in _SMALL:
                gains.append(times["plain"]["median"] / times["ours"]["median"])
        if len(gains) == 3:
            mean = f"{statistics.geometric_mean(gains):.2f}"
            rows.append({"work": f"{step}, geometric mean of the first three", "over plain": mean})
    publish(arguments.out, "networks", machine(device), results, table(rows))


if __name__ == "__main__":
    main()
