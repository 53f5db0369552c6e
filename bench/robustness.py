"""Whether runs' robustness is real: AutoAttack, and the signs of masked gradients.

All attacks meet the same five-way five-shot test episodes. Masking shows as one step doing better
than many, as AutoAttack doing far better than PGD, or as images that withstand a huge radius.
"""

import argparse
from pathlib import Path

from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.attacks import CW, PGD, AutoAttack
from rdfml_ext.ops._backend import retain_freed_memory

EPS = 8 / 255
ATTACKS = {
    "one step": PGD(EPS, steps=1, step_size=EPS, random_start=False),
    "PGD-20": PGD(EPS),
    "margin": CW(EPS),
    "AutoAttack": AutoAttack(EPS),
    **{f"margin at {radius}/255": CW(radius / 255) for radius in (16, 32, 64)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="cifar-fs")
    parser.add_argument("--episodes", type=int, default=10, help="of 75 queries")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    test, rows = rx.load_dataset(arguments.data, arguments.split).test, []
    device = resolve_device(arguments.device)
    for run in arguments.runs:
        encoder = rx.load_encoder(run).to(device)
        found = rx.evaluate_robustness(encoder, test, attacks=ATTACKS, episodes=arguments.episodes)
        scores = {"clean": found.clean, **found.attacked}
        rows.append({"run": str(run), **{name: f"{s.mean:.1f}" for name, s in scores.items()}})
    publish(arguments.out, "robustness", machine(device), rows, table(rows))


if __name__ == "__main__":
    main()
