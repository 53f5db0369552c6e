"""`fuse`, and the module that it returns."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from rdfml_ext._support.errors import InputError
from rdfml_ext.nn.fusion.explanation import Explanation
from rdfml_ext.nn.fusion.mode import fusing, is_channels_last


def fuse(model: nn.Module) -> "Fused":
    """The same function of the same parameters, on fused kernels. `model` is not changed.

    Convolutions take the fastest kernel for their shape. A BatchNorm runs as one pass with the
    residual addition, the ReLU, ReLU6 or LeakyReLU, and the max-pooling that follow it. All else
    runs as it is, and `explain` says which was which.

    Example:
        fast = rx.nn.fuse(model)
        logits = fast(images)
        print(fast.explain(images))
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"fuse takes an nn.Module, not {type(model).__name__}")
    return model if isinstance(model, Fused) else Fused(model)


class Fused(nn.Module):
    """A view of a model. Its layers, their names, its weights and its mode are the model's own."""

    _model: Any

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for shared in "training", "_modules", "_parameters", "_buffers":
            del vars(self)[shared]  # So that `__getattr__` finds the model's.
        vars(self)["_model"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._model, *args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Call the model once, and say what was fused and what was left."""
        explanation = Explanation(self._model)
        with fusing(self._model) as mode:
            if mode is not None:
                mode.witness = explanation.note
            self._model(*args, **kwargs)
        return explanation

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with fusing(self._model) as mode:
            output = function(*args, **kwargs)
        if (
            mode is None
            or not mode.changed_layout
            or not tree_any_only(Tensor, is_channels_last, output)
        ):
            return output
        return tree_map_only(Tensor, lambda t: t.contiguous() if is_channels_last(t) else t, output)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._model, name)
        if inspect.ismethod(found) and name.startswith("forward"):  # Such as `forward_features`.
            return functools.partial(self._run, found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            vars(self)[name] = value
        else:
            setattr(self._model, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._model[index]

    def __repr__(self) -> str:
        return f"Fused({self._model!r})"

    # A model may have its own version of each of these.

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._model._apply(*args, **kwargs)
        return self

    def _replicate_for_data_parallel(self) -> Any:
        return self._model._replicate_for_data_parallel()
