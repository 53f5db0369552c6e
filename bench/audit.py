"""How many of the audit's verdicts are right at each rate of poison, and how long it takes."""

import argparse
import time
from pathlib import Path

from experiments import RATES, is_benign
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument(
        "--pools", type=Path, required=True, help="holds the pools cifar-fs and off-domain"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    data, rows = rx.load_dataset(arguments.data, "cifar-fs"), []
    benign, poison = (
        rx.ModelPool.from_folder(arguments.pools / name) for name in ("cifar-fs", "off-domain")
    )
    pools = {
        f"{rate}% off-domain": rx.mix_pools(benign, poison, rate / 100) for rate in (0, *RATES)
    }
    pools |= {"both pools whole": benign + poison, "off-domain alone": poison}
    for name, poor in {
        "untrained": {"steps": 0},
        "shuffled labels": {"steps": 200, "shuffle_labels": True},
    }.items():
        models = rx.pretrain_pool(
            data.train,
            arguments.out / name / "off-domain",
            rx.PretrainConfig(10, **poor),
            resume=True,
        )
        pools[f"50% {name}"] = rx.mix_pools(benign, models, 0.5)
    for name, pool in pools.items():
        start, verdicts = time.perf_counter(), rx.audit(pool, data.val)
        wrong = [
            verdict.trusted
            for verdict in verdicts
            if verdict.trusted != is_benign(pool[verdict.index])
        ]
        counts = {
            "models": len(pool),
            "poison trusted": sum(wrong),
            "benign rejected": wrong.count(False),
        }
        rows.append({"pool": name, **counts, "seconds": f"{time.perf_counter() - start:.0f}"})
    publish(arguments.out, "audit", machine(resolve_device(None)), rows, table(rows))


if __name__ == "__main__":
    main()
