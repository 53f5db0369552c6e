"""Reading untrusted weight files. Nothing in one is ever executed."""

import argparse
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, first_line

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
MAX_CHECKPOINT_BYTES = 8 << 30
_CONTAINERS = ("state_dict", "model", "model_state_dict", "net")
_WRAPPERS = ("module", "_orig_mod")


def read_weights(path: Path) -> dict[str, Tensor]:
    """A file's `state_dict` on the CPU, out of any training checkpoint or wrapper around it."""
    try:
        content = _read(path)
    except pickle.UnpicklingError:
        raise InputError(
            "is damaged, or holds Python objects that could run code, and was not opened; "
            "save model.state_dict() instead"
        ) from None
    except Exception as error:  # A damaged file can make a parser raise anything.
        raise InputError(f"cannot be read as a checkpoint: {first_line(error)}") from None
    for _ in range(2):
        if isinstance(content, Mapping):
            inner = (content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping))
            content = next(inner, content)
    if (
        not isinstance(content, Mapping)
        or not content
        or not all(
            isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
        )
    ):
        raise InputError(f"holds no state_dict, at the top or under {', '.join(_CONTAINERS)}")
    return dict(content)


def _read(path: Path) -> Any:
    size = path.stat().st_size
    is_safetensors = path.suffix.lower() == ".safetensors"
    if not is_safetensors and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_CHECKPOINT_BYTES:
        raise InputError(f"over the limit of {MAX_CHECKPOINT_BYTES >> 30} GB")
    if is_safetensors:
        return safetensors.torch.load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def match_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`weights` under the model's own keys, after checking that they are all there and fit."""
    given = {_unwrapped(key): tensor for key, tensor in weights.items()}
    expected = model.state_dict(keep_vars=True)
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
            raise InputError(f"has no weight {key!r}, which {type(model).__name__} needs")
        if tensor.shape != own.shape:
            raise InputError(
                f"{key!r} has shape {tuple(tensor.shape)}, "
                f"but {type(model).__name__} needs {tuple(own.shape)}"
            )
        if (
            tensor.layout != torch.strided
            or tensor.is_meta
            or tensor.is_quantized
            or tensor.is_complex()
        ):
            raise InputError(f"{key!r} is not a dense tensor of real numbers")
        matched[key] = tensor
    if given:
        raise InputError(
            f"has a weight {next(iter(given))!r}, for which {type(model).__name__} has no place"
        )
    return matched
