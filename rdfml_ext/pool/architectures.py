"""A model from an architecture and a checkpoint."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from rdfml_ext._support.errors import InputError, check_keys, first_line
from rdfml_ext.pool.checkpoints import read_tensors
from rdfml_ext.pool.matching import locate_weights, match_weights
from rdfml_ext.pool.sources import Builder, source_of

MAX_PARAMETERS = 1_000_000_000


def _parameters_without_storage() -> RemovableHandle:
    """Each is swapped as it is registered, before any of its pages has been written."""
    thread = threading.get_ident()

    def swap(_layer: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return nn.Parameter(weight.to("meta")) if threading.get_ident() == thread else None

    return register_module_parameter_registration_hook(swap)


def outline(build: Builder) -> nn.Module:
    """The model with no storage behind it, to check sizes before anything is allocated."""
    try:
        try:
            with torch.device("meta"):
                model = build()
        except (NotImplementedError, RuntimeError):  # Some constructors read their own tensors.
            with _parameters_without_storage():
                model = build()
    except TypeError as error:
        raise InputError(f"arch_args do not suit the architecture: {first_line(error)}") from None
    count = sum(parameter.numel() for parameter in model.parameters())
    if count > MAX_PARAMETERS:
        raise InputError(
            f"the model would have {count:,} parameters, over the limit of {MAX_PARAMETERS:,}"
        )
    return model


def load_model(
    path: Path, arch: str | Callable[..., nn.Module], arguments: Mapping[str, Any], input_size: int
) -> nn.Module:
    tensors = read_tensors(path)
    if isinstance(arch, str):
        build, weights = _named(path, tensors, arch, arguments, input_size)
        try:
            match_weights(outline(build), weights)
        except InputError as error:
            if ":" in arch or "has no weight" not in str(error):
                raise
            raise InputError(
                f"{error}; for a class of your own, pass it as arch=, or use --model-class"
            ) from None
        model = build()
    else:
        model = arch(**arguments)
        weights = locate_weights(model, tensors, path)
    model.load_state_dict(match_weights(model, weights))
    return model


def _named(
    path: Path, tensors: dict[str, Tensor], arch: str, given: Mapping[str, Any], input_size: int
) -> tuple[Builder, dict[str, Tensor]]:
    """A builder whose head is the size of the file's, or absent if that has none."""
    source, name = source_of(arch)
    check_keys("arch_args", given, source.arguments)
    arguments = {**source.infer_arguments(name, tensors, given), **given}

    def sized(classes: Any) -> Builder:
        return lambda: source.architecture(name, input_size, **arguments | {"num_classes": classes})

    if classes := given.get("num_classes"):
        return sized(classes), locate_weights(outline(sized(classes)), tensors, path)
    two_way, three_way = outline(sized(2)), outline(sized(3)).state_dict()
    heads = [key for key, own in two_way.state_dict().items() if own.shape != three_way[key].shape]
    weights = locate_weights(two_way, tensors, path)
    stored = [weights[key] for key in heads if key in weights and weights[key].dim()]
    if stored and "num_classes" not in given:
        return sized(len(stored[-1])), weights

    def headless() -> nn.Module:
        model = sized(2)()
        for key in heads:
            model.set_submodule(key.rpartition(".")[0], nn.Identity())
        model.num_classes = 0  # type: ignore[assignment]
        return model

    return headless, {key: tensor for key, tensor in weights.items() if key not in heads}
