"""Rehearsing a program on tensors without storage, to learn what it would take to run it."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.torch_internals import DispatchMode, schema_of
from rdfml_ext.program import operators
from rdfml_ext.program.listing import Instruction, Listing
from rdfml_ext.program.operators import UnsafeProgramError

# A fixed part, and a part for each pixel of the batch. VGG-19 holds 512 bytes a pixel, and the
# largest vision transformers take six million multiply-adds.
_BYTES, _BYTES_PER_PIXEL = 1 << 30, 2048
_WORK, _WORK_PER_PIXEL = 2e10, 1e7
_WORK_PER_ELEMENT = 10  # Reading or writing a number takes as long as this many multiply-adds.
_WORK_PER_WINDOW_ELEMENT = 30
_MOST_OPERATIONS = 60_000  # once composite operators are taken apart
_MOST_AXES = 16
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_ENUMERATIONS = {
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
}
_META = torch.device("meta")


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _tensors(part)


def _elements(tensor: Tensor) -> int:
    """An empty tensor counts as if it were not, since a kernel may loop over its other axes."""
    return math.prod(max(1, size) for size in tensor.shape)


def _named(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(function).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _cost(name: str, given: dict[str, Any], inputs: list[Tensor], out: Tensor) -> tuple[int, int]:
    """Count the work and scratch bytes of an operator that does more than one pass."""
    if name in _PRODUCTS:
        return _elements(out) * inputs[_PRODUCTS[name]].shape[-1], 0
    if name == "_trilinear":
        return math.prod(map(_elements, inputs[:2])), 0
    if name == "convolution":
        x, weight = inputs[:2]
        work = _elements(x if given["transposed"] else out) * _elements(weight[0])
        if x.dtype == torch.float32 and not given["transposed"]:
            # oneDNN pads the channels to a whole vector.
            return work, sum(16 * t.element_size() * _elements(t[:, :1]) for t in (x, out))
        return work, x.element_size() * work * given["groups"] // max(1, len(weight))
    if "kernel_size" in given and "pool" in name:
        sides = list(given["kernel_size"])
        window = math.prod(sides * (int(name[len("max_pool")]) if len(sides) == 1 else 1))
        return _WORK_PER_WINDOW_ELEMENT * _elements(out) * window, 0
    if "adaptive" in name or name.endswith("_aa"):  # One axis may shrink while another grows.
        return _WORK_PER_WINDOW_ELEMENT * math.prod(map(max, out.shape, inputs[0].shape)), 0
    if name in ("sort", "topk"):
        return 100 * _WORK_PER_ELEMENT * _elements(inputs[0]), 16 * _elements(inputs[0])
    return 0, 0


class _Rehearsal(DispatchMode):
    """Sees the basic operators into which PyTorch takes each call apart, and counts their cost."""

    def __init__(self, pixels: int, values: list[Any]) -> None:
        super().__init__()
        self._most_bytes = _BYTES + _BYTES_PER_PIXEL * pixels
        self._most_work = _WORK + _WORK_PER_PIXEL * pixels
        self._values = values
        self._weights = len(values)
        self._held: dict[int, Any] = {}  # The storages of results, by `id`.
        self._bytes = self._work = self._operations = 0

    def call(self, instruction: Instruction, args: Any, kwargs: Any) -> Any:
        if instruction.name in operators.ARITHMETIC:
            return _arithmetic(instruction, args, kwargs)
        given = _named(instruction.function, args, kwargs)
        for argument in schema_of(instruction.function).arguments:
            _check_argument(str(argument.real_type), given.get(argument.name))
        if check := operators.EXTRA_CHECKS.get(instruction.name.partition(".")[0]):
            check(given)
        takes_device = any(a.name == "device" for a in schema_of(instruction.function).arguments)
        if takes_device and given.get("device") is None:  # A factory would allocate for real.
            kwargs = kwargs | {"device": _META}
        self._release()
        return instruction.function(*args, **kwargs)

    def _release(self) -> None:
        """Counting what is alive takes a while, so it waits until the limit is near."""
        if self._bytes > self._most_bytes / 8:
            alive = (t.untyped_storage() for t in _tensors(self._values[self._weights :]))
            self._held = {id(storage): storage for storage in alive if id(storage) in self._held}
            self._bytes = sum(storage.nbytes() for storage in self._held.values())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        given, inputs = _named(op, args, kwargs), list(_tensors((args, kwargs)))
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise UnsafeProgramError(f"it takes over the limit of {_MOST_OPERATIONS:,} operations")
        if name in ("split", "unbind"):
            parts = inputs[0].shape[given.get("dim", 0)] // max(1, given.get("split_size", 1))
            if parts > operators.MOST_PARTS:
                raise UnsafeProgramError("it splits a tensor into too many parts")
        result = op(*args, **kwargs)
        outputs = list(_tensors(result))
        for tensor in outputs:
            if tensor.dtype not in operators.DTYPES or tensor.dim() > _MOST_AXES:
                raise UnsafeProgramError(f"it makes a {tensor.dim()}-axis tensor of {tensor.dtype}")
            # A kernel may copy a view.
            self._check_bytes(_elements(tensor) * tensor.element_size())
        if outputs and not op.is_view:
            self._count(name, given, inputs, outputs)
        return result

    def _count(
        self, name: str, given: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        work, scratch = _cost(name, given, inputs, outputs[0])
        self._work += work + _WORK_PER_ELEMENT * sum(map(_elements, inputs + outputs))
        if self._work > self._most_work:
            raise UnsafeProgramError(
                f"it takes over the limit of {self._most_work:.2g} multiply-adds"
            )
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in self._held:
                self._held[id(storage)] = storage
                self._bytes += storage.nbytes()
        copies = sum(t.numel() * t.element_size() for t in inputs if 0 in t.stride())
        self._check_bytes(self._bytes + scratch + copies)

    def _check_bytes(self, needed: int) -> None:
        if needed > self._most_bytes:
            raise UnsafeProgramError(
                f"it needs {needed / 2**30:.1f} GB of memory, over the limit of "
                f"{self._most_bytes / 2**30:.1f} GB"
            )


def _check_argument(kind: str, value: Any) -> None:
    if "Device" in kind and value not in (None, _META):
        raise InputError("it names a device")
    for name, wanted in _ENUMERATIONS.items():
        # PyTorch would take any integer for one of these, and index a table by it.
        if name in kind and not isinstance(value, wanted | None):
            raise InputError(f"{value!r:.40} is not a {name}")
    if isinstance(value, torch.layout) and value is not torch.strided:
        raise UnsafeProgramError(f"it makes a {value} tensor")
    numbers = value if isinstance(value, list) else [value]
    if "int" in kind.lower() and any(isinstance(number, Tensor) for number in numbers):
        raise InputError("it takes a size from a tensor's values")


def _arithmetic(instruction: Instruction, args: Any, kwargs: Any) -> Any:
    first, second = args
    picks = instruction.name == "getitem" and isinstance(first, list | tuple)
    numbers = [second] if picks else [first, second]
    if kwargs or not all(type(n) in (int, float) and abs(n) < 2**62 for n in numbers):
        raise InputError(f"its {instruction.name} is of something other than sizes")
    return instruction.function(first, second)


def _without_storage(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)


def rehearse(listing: Listing, shape: Sequence[int], weights: Sequence[Tensor]) -> torch.Size:
    """Find the output's shape for (N, C, H, W) images, unless the program is unsafe to run."""
    for instruction in listing.instructions:
        operators.check_safe(instruction.name)
    floats = next((w.dtype for w in weights if w.is_floating_point()), torch.float32)

    def run() -> Any:
        values = [torch.empty(shape, dtype=floats, device=_META), *map(_without_storage, weights)]
        with torch.no_grad(), _Rehearsal(shape[0] * shape[2] * shape[3], values) as rehearsal:
            return listing.run(values, _META, rehearsal.call)

    # A thread of its own has none of the caller's modes, transforms or autocast.
    with ThreadPoolExecutor(1) as thread:
        try:
            output = thread.submit(run).result()
        except InputError:
            raise
        except Exception as error:  # Each operator refuses in its own way.
            raise InputError(f"its network does not run: {first_line(error)}") from error
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise InputError("its network gives no features")
    return output.shape
