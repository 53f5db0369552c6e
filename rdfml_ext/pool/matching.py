"""Finding an architecture's weights among a checkpoint's tensors."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError

# DataParallel and torch.compile add these anywhere in a key.
_WRAPPERS = ("module", "_orig_mod")
# Only a tie-break, between several complete sets of weights in one file.
_PREFERRED = ("state_dict", "model", "model_state_dict", "net")
# The two tensors from which pruning and weight norm compute a weight.
_PRUNED = re.compile(r"(.+)_orig")
_NORMED = re.compile(r"(.+)_v|(.*)parametrizations\.(\w+)\.original1")


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _computed(tensors: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """With each pruned or weight-normed layer's weight, unless the model has those parts too."""
    result, leaves = dict(tensors), {key.rpartition(".")[2] for key in wanted}
    for key, tensor in tensors.items():
        if key.rpartition(".")[2] in leaves:
            continue
        if (match := _PRUNED.fullmatch(key)) and f"{match[1]}_mask" in tensors:
            result[match[1]] = result.pop(key) * result.pop(f"{match[1]}_mask")
        elif match := _NORMED.fullmatch(key):
            length = key[:-1] + ("g" if match[1] else "0")
            if length in tensors and tensors[length].dim() in (0, tensor.dim()):
                gain = result.pop(length).float()
                norm = result.pop(key).float().square().sum_to_size(gain.shape).sqrt()
                result[match[1] or match[2] + match[3]] = tensor * gain / norm
    return result


def locate_weights(
    model: nn.Module, tensors: Mapping[str, Tensor], where: object
) -> dict[str, Tensor]:
    """The tensors under the prefix at which most of the model's keys are found, less that prefix.

    `where` names the file in a warning, if it holds several such sets.
    """
    wanted = {_unwrapped(key): own.shape for key, own in model.state_dict().items()}
    try:
        given = _computed({_unwrapped(key): tensor for key, tensor in tensors.items()}, wanted)
    except RuntimeError:
        raise InputError("the parts of a pruned or weight-normed layer do not fit") from None
    found, fitting = Counter[str](), Counter[str]()
    for key, tensor in given.items():
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", key))]:
            if key[start:] in wanted and not key.endswith("num_batches_tracked"):
                found[key[:start]] += 1
                fitting[key[:start]] += tensor.shape == wanted[key[start:]]
    most = max(((found[prefix], fitting[prefix]) for prefix in found), default=None)
    prefixes = [prefix for prefix in found if (found[prefix], fitting[prefix]) == most] or [""]

    def rank(prefix: str) -> list[int]:
        parts = prefix.split(".")[:-1]
        return [_PREFERRED.index(p) if p in _PREFERRED else len(_PREFERRED) for p in parts]

    prefix, *others = sorted(prefixes, key=rank)
    if others:
        names = ", ".join(repr(other.rstrip(".")) for other in others[:4])
        warnings.warn(
            f"{where}: took the weights under {prefix.rstrip('.')!r}, and not those under {names}; "
            "to use those, save them in a file of their own",
            stacklevel=2,
        )
    rivals = tuple(other for other in others if not prefix.startswith(other))
    given = {key: tensor for key, tensor in given.items() if not key.startswith(rivals)}
    own = {
        key.removeprefix(prefix): tensor for key, tensor in given.items() if key.startswith(prefix)
    }
    beside = [
        key
        for key in given
        if not key.startswith(prefix) and key.endswith("weight") and given[key].dim() > 1
    ]
    if beside and not others:
        warnings.warn(
            f"{where}: took the weights under {prefix.rstrip('.')!r}, and left out the layers "
            f"beside them, such as {beside[0]!r}",
            stacklevel=2,
        )
    return own


def match_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Located `weights` under the model's own keys, after checking that they are all there and fit.

    A surplus layer is an error. Other surplus tensors, such as a loss's weights, are left out.
    """
    given, expected, name = dict(weights), model.state_dict(keep_vars=True), type(model).__name__
    # safetensors stores tied weights under one of their names.
    shared = {
        id(own): given[_unwrapped(key)] for key, own in expected.items() if _unwrapped(key) in given
    }
    matched = {}
    for key, own in expected.items():
        tensor = given.pop(_unwrapped(key), shared.get(id(own)))
        if tensor is None and key.endswith("num_batches_tracked"):
            tensor = torch.tensor(0)
        if tensor is None:
            raise InputError(f"has no weight {key!r}, which {name} needs")
        if tensor.shape != own.shape:
            raise InputError(
                f"{key!r} has shape {tuple(tensor.shape)}, but {name} needs {tuple(own.shape)}"
            )
        if (
            tensor.layout != torch.strided
            or tensor.is_meta
            or tensor.is_quantized
            or tensor.is_complex()
        ):
            raise InputError(f"{key!r} is not a dense tensor of real numbers")
        matched[key] = tensor
    parts = {_unwrapped(key).partition(".")[0] for key, _ in model.named_modules()}
    for key in given:
        first, leaf = key.partition(".")[0], key.rpartition(".")[2]
        is_weight = leaf in ("weight", "bias", "gamma", "running_mean")
        if is_weight and (first in parts or first.isdigit() or _is_layer(key, given)):
            raise InputError(f"has a weight {key!r}, for which {name} has no place")
    return matched


def _is_layer(key: str, tensors: Mapping[str, Tensor]) -> bool:
    """A lone vector called `weight` belongs to a loss. A layer has a matrix, or a bias too."""
    return tensors[key].dim() > 1 or key.endswith("bias")
