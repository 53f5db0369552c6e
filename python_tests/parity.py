"""Comparing an op, forward and backward, with a float64 definition."""

import pytest
import torch

_TOLERANCE = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 1.5e-3,
    torch.bfloat16: 1e-2,
}

every_dtype = pytest.mark.parametrize("dtype", _TOLERANCE, ids=str)
every_layout = pytest.mark.parametrize(
    "layout", ["contiguous", "channels-last", "strided", "unaligned"]
)


def laid_out(x, layout):
    """The same values, elsewhere in memory."""
    if layout == "channels-last" and x.dim() > 1:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided":
        return torch.stack([x, x], -1)[..., 0]
    if layout == "unaligned":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return x


def assert_near(actual, expected, leeway=1):
    """To the precision of `actual`'s dtype, relative to the largest expected value."""
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    slack = leeway * _TOLERANCE[actual.dtype] * scale + torch.finfo(actual.dtype).tiny
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), rtol=0, atol=slack, equal_nan=True
    )


def assert_parity(op, definition, inputs, layout="contiguous", leeway=1):
    """`layout` is that of the inputs and of the incoming gradients."""
    given = [laid_out(x, layout).detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    outputs, expected = (
        y if isinstance(y, tuple) else (y,) for y in (op(*given), definition(*exact))
    )
    incoming = [laid_out(torch.randn(y.shape).to(y), layout) for y in outputs]
    grads = torch.autograd.grad(outputs, given, incoming)
    expected_grads = torch.autograd.grad(expected, exact, [g.double() for g in incoming])
    for actual, wanted in zip([*outputs, *grads], [*expected, *expected_grads], strict=True):
        assert_near(actual, wanted, leeway)


def assert_differentiable_twice(op, *inputs):
    inputs = [x.double().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(op, inputs)
    assert torch.autograd.gradgradcheck(op, inputs)
