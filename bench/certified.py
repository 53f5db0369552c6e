"""Certified accuracy of runs by randomised smoothing, on five-way five-shot test episodes."""

import argparse
from pathlib import Path

import torch
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.evaluation import Accuracy
from rdfml_ext.evaluation.clean import draw_episodes

RADII = 0.0, 0.25, 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="cifar-fs")
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=60, help="of one query a class")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    test, rows = rx.load_dataset(arguments.data, arguments.split).test, []
    device, tasks = (
        resolve_device(arguments.device),
        draw_episodes(test, arguments.episodes, 5, 5, 1, 0),
    )
    for run in arguments.runs:
        encoder, scores = rx.load_encoder(run).to(device), []
        classifier, size = rx.FewShotClassifier(encoder, calibrate=False), encoder.input_size
        for i in range(len(tasks)):
            classifier.fit(test.load(tasks.support[i], size), tasks.support_labels[i])
            query = test.load(tasks.query[i], size).to(device)
            classes, radii = rx.attacks.certify(
                classifier, query, sigma=arguments.sigma, samples=arguments.samples, seed=i
            )
            right = classes.cpu() == tasks.query_labels[i]
            shares = [classes < 0, *(right & (radii.cpu() >= radius) for radius in RADII)]
            scores.append([share.float().mean().item() for share in shares])
        names = "abstains", *(f"certified at {radius}" for radius in RADII)
        found = dict(zip(names, map(Accuracy.of, torch.tensor(scores).T), strict=True))
        rows.append({"run": str(run), "no noise": rx.evaluate(encoder, test), **found})
    publish(arguments.out, "certified", machine(device), rows, table(rows))


if __name__ == "__main__":
    main()
