"""Which operators a stored network may call."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.torch_internals import is_tensor_operator, schema_of


class UnsafeProgramError(InputError):
    """A stored network that may be sound, but cannot be shown to be."""


# Sizes that follow from the batch size are Python arithmetic in a trace.
ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "mod")

# Each of these takes its loops' bounds from its tensors' shapes, or checks them and its indices.
# Its twin that works in place is admitted with it.
_ADMITTED = """
    abs acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    clamp clamp_max clamp_min clip cos cosh div eq erf erfc exp exp2 expm1 floor floor_divide fmod
    frac ge gt isfinite isinf isnan le lerp log log10 log1p log2 logical_and logical_not logical_or
    lt masked_fill maximum minimum mul nan_to_num ne neg pow reciprocal remainder round rsqrt rsub
    sign sin sinh sqrt square sub tan true_divide trunc where __and__ __or__ __xor__

    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    mish prelu relu relu6 rrelu selu sigmoid silu softmax softplus softshrink tanh threshold
    _log_softmax _softmax

    alpha_dropout dropout feature_alpha_dropout feature_dropout

    all amax amin any argmax argmin argsort cosine_similarity cumprod cumsum linalg_norm
    linalg_vector_norm logsumexp max mean min norm pairwise_distance prod sort std std_mean sum topk
    var var_mean

    batch_norm group_norm instance_norm layer_norm rms_norm _native_batch_norm_legit_no_training
    _weight_norm

    addmm baddbmm bilinear bmm einsum linear matmul mm outer scaled_dot_product_attention conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution gru lstm rnn_relu
    rnn_tanh

    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
    max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices max_unpool2d
    _adaptive_avg_pool2d

    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    channel_shuffle col2im constant_pad_nd im2col pad pixel_shuffle pixel_unshuffle

    alias broadcast_tensors broadcast_to cat chunk clone concat concatenate contiguous copy detach
    diagonal expand expand_as fill flatten flip lift_fresh_copy meshgrid moveaxis movedim mT narrow
    numpy_T permute repeat reshape reshape_as roll select slice slice_scatter select_scatter split
    split_with_sizes squeeze stack swapaxes swapdims sym_numel sym_size t tile to transpose tril
    triu type_as unbind unflatten unfold unsqueeze view view_as zero _to_copy

    embedding gather index index_put index_select scatter take_along_dim

    arange empty empty_like eye full full_like linspace new_empty new_full new_ones new_zeros ones
    ones_like scalar_tensor zeros zeros_like
"""
_SAFE = frozenset(_ADMITTED.split())
# Of these, the other overloads take their result's size from values.
_ONLY_OVERLOADS = {"repeat_interleave": ("self_int",)}
# What a network that its caller trusts may use too: any operator on tensors, but never one that
# opens a file. Those with an underscore may skip their bounds checks altogether.
_TRUSTED_INTERNALS = ("_convolution",)

DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def find(name: str) -> Any:
    """Return the function of a name such as "conv2d.default", if any stored network may call it."""
    if name in ARITHMETIC:
        return getattr(operator, name)
    packet, _, overload = name.partition(".")
    public = not packet.startswith("_") or packet.startswith("__")
    if overload and (public or packet in _SAFE or packet in _TRUSTED_INTERNALS):
        function = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        if (schema := schema_of(function)) is not None:
            first = [str(argument.type) for argument in schema.arguments[:1]]
            if packet in _SAFE or first in (["Tensor"], ["List[Tensor]"]):
                return function
    raise InputError(f"the operator {name!r:.80} is not one that a stored network may use")


def check_safe(name: str) -> None:
    packet, _, overload = name.partition(".")
    if name in ARITHMETIC or overload in _ONLY_OVERLOADS.get(packet, ()):
        return
    listed = packet in _SAFE or (packet.endswith("_") and packet[:-1] in _SAFE)
    function = find(name)
    writes_out = any(argument.is_out for argument in schema_of(function).arguments)
    if not listed or writes_out or not is_tensor_operator(function):
        raise UnsafeProgramError(f"the operator {name!r} is not known to check its bounds")


# Some operators leave a check to the Python layer that usually calls them. These make it, on the
# arguments by name.


def _require(truth: object, fault: str) -> None:
    if not truth:
        raise InputError(fault)


def _per_channel(given: dict[str, Any]) -> None:
    vectors = (given[name] for name in ("weight", "bias", "running_mean", "running_var"))
    fit = all(vector is None or vector.shape == given["input"].shape[1:2] for vector in vectors)
    _require(fit, "a normalisation's vectors do not match its channels")


def _weight_norm(given: dict[str, Any]) -> None:
    v, g, axis = given["v"], given["g"], given.get("dim", 0)
    lengths = [size if i == axis else 1 for i, size in enumerate(v.shape)]
    fit = v.numel() and g.dtype == v.dtype and list(g.shape) == lengths
    _require(fit, "a weight's norms do not match it")


def _division(given: dict[str, Any]) -> None:
    """Divide safely: the least integer over minus one traps the processor."""
    tensors = [given["self"], given["other"]]
    floats = any(isinstance(t, Tensor) and t.is_floating_point() for t in tensors)
    harmless = not isinstance(given["other"], Tensor) and given["other"] != -1
    truncates = given.get("rounding_mode") == "trunc"
    _require(floats or harmless or not truncates, "it truncates a division of integers")


def _recurrence(gates: int) -> Callable[[dict[str, Any]], None]:
    def check(given: dict[str, Any]) -> None:
        x, layers, sides = given["input"], given["num_layers"], 1 + given["bidirectional"]
        states = given["hx"] if isinstance(given["hx"], list) else [given["hx"]]
        _require(0 < layers <= len(given["params"]) and x.dim() == 3, "a recurrence is misshapen")
        hidden, shapes = states[0].shape[-1], []
        for layer in range(layers):
            width = sides * hidden if layer else x.shape[2]
            biases = [(gates * hidden,)] * 2 * given["has_biases"]
            shapes += [(gates * hidden, width), (gates * hidden, hidden), *biases] * sides
        state = layers * sides, x.shape[0 if given["batch_first"] else 1], hidden
        tensors = [*given["params"], *states]
        fit = [t.shape for t in tensors] == [*shapes, *[state] * (2 if gates == 4 else 1)]
        _require(fit and all(t.dtype == x.dtype for t in tensors), "a recurrence is misshapen")

    return check


def _chunks(given: dict[str, Any]) -> None:
    _require(given["chunks"] <= MOST_PARTS, "it splits a tensor into too many parts")


MOST_PARTS = 4096
EXTRA_CHECKS: dict[str, Callable[[dict[str, Any]], None]] = {
    "_native_batch_norm_legit_no_training": _per_channel,
    "batch_norm": _per_channel,
    "instance_norm": _per_channel,
    "_weight_norm": _weight_norm,
    "div": _division,
    "div_": _division,
    "lstm": _recurrence(4),
    "gru": _recurrence(3),
    "rnn_relu": _recurrence(1),
    "rnn_tanh": _recurrence(1),
    "chunk": _chunks,
}
