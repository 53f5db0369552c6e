"""Running a teacher at another input size, and only as far as one of its layers."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from rdfml_ext._support.devices import copy_of
from rdfml_ext.nn.preprocess import resize
from rdfml_ext.pool.loaded import LoadedTeacher, as_vectors


class Cut(NamedTuple):
    """Where and how a teacher's features are taken."""

    size: int  # the side of its input
    layer: str
    side: str  # the layer's "input" or "output"
    pooling: str  # "mean", or "first" for the first of a transformer's tokens
    macs: int
    sound: bool  # whether it is a fair choice where there are no images to choose by

    def __str__(self) -> str:
        place = "features" if self.side == "input" or not self.layer else self.layer
        return f"{place}, first token" if self.pooling == "first" else place


class _Reached(Exception):  # Not an error: it ends the forward pass.
    pass


class CutTeacher(nn.Module):
    """Maps images in [0, 1] to one (N, D) tensor for each of some cuts of one size."""

    def __init__(self, teacher: LoadedTeacher, cuts: Sequence[Cut]) -> None:
        super().__init__()
        self.teacher, self.cuts, self.size = refitted(teacher, cuts[0].size), cuts, cuts[0].size

    def forward(self, images: Tensor) -> list[Tensor]:
        found: dict[Cut, Tensor] = {}

        def take(cut: Cut, _: nn.Module, inputs: Any, output: Any = None) -> None:
            tensor = inputs[0] if cut.side == "input" else self.teacher.tensor_of(cut.layer, output)
            # A copy, since the next layer may work in place.
            found[cut] = (tensor[:, 0] if cut.pooling == "first" else as_vectors(tensor)).clone()
            if len(found) == len(self.cuts):
                raise _Reached

        with ExitStack() as hooks, suppress(_Reached):
            for cut in self.cuts:
                layer = self.teacher.model.get_submodule(cut.layer)
                when = "forward_pre" if cut.side == "input" else "forward"
                register = getattr(layer, f"register_{when}_hook")
                hooks.enter_context(register(functools.partial(take, cut)))
            run_at_any_size(self.teacher, resize(images, self.size, "bicubic"))
        return [found[cut] for cut in self.cuts]


def resized(teacher: LoadedTeacher, size: int) -> LoadedTeacher:
    """timm's transformers take another size only once their position tables are resampled."""
    names = [n for n, m in teacher.model.named_modules() if hasattr(m, "set_input_size")]
    if names and size != teacher.preprocess.size:
        teacher = copy_of(teacher)
        teacher.model.get_submodule(names[0]).set_input_size(img_size=(size, size))  # type: ignore[operator]
    return teacher.requires_grad_(False) if names else teacher


def refitted(teacher: LoadedTeacher, size: int) -> LoadedTeacher:
    """Resize the teacher, and fit its guard, if it has one, at that size."""
    guard, teacher = teacher.guard, resized(teacher, size)
    if guard is not None and guard.size != size:
        teacher = copy_of(teacher)
        teacher.protect(guard.images, size)
    return teacher


def resamples_positions(teacher: LoadedTeacher) -> bool:
    """Say whether its library has a way to fit it to another size. To run at one is not enough."""
    timm = any(hasattr(layer, "set_input_size") for layer in teacher.model.modules())
    return timm or bool(teacher.resampling_options())


def run_at_any_size(teacher: LoadedTeacher, images: Tensor) -> None:
    teacher.call_model(teacher.preprocess.normalise(images))
