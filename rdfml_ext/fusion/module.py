"""`fuse`, and the module that it returns."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.torch_internals import (
    LOAD_HOOKS,
    MEMBER_TABLES,
    graph_may_break,
    outside_compiler,
)
from rdfml_ext.fusion.explanation import Explanation
from rdfml_ext.fusion.scope import run_fused

T = TypeVar("T")
_NO_WORK = "it has no 2-D convolution or BatchNorm of a shape and type that the kernels take"


def fuse(model: nn.Module) -> "Fused":
    """Give a view of `model` that computes the same on fused kernels. `model` is not changed.

    Convolutions take the fastest kernel for their shape. A BatchNorm runs as one pass with the
    residual addition, the activation and the pooling that follow it. All else runs as it is, and
    `explain` says which was which. Only rounding and the clock tell the result from `model`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"fuse takes an nn.Module, not {type(model).__name__}")
    return model if isinstance(model, Fused) else Fused(model)


def unfused(model: T) -> T:
    """Give the model behind a fused view, or else `model` itself."""
    return model._model if isinstance(model, Fused) else model


def _call(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under `torch.compile` on the CPU, whose code is slower than our kernels, leave its graph."""
    if not torch.compiler.is_compiling():
        return run_fused(callee, args, kwargs)
    on_cpu = len(args) > 0 and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if on_cpu and graph_may_break():
        return _run_uncompiled(callee, args, kwargs)
    return callee(*args, **kwargs)


_run_uncompiled = outside_compiler(run_fused)


class _Forwarded:
    """A method of `nn.Module` on the view.

    It is the model's where that has its own, or `always`.
    """

    def __init__(self, name: str, always: bool) -> None:
        self._name, self._always = name, always
        self._standard: Any = vars(nn.Module)[name]

    def __get__(self, view: Any, owner: type | None = None) -> Any:
        if view is None:
            return self._standard
        method = getattr(view._model, self._name)
        inherited = isinstance(method, MethodType) and method.__func__ is self._standard
        if inherited and not self._always:
            return MethodType(self._standard, view)

        @functools.wraps(method)
        def forwarded(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            return view if result is view._model else result

        return forwarded


class _Method:
    """A method of the model, fused, under that method's own signature."""

    def __init__(self, callee: Callable[..., Any], signed_like: Callable[..., Any]) -> None:
        self._callee = callee
        self.__wrapped__ = signed_like

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._callee, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class Fused(nn.Module):
    """A view of a model. Its layers, their names, its weights and its mode are the model's own.

    Example:
        >>> layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        >>> model, images = nn.Sequential(*layers).eval(), torch.rand(2, 3, 16, 16)
        >>> fast = rx.nn.fuse(model)
        >>> torch.allclose(fast(images), model(images), atol=1e-5)
        True
    """

    _model: Any

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for shared in "training", LOAD_HOOKS, *MEMBER_TABLES:
            del vars(self)[shared]  # So that `__getattr__` finds the model's.
        vars(self)["_model"] = model
        # Trainers choose a batch's columns by the names that `forward` takes.
        vars(self)["forward"] = _Method(model, model.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self._model, args, kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Call the model once, and say what was fused, what was left, and why."""
        explanation = Explanation(self._model)
        run_fused(self._model, args, kwargs, explanation)
        if not explanation.fused and not explanation.reasons:
            explanation.note_reason(self._model, _NO_WORK)
        return explanation

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._model, name)
        if inspect.ismethod(found) and found.__self__ is self._model:
            return _Method(found, found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            vars(self)[name] = value
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._model, name)

    def __repr__(self) -> str:
        return f"Fused({self._model!r})"

    # A container stays one.

    def __bool__(self) -> bool:
        return bool(self._model)

    def __len__(self) -> int:
        return len(self._model)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._model)

    def __getitem__(self, index: Any) -> Any:
        return self._model[index]

    def __setitem__(self, index: Any, layer: nn.Module) -> None:
        self._model[index] = layer

    def __delitem__(self, index: Any) -> None:
        del self._model[index]

    def _replicate_for_data_parallel(self) -> Any:
        return self._model._replicate_for_data_parallel()


# These reach the model itself through its parent or its hooks, whether or not it overrides them.
_ALWAYS_FORWARDED = re.compile(r"train|_?apply|.*state_dict.*")
for _name, _member in vars(nn.Module).items():
    _always = bool(_ALWAYS_FORWARDED.fullmatch(_name))
    if inspect.isfunction(_member) and _name not in vars(Fused) and (_always or _name[0] != "_"):
        setattr(Fused, _name, _Forwarded(_name, _always))
