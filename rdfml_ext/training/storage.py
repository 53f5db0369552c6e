"""Nested state in one safetensors file: tensors as tensors, and the rest as JSON in its header."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.files import write_atomically

FORMAT = 1


def check_format(found: object, path: Path) -> None:
    if found != FORMAT:
        raise InputError(
            f"{path} has format {found!r}; this version of rdfml_ext reads format {FORMAT}"
        )


def save_state(path: Path, state: Any) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            tensors[key] = value.detach().cpu().contiguous().clone()
            return {"tensor": key}
        if isinstance(value, dict):
            return {
                "dict": [[k, encode(v, f"{key}/{k}" if key else str(k))] for k, v in value.items()]
            }
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [encode(item, f"{key}/{i}") for i, item in enumerate(value)]}
        return value

    header = json.dumps({"format": FORMAT, "state": encode(state, "")})
    write_atomically(path, safetensors.torch.save(tensors, {"rdfml": header}))


def load_state(path: Path) -> Any:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return file.get_tensor(content).clone()
        if kind == "dict":
            return {key: decode(item) for key, item in content}
        return {"list": list, "tuple": tuple}[kind](map(decode, content))

    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["rdfml"])
            check_format(header["format"], path)
            return decode(header["state"])
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RecursionError,
    ) as error:
        raise InputError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from None
