"""`rdfml export`"""

import warnings
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from rdfml_ext._support import ranks
from rdfml_ext.cli import options as o
from rdfml_ext.cli.encoders import SourceOrClassifier, Support, open_classifier, open_encoder
from rdfml_ext.cli.output import say
from rdfml_ext.export import export_model


def export(
    run: SourceOrClassifier,
    out: Annotated[Path, Option(help="The file: NAME.onnx, or NAME.pt2 for torch.export.")],
    support: Support = None,
    head: o.Head = None,
) -> None:
    """Write an encoder, or with --support a classifier, as a file for other runtimes."""
    cpu = torch.device("cpu")
    classifier = open_classifier(run, support, head, cpu)
    if classifier is None and head is not None:
        warnings.warn("--head is not used without --support", stacklevel=2)
    model = open_encoder(run, cpu) if classifier is None else classifier
    error, milliseconds = ranks.on_first_rank(lambda: export_model(model, out))
    output = "embeddings" if classifier is None else f"{len(classifier.classes)} logits"
    say(f"Wrote {out}: (N, 3, {model.input_size}, {model.input_size}) floats in [0, 1] to {output}")
    say(f"It is within {error:.1g} of the original. One image takes {milliseconds:.2f} ms here.")
