"""What a shipped classifier gives on the test classes: calibration, rejection and latency."""

import argparse
import tempfile
from pathlib import Path

import torch
from measure import machine, publish, table
from torch import Tensor, nn

import rdfml_ext as rx
from rdfml_ext.data import sample_episodes
from rdfml_ext.data.embedding import embed_images

EPISODES, BINS, PER_CLASS = 300, 15, 200


class _Lookup(nn.Module):
    """Gives stored embeddings for "images" that hold their own row's number."""

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(self, images: Tensor) -> Tensor:
        return self.embeddings[(images[:, 0, 0, 0] * len(self.embeddings)).round().long()]

    def images(self, rows: Tensor) -> Tensor:
        return (rows / len(self.embeddings)).view(-1, 1, 1, 1)


def calibration_error(confidences: Tensor, right: Tensor) -> float:
    bins = (confidences * BINS).long().clamp_max(BINS - 1)
    gaps = torch.zeros(BINS).index_add_(0, bins, confidences - right.float())
    return float(gaps.abs().sum() / len(confidences))


def measure(run: Path, test: rx.ImageSet) -> dict[str, object]:
    encoder, cpu = rx.load_encoder(run), torch.device("cpu")
    lookup = _Lookup(embed_images(encoder, test, torch.arange(len(test)), encoder.input_size, cpu))
    stand_in = rx.nn.Encoder(rx.EncoderSpec("custom", input_size=1, mean=0.0, std=1.0), lookup)
    stand_in.learner, stand_in.calibration = encoder.learner, encoder.calibration
    classifier, rng = rx.FewShotClassifier(stand_in), torch.Generator().manual_seed(0)
    row: dict[str, object] = {"run": str(run)}
    for shots in 1, 5:
        tasks, found = sample_episodes(test.members, EPISODES, 5, shots, 15, rng), []
        for support, query in zip(tasks.support, tasks.query, strict=True):
            classifier.fit(lookup.images(support), tasks.support_labels[0])
            found.append(classifier.predict_proba(lookup.images(query)))
        confidences, answers = torch.cat(found).max(1)
        error = calibration_error(confidences, answers == tasks.query_labels.flatten())
        row[f"{shots}-shot calibration error"] = f"{error:.3f}"
    tasks, shares = sample_episodes(test.members, EPISODES, 10, 20, 40, rng), []
    for support, query in zip(tasks.support, tasks.query, strict=True):  # Five classes are known.
        classifier.fit(lookup.images(support[:100]), tasks.support_labels[0, :100])
        shares.append(
            classifier.assess(lookup.images(query), reject=0.05)[1].view(2, -1).float().mean(1)
        )
    known, unseen = (100 * torch.stack(shares).mean(0)).tolist()
    row |= {"% of known rejected": f"{known:.1f}", "% of unseen rejected": f"{unseen:.1f}"}
    shipped = rx.FewShotClassifier(encoder).fit(test.subset(range(5), 5))
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ".onnx", ".pt2":
            row[f"{suffix} ms"] = (
                f"{rx.export_model(shipped, Path(folder, f'a{suffix}')).milliseconds:.2f}"
            )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    test = rx.load_dataset(arguments.data, "cifar-fs").test
    rows = [
        measure(run, test.subset(range(len(test.classes)), PER_CLASS)) for run in arguments.runs
    ]
    publish(arguments.out, "classifier", machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
