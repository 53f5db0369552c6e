"""Opening what a command's first argument names: a run, a published model or a saved classifier."""

import warnings
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

from rdfml_ext._support.errors import InputError
from rdfml_ext.data.readers import read_class_folders
from rdfml_ext.learners import FewShotClassifier, load_classifier
from rdfml_ext.methods import published_encoder
from rdfml_ext.nn import Encoder
from rdfml_ext.training import load_encoder

Source = Annotated[
    str,
    Argument(
        metavar="RUN", help="A run's folder, or a model's name such as timm:resnet18.a1_in1k."
    ),
]
SourceOrClassifier = Annotated[
    str,
    Argument(
        metavar="RUN",
        help="A run's folder, a model's name such as timm:resnet18.a1_in1k, or a saved classifier.",
    ),
]
Support = Annotated[
    Path | None,
    Option(help="A folder of class folders, with a few examples in each; or a saved classifier."),
]


def is_model_name(source: str) -> bool:
    return ":" in source and not Path(source).expanduser().exists()


def open_encoder(source: str, device: torch.device) -> Encoder:
    return (published_encoder if is_model_name(source) else load_encoder)(source).to(device)


def open_classifier(
    source: str, support: Path | None, head: str | None, device: torch.device
) -> FewShotClassifier | None:
    """None if neither is a saved classifier, and there are no examples to fit one."""
    if Path(source).is_file():
        if support is not None or head is not None:
            raise InputError(f"{source} is a fitted classifier, so it takes no --support or --head")
        return load_classifier(source).to(device)
    if support is None:
        return None
    if support.is_file():
        warnings.warn(f"{support} holds its own encoder, so {source} is not used", stacklevel=2)
        return open_classifier(str(support), None, head, device)
    examples = read_class_folders(support)
    return FewShotClassifier(open_encoder(source, device), head).fit(examples)
