"""`rx.nn.fuse` on published architectures, beside plain PyTorch and its peers.

Each peer runs in bfloat16 too, where the processor multiplies in it, and its faster time counts.
"""

import argparse
import statistics
from pathlib import Path

import network_steps
import torch
import torchvision
from measure import Work, machine, peak_megabytes, publish, race, speed_row, table
from preact import preact_resnet18
from torch import Tensor, nn

from rdfml_ext._support.devices import has_bfloat16, resolve_device

# The architecture, the batch and the side of an image. The first three make the geometric mean.
NETWORKS = {
    "ResNet-18": ("resnet18", 32, 64),
    "ResNet-50, 224": ("resnet50", 4, 224),
    "MobileNetV2": ("mobilenet_v2", 16, 96),
    "EfficientNet-B0, 224": ("efficientnet_b0", 4, 224),
    "ViT-B/32, 224": ("vit_b_32", 4, 224),
    "Pre-activation ResNet-18": ("preact", 32, 32),
    "ResNet-50": ("resnet50", 8, 96),
    "ResNet-18, a few": ("resnet18", 4, 64),
    "ResNet-18, one": ("resnet18", 1, 224),
}
_AVERAGED = list(NETWORKS)[:3]
STEPS = {
    "inversion": (network_steps.inversion, list(NETWORKS)[:4]),
    "PGD": (network_steps.pgd, list(NETWORKS)[:5]),
    "training": (network_steps.training, ["Pre-activation ResNet-18", "ResNet-50"]),
    "PGD-10 training": (network_steps.adversarial_training, ["Pre-activation ResNet-18"]),
    "MAML": (network_steps.maml, ["ResNet-18, a few"]),
    "inference": (network_steps.inference, ["ResNet-50, 224", "ResNet-18, one"]),
}


def network(arch: str, images: Tensor) -> nn.Module:
    """Random weights, with statistics that keep activations in range as a trained model's do."""
    model = preact_resnet18() if arch == "preact" else torchvision.models.get_model(arch)
    model.to(images.device).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model(torch.rand_like(images))
    return model.eval().to(memory_format=torch.channels_last)


def in_both_precisions(work: dict[str, Work], arch: str, device: torch.device) -> dict[str, Work]:
    """Without bfloat16 products PyTorch's own layers, a ViT's among them, are far slower in it."""
    emulating = set() if arch.startswith("vit") else {"ours"}
    takers = work.keys() - {"ONNX Runtime"} if has_bfloat16(device) else emulating
    narrow = torch.autocast(device.type, torch.bfloat16)
    return work | {f"{who}, bfloat16": narrow(own) for who, own in work.items() if who in takers}


def best_of_each(times: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    slowest_first = sorted(times, key=lambda who: -times[who]["median"])
    return dict(sorted({who.partition(",")[0]: times[who] for who in slowest_first}.items()))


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
            if arguments.no_compile:
                work.pop("torch.compile", None)
            times = race(in_both_precisions(work, arch, device), device, arguments.rounds)
            results[f"{step}, {name}"], best = times, best_of_each(times)
            for who in "ours", "plain":
                times[who]["peak_megabytes"] = peak_megabytes(work[who], device)
            peaks = (f"{times[who]['peak_megabytes']:.0f}" for who in ("ours", "plain"))
            own = (f"{times[who]['median']:.0f}" for who in times if who.startswith("ours"))
            row = speed_row(f"{step}, {name}", best) | {"ours, ms": " / ".join(own)}
            rows.append(row | {"MB, ours / plain": " / ".join(peaks)})
            print(*rows[-1].values(), sep="  ", flush=True)
            if name in _AVERAGED:
                gains.append(best["plain"]["median"] / best["ours"]["median"])
        if len(gains) == 3:
            mean = f"{statistics.geometric_mean(gains):.2f}"
            rows.append({"work": f"{step}, geometric mean of the first three", "over plain": mean})
    publish(arguments.out, "networks", machine(device), results, table(rows))


if __name__ == "__main__":
    main()
