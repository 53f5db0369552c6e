"""Reading untrusted weight files. Nothing in one is ever executed."""

import collections
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.files import is_utf8

SUFFIXES = (
    ".safetensors",
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".pth.tar",
    ".pt.tar",
    ".ckpt.tar",
    ".onnx",
)
MAX_CHECKPOINT_BYTES = 8 << 30
_MAX_DEPTH, _MAX_ENTRIES = 8, 1_000_000

# What training tools store beside the weights. None of it is imported or called: a stand-in that
# does nothing takes each one's place. A file that names anything else is refused.
_RECORDS = re.compile(
    r"numpy\.(dtype|ndarray|dtypes\.\w+|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|pathlib(\._local)?\.\w*Path|datetime\.\w+|decimal\.Decimal|uuid\.UUID|typing\.Any"
    r"|argparse\.Namespace|types\.SimpleNamespace|collections\.deque"
    r"|builtins\.(bool|dict|float|frozenset|int|list|object|range|slice|str|tuple)"
    r"|(omegaconf|transformers|accelerate)(\.\w+)*\.[A-Z]\w*"
)
_DICTIONARIES = re.compile(
    r"collections\.defaultdict|easydict\.EasyDict|yacs\.config\.CfgNode|[\w.]+\.AttributeDict"
)
# Files from before torch 1.6 cannot be asked which names they use.
_IN_OLD_FILES = (
    "argparse.Namespace",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
)


class NoWeightsError(InputError):
    """The file is sound, and holds something else, such as an optimiser's state."""


class _Ignored:
    def __init__(self, *_: Any) -> None: ...
    def __new__(cls, *_: Any) -> "_Ignored":
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None: ...


class _PlainDictionary:
    def __new__(cls, *_: Any) -> Any:
        return collections.OrderedDict()


def is_checkpoint(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.is_dir()


def looks_like_checkpoint(path: Path) -> bool:
    """Say whether it starts as `torch.save` or safetensors would write it, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    zipped = start.startswith(b"PK") and b"data.pkl" in start
    return zipped or start.startswith(b"\x80\x02\x8a\x0a") or start[8:10] == b'{"'


def check_not_a_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise InputError(
            "is a Git LFS pointer, and not the weights; fetch them with `git lfs pull`"
        )


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return every tensor in a file's nested dictionaries, on the CPU and under a dotted key."""
    try:
        content = _read(path)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        objects = f"Python objects ({named[1]})" if named else "Python objects"
        raise InputError(
            f"is damaged, or holds {objects} that could run code, and was not opened; "
            "save model.state_dict() instead"
        ) from None
    except InputError:
        raise
    except Exception as error:  # A damaged file can make a parser raise anything.
        raise InputError(f"cannot be read as a checkpoint: {first_line(error)}") from None
    tensors = dict(_leaves(content))
    if not any(
        t.dim() and (t.is_floating_point() or "weight" in key) for key, t in tensors.items()
    ):
        raise NoWeightsError("holds no state_dict")
    return tensors


def _leaves(content: Any) -> Iterator[tuple[str, Tensor]]:
    # A pickle can hold one dictionary many times over, or inside itself.
    pending, visited = collections.deque([((), content)]), 0
    while pending:
        path, value = pending.popleft()
        if isinstance(value, Tensor) and path:
            yield ".".join(path), value
        elif isinstance(value, Mapping | list | tuple) and len(path) < _MAX_DEPTH:
            if isinstance(value, Mapping) and "param_groups" in value:  # An optimiser's state.
                continue
            items: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
            inner: Any = [
                ((*path, str(key)), item)
                for key, item in items
                if isinstance(item, Mapping)
                or (isinstance(item, Tensor | list | tuple) and isinstance(key, str))
            ]
            pending.extend(inner)
            if (visited := visited + len(inner)) > _MAX_ENTRIES:
                raise InputError(f"holds more than the limit of {_MAX_ENTRIES:,} entries")


def _read(path: Path) -> Any:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise InputError("is not a regular file")
    size, names = path.stat().st_size, list(_IN_OLD_FILES)
    check_not_a_pointer(path)
    is_safetensors = path.suffix.lower() == ".safetensors"
    is_zip = not is_safetensors and zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError("is TorchScript, which is code; save model.state_dict() instead")
    if size > MAX_CHECKPOINT_BYTES:
        raise InputError(f"over the limit of {MAX_CHECKPOINT_BYTES >> 30} GB")
    if is_safetensors:
        if is_utf8(path):
            return safetensors.torch.load_file(path)
        return safetensors.torch.load(path.read_bytes())
    if is_zip:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_Ignored, name) for name in names if _RECORDS.fullmatch(name)]
    stand_ins += [(_PlainDictionary, name) for name in names if _DICTIONARIES.fullmatch(name)]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)
