"""One run's attacked accuracy, under each protocol that robust few-shot work is scored by."""

import argparse
import copy
from collections import defaultdict
from pathlib import Path

import torch
from measure import machine, publish, table
from torch import Tensor, nn

import rdfml_ext as rx
from rdfml_ext.attacks import PGD, AutoMargin
from rdfml_ext.evaluation.clean import draw_episodes
from rdfml_ext.ops._backend import retain_freed_memory

EPS = 8 / 255
CIFAR_STD = 0.267  # A radius in normalised units is this much of one in pixels.


class OnBatchStatistics(nn.Module):
    """An encoder whose BatchNorm layers use the statistics of whatever batch they get."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(encoder)
        for layer in self.encoder.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean = layer.running_var = None
                layer.track_running_stats = False

    def classifier(self, support: Tensor, labels: Tensor) -> nn.Module:
        self.support, self.labels = self.encoder(support).detach(), labels
        return self

    def forward(self, images: Tensor) -> Tensor:
        return rx.ops.proto_logits(self.support[None], self.labels, self.encoder(images)[None], 5)[
            0
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--episodes", type=int, default=10, help="of 75 queries")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    test = rx.load_dataset(arguments.data, "cifar-fs").test
    encoder = rx.load_encoder(arguments.run).requires_grad_(False)
    tasks, batchwise = (
        draw_episodes(test, arguments.episodes, 5, 5, 15, 0),
        OnBatchStatistics(encoder),
    )
    right: dict[str, list[Tensor]] = defaultdict(list)
    for i in range(arguments.episodes):
        support = test.load(tasks.support[i]), tasks.support_labels[i]
        images, labels = test.load(tasks.query[i]), tasks.query_labels[i]
        mean, logistic = (
            rx.FewShotClassifier(encoder, head, calibrate=False).fit(*support)
            for head in ("nearest-mean", "logistic")
        )
        transductive = batchwise.classifier(*support).eval()
        protocols = {  # the attack, the model that it meets, and the one that is scored
            "AutoMargin": (AutoMargin(EPS), mean, mean),
            "PGD-20 alone": (PGD(EPS), mean, mean),
            "PGD-10, batch statistics": (PGD(EPS, steps=10), transductive, transductive),
            "AutoMargin, logistic head": (AutoMargin(EPS), logistic, logistic),
            "PGD-20, logistic head": (PGD(EPS), logistic, logistic),
            "AutoMargin, another head scored": (AutoMargin(EPS), mean, logistic),
            "AutoMargin, normalised radius": (AutoMargin(EPS * CIFAR_STD), mean, mean),
        }
        for name, (attack, victim, scored) in protocols.items():
            adversarial = attack(victim, images, labels, seed=i)[0]
            answers = torch.stack([scored(own).argmax(1) for own in (images, adversarial)])
            right[name].append(answers == labels)
    rows = []
    for name, parts in right.items():
        clean, attacked = 100 * torch.cat(parts, 1).double().mean(1)
        rows.append({"protocol": name, "clean": f"{clean:.1f}", "attacked": f"{attacked:.1f}"})
    publish(arguments.out, "protocols", machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
