"""Exporting a model, and checking the file before it counts as written."""

import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rdfml_ext._support.devices import copy_of
from rdfml_ext._support.errors import InputError, check_choice, first_line
from rdfml_ext._support.files import PathLike, replacing
from rdfml_ext._support.seeds import generator
from rdfml_ext.export.runtimes import WRITERS, Runner
from rdfml_ext.inversion import Shapes
from rdfml_ext.learners import FewShotClassifier
from rdfml_ext.nn import Encoder

_TOLERANCE = 1e-3  # of the outputs' norm
_TIMED_SECONDS = 1.0


class Exported(NamedTuple):
    error: float  # the largest relative difference from the original that the check found
    milliseconds: float  # for one image, on this machine's CPU


def export_model(model: Encoder | FewShotClassifier, path: PathLike) -> Exported:
    """Write an `.onnx` or `.pt2` file, from (N, 3, S, S) floats in [0, 1] to the model's output.

    It takes any N, and runs without this library. Its metadata gives S as `input_size`, and a
    classifier's `classes` and `temperature`, each as JSON. The file is put in place only after it
    has given the model's own outputs.
    """
    file, model = Path(path).expanduser(), copy_of(model).cpu().float().eval()
    check_choice("file type", file.suffix.lower(), WRITERS)
    metadata: dict[str, Any] = {"input_size": model.input_size}
    if isinstance(model, FewShotClassifier) and model.fitted is not None:
        metadata |= {"classes": model.classes, "temperature": 1 / float(model.fitted.sharpness)}
    images = Shapes().draw(6, model.input_size, generator("export")).contiguous()
    with torch.no_grad(), replacing(file) as partial:
        expected = model(images)
        try:
            run = WRITERS[file.suffix.lower()](_traced(model, images[:2]), partial, metadata)
            found = torch.cat([run(images[:1]), run(images[1:])])
        except (InputError, OSError):
            raise
        except Exception as error:  # Each exporter and runtime has errors of its own.
            raise InputError(f"{file} was not written: {first_line(error)}") from error
        gap = float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-12)).max())
        if not gap <= _TOLERANCE:
            raise InputError(f"{file} was not written: its outputs would be off by {gap:.2g}")
        return Exported(gap, _latency(run, images[:1]))


def _traced(model: nn.Module, images: torch.Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(
        model, (images.clone(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )


def _latency(run: Runner, image: torch.Tensor) -> float:
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < 100 and sum(seconds) < _TIMED_SECONDS):
        start = time.perf_counter()
        run(image)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)
