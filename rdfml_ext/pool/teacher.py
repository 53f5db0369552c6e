"""One member of a pool."""

import copy
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.seeds import seeded
from rdfml_ext.nn.preprocess import Preprocess
from rdfml_ext.pool import architectures
from rdfml_ext.pool.checkpoints import match_weights, read_weights
from rdfml_ext.pool.frozen import FrozenTeacher

Channels = float | Sequence[float]


@dataclass(frozen=True)
class TeacherFacts:
    num_classes: int
    nbytes: int
    checksum: int


class Teacher:
    """A classifier and the preprocessing that it was trained with. The model is never changed.

    Args:
        model: A module that maps a batch of images to logits, or a function that builds one
            whenever it is needed.
        input_size: The side that images are resized to.
        mean, std: One value, or one a channel, applied to images in [0, 1].
        features: The name of a layer whose output serves as the model's features. By default
            they are the input of the layer that gives the logits.
        name: What messages and audits call it.
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        *,
        input_size: int,
        mean: Channels = 0.0,
        std: Channels = 1.0,
        features: str | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(model):
            raise InputError(f"a teacher must be an nn.Module, not {type(model).__name__}")
        self._build = (
            functools.partial(copy.deepcopy, model) if isinstance(model, nn.Module) else model
        )
        self._preprocess = Preprocess(input_size, mean, std)
        self._features, self.input_size = features, input_size
        self.name = name or type(model).__name__
        self._facts: TeacherFacts | None = None

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        arch: str | Callable[..., nn.Module],
        arch_args: Mapping[str, Any] | None = None,
        input_size: int,
        mean: Channels = 0.0,
        std: Channels = 1.0,
        features: str | None = None,
    ) -> "Teacher":
        """Weights in a safetensors, `.pt` or `.pth` file, read each time they are needed.

        `arch` is "conv4", "resnet12", "torchvision:NAME", "timm:NAME", or your own class. For a
        named one, `num_classes` defaults to the checkpoint's.
        """

        def build() -> nn.Module:
            weights, arguments = read_weights(Path(path)), dict(arch_args or {})
            if isinstance(arch, str):
                make = functools.partial(architectures.constructor, arch, input_size=input_size)
                if "num_classes" not in arguments:
                    arguments["num_classes"] = _infer_classes(
                        make(arguments | {"num_classes": 2}), weights
                    )
                construct = make(arguments)
                match_weights(architectures.outline(construct), weights)
            else:
                construct = functools.partial(arch, **arguments)
            model = construct()
            model.load_state_dict(match_weights(model, weights))
            return model

        return cls(
            build, input_size=input_size, mean=mean, std=std, features=features, name=str(path)
        )

    @classmethod
    def from_name(cls, name: str, *, features: str | None = None) -> "Teacher":
        """A published model with its own preprocessing.

        `name` is "torchvision:resnet18", "timm:resnet18.a1_in1k" or "hf:microsoft/resnet-50".
        """
        try:
            build, preprocessing = architectures.published(name)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{name}: {first_line(error)}") from None
        return cls(build, **preprocessing, features=features, name=name)

    def __repr__(self) -> str:
        return f"Teacher({self.name!r})"

    def load(self) -> FrozenTeacher:
        """A fresh frozen copy on the CPU."""
        try:
            with seeded("teacher"), torch.inference_mode(False):
                model = FrozenTeacher(
                    self._build(), copy.deepcopy(self._preprocess), self._features
                )
        except (InputError, OSError) as error:
            raise InputError(f"{self.name}: {first_line(error)}") from error
        if self._facts is None:
            tensors = [*model.parameters(), *model.buffers()]
            checksum = self.input_size
            for tensor in tensors:
                checksum = zlib.crc32(tensor.numpy().tobytes(), checksum)
            self._facts = TeacherFacts(model.num_classes, sum(t.nbytes for t in tensors), checksum)
        return model

    @property
    def facts(self) -> TeacherFacts:
        """What is remembered of the model once it has been loaded."""
        if self._facts is None:
            self.load()
        assert self._facts is not None
        return self._facts


def _infer_classes(two_way: Callable[[], nn.Module], weights: Mapping[str, torch.Tensor]) -> int:
    shapes = architectures.outline(two_way).state_dict()
    head = [key for key, tensor in shapes.items() if tensor.dim() > 1 and len(tensor) == 2][-1]
    return next((len(t) for key, t in weights.items() if key.endswith(head) and t.dim() > 1), 2)
