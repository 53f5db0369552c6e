"""One member of a pool."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import copy_of
from rdfml_ext._support.errors import InputError, check_count, first_line
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.seeds import seeded
from rdfml_ext._support.storage import checksum
from rdfml_ext.nn.preprocess import Preprocess, check_images
from rdfml_ext.pool.architectures import load_model
from rdfml_ext.pool.frozen import FrozenTeacher
from rdfml_ext.pool.sources import source_of

Channels = float | Sequence[float]


@dataclass(frozen=True)
class TeacherFacts:
    num_classes: int  # zero without a head
    nbytes: int
    checksum: int


class Teacher:
    """A model and the preprocessing that it was trained with. The model is never changed.

    Args:
        model: A module that maps a batch of images to logits or, if it has no head, to features;
            or a function that builds one whenever it is needed.
        input_size: The side that images are resized to.
        mean, std: One value, or one a channel, applied to images in [0, 1].
        features: The name of a layer whose output serves as the model's features. By default
            they are the input of the layer that gives the logits.
        name: What messages and audits call it.
        bgr: Whether it takes its colours in reverse order, which `mean` and `std` then follow.
        logits: Whether its output is logits. By default this is worked out from its last layers.

    Example:
        >>> teacher = rx.Teacher(rx.nn.Conv4(8, num_classes=5), input_size=32, mean=0.5, std=0.25)
        >>> teacher.load()(torch.rand(2, 3, 64, 64)).shape
        torch.Size([2, 5])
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
        bgr: bool = False,
        logits: bool | None = None,
    ) -> None:
        if not callable(model):
            raise InputError(f"a teacher must be an nn.Module, not {type(model).__name__}")
        self._build = functools.partial(copy_of, model) if isinstance(model, nn.Module) else model
        self._preprocess = Preprocess(input_size, mean, std, bgr=bgr)
        self._features, self._logits, self.input_size = features, logits, input_size
        self.name = name or type(model).__name__
        self._facts: TeacherFacts | None = None
        self._natural: Tensor | None = None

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
        bgr: bool = False,
    ) -> "Teacher":
        """Weights in a safetensors or PyTorch file, read each time they are needed.

        `arch` is "conv4", "resnet12", "torchvision:NAME", "timm:NAME", or your own class. A named
        one gets a head of the checkpoint's size, or none if that has none.
        """
        build = functools.partial(load_model, Path(path), arch, dict(arch_args or {}), input_size)
        settings: dict[str, Any] = {"mean": mean, "std": std, "features": features, "bgr": bgr}
        return cls(build, input_size=input_size, name=str(path), **settings)

    @classmethod
    def from_name(cls, name: str, *, features: str | None = None) -> "Teacher":
        """A published model with its own preprocessing.

        `name` is such as "torchvision:resnet18", "timm:resnet18.a1_in1k", "hf:microsoft/resnet-50",
        or "hf:./folder" for what `save_pretrained` or a Trainer wrote.
        """
        try:
            source, model = source_of(name)
            build, preprocessing = source.published(model)
            return cls(build, **preprocessing, features=features, name=name)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{name}: {first_line(error)}") from None

    def __repr__(self) -> str:
        return f"Teacher({self.name!r})"

    def guarded(self, images: Tensor) -> "Teacher":
        """The same model, held to what these natural (N, 3, H, W) images ask of it.

        That disarms most backdoors. A few dozen images are enough, and they need no labels.
        """
        check_images(images)
        check_count("the number of images", len(images), 2)
        twin = copy.copy(self)
        twin._natural = images.detach().cpu()
        return twin

    def load(self) -> FrozenTeacher:
        """A fresh frozen copy on the CPU."""
        try:
            with seeded("teacher"), torch.inference_mode(False), warnings.catch_warnings():
                if self._facts is not None:  # The first load has said all that there is to say.
                    warnings.simplefilter("ignore")
                preprocess = copy.deepcopy(self._preprocess)
                model = FrozenTeacher(
                    self._build(), preprocess, self._features, self._logits, self.name
                )
                if self._natural is not None:
                    model.protect(self._natural, self.input_size)
        except (InputError, OSError) as error:
            kind = type(error) if isinstance(error, InputError) else InputError
            raise kind(f"{self.name}: {first_line(error)}") from error
        if self._facts is None:
            tensors = [*model.parameters(), *model.buffers()]
            total = self.input_size
            for tensor in tensors:
                total = checksum(tensor, total)
            self._facts = TeacherFacts(model.num_classes, sum(t.nbytes for t in tensors), total)
        return model

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that its answers depend on."""
        guard = None if self._natural is None else checksum(self._natural)
        return self.facts.checksum, self._features, self._preprocess.bgr, guard

    @property
    def family(self) -> tuple[int, int]:
        """Equal for teachers of one architecture and input size, and seldom for others."""
        return self.facts.nbytes, self.input_size

    @property
    def facts(self) -> TeacherFacts:
        """What is remembered of the model once it has been loaded."""
        if self._facts is None:
            self.load()
        assert self._facts is not None
        return self._facts
