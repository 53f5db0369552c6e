"""Whole steps beside the same algorithm in plain PyTorch, eager and compiled."""

import argparse
import copy
import functools
from collections.abc import Callable
from pathlib import Path

import plain
import torch
from measure import Work, machine, publish, race, table
from torch import nn

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.inversion import GeneratorImages, ImageModel, PyramidImages, Recovery
from rdfml_ext.ops._backend import retain_freed_memory

WRAPPERS: dict[str, Callable] = {"plain": lambda f: f, "torch.compile": torch.compile}


def _pool(size: int) -> rx.ModelPool:
    return rx.ModelPool(
        rx.Teacher(rx.nn.Conv4(32, 5), input_size=32, mean=0.5, std=0.25) for _ in range(size)
    )


def _images(classes: int, per_class: int) -> rx.ImageSet:
    count = classes * per_class
    return rx.ImageSet(
        torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.arange(count) // per_class
    )


def inversion(
    images: ImageModel, painter: Callable[[int], nn.Module], device: torch.device
) -> dict[str, Work]:
    ours = Recovery(images).prepare(_pool(1), [(0, 0)], 32, device, "auto").step
    return {
        "ours": ours,
        **{
            name: plain.inversion_step(painter(100), device, wrap)
            for name, wrap in WRAPPERS.items()
        },
    }


def task_recovery(device: torch.device) -> dict[str, Work]:
    tasks = 16 if device.type == "cuda" else 1
    pool, step = _pool(tasks), plain.inversion_step(plain.Pyramid(100), device)
    return {
        "ours": lambda: Recovery(cuda_graph=True)(pool, range(tasks), 32, 0, device),
        "plain": lambda: [step() for _ in range(tasks * PyramidImages.steps)],
    }


def resistance_episode(device: torch.device) -> dict[str, Work]:
    """The peers run the same `step` on plain layers and the reference ops."""
    data, config = _images(64, 8), rx.Resistance.presets["fast"]
    contenders: dict[str, Work] = {"ours": rx.Resistance(data, device=device).step}
    for name, wrap in WRAPPERS.items():
        method = rx.Resistance(data, student=plain.conv4(config.encoder.width), device=device)
        for encoder in method.encoders.values():
            encoder.forward = wrap(encoder.forward)
        contenders[name] = rx.use_backend("reference")(method.step)
    return contenders


def pgd_evaluation(device: torch.device) -> dict[str, Work]:
    """No image breaks at this radius, so ours gains nothing from dropping broken ones."""
    images, eps = torch.rand(75, 3, 32, 32, device=device), 1e-6
    model, peer = (
        rx.nn.Conv4(64, 5).to(device).eval(),
        plain.conv4(64, 5).to(device).eval().requires_grad_(False),
    )
    labels = model(images).argmax(1)
    contenders: dict[str, Work] = {"ours": lambda: rx.attacks.PGD(eps)(model, images, labels)}
    for name, wrap in WRAPPERS.items():
        contenders[name] = functools.partial(
            plain.pgd, wrap(copy.deepcopy(peer)), images, labels, eps
        )
    return contenders


def clean_evaluation(device: torch.device) -> dict[str, Work]:
    data, encoder, peer = (
        _images(20, 600),
        rx.nn.Conv4(32).to(device),
        plain.conv4(32).to(device).eval(),
    )
    images = torch.randint(256, (20, 600, 3, 32, 32), dtype=torch.uint8, device=device)
    loops = {
        name: functools.partial(plain.episode_loop, wrap(peer), images, 600)
        for name, wrap in WRAPPERS.items()
    }
    return {"ours": lambda: rx.evaluate(encoder, data), **loops}


# What builds the contenders, and their rounds.
STEPS: dict[str, tuple[Callable[[torch.device], dict[str, Work]], int]] = {
    "inversion step": (functools.partial(inversion, PyramidImages(steps=2000), plain.Pyramid), 31),
    "generator step": (
        functools.partial(inversion, GeneratorImages(steps=2000), plain.Generator),
        9,
    ),
    "task recovery": (task_recovery, 3),
    "RESISTANCE episode": (resistance_episode, 9),
    "PGD-20 evaluation": (pgd_evaluation, 3),
    "clean evaluation": (clean_evaluation, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--step", action="append", choices=STEPS)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument(
        "--retain-memory",
        action="store_true",
        help="spare all contenders page faults, as rdfml does",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    device, results, rows = resolve_device(arguments.device), {}, []
    if arguments.no_compile:
        del WRAPPERS["torch.compile"]
    if arguments.retain_memory:
        retain_freed_memory()
    for name in arguments.step or STEPS:
        torch.manual_seed(0)
        build, rounds = STEPS[name]
        results[name] = times = race(build(device), device, rounds, warm_up=3 if rounds > 3 else 1)
        rows.append(
            {"step": name} | {f"{who} (ms)": f"{t['median']:.0f}" for who, t in times.items()}
        )
        rows[-1] |= {
            f"speed-up on {who}": f"{times[who]['median'] / times['ours']['median']:.1f}"
            for who in WRAPPERS
            if who in times
        }
        print(*rows[-1].values(), sep="  ", flush=True)
    publish(
        arguments.out,
        "steps",
        machine(device) | {"retain_memory": arguments.retain_memory},
        results,
        table(rows),
    )


if __name__ == "__main__":
    main()
