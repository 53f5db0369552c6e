import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import (
    assert_differentiable_twice,
    assert_near,
    assert_parity,
    every_dtype,
    every_layout,
    laid_out,
)

from rdfml_ext import InputError, ops

pytestmark = pytest.mark.usefixtures("backend")
SHAPES = [
    (7, 5),
    (3, 16, 5),
    (3, 67, 5, 7),
    (5, 8, 32, 32),
    (2, 3, 2, 3, 4),
    (2, 300, 1, 2),
    (1, 1, 9001),
    (33, 32, 3, 3),
]


def moments(x):
    return torch.var_mean(x, [0, *range(2, x.dim())], correction=0)[::-1]


def loss(x, running_mean, running_var):
    mean, var = moments(x)
    return (mean - running_mean).norm() + (var - running_var).norm()


def inputs(shape, device, dtype=torch.float32):
    x = (2 * torch.randn(shape) + 1).to(device, dtype)
    return x, *torch.rand(
        2, shape[1], device=device, dtype=torch.promote_types(dtype, torch.float32)
    )


@pytest.mark.parity
@every_dtype
@every_layout
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_parity(shape, layout, dtype, device):
    x, *running = inputs(shape, device, dtype)
    assert_parity(ops.channel_moments, moments, [x], layout)
    assert_parity(ops.bn_stat_loss, loss, [x, *running], layout)
    assert ops.bn_stat_loss(x, *running).dtype == running[0].dtype


@pytest.mark.parity
@every_dtype
@every_layout
@pytest.mark.parametrize("shape", [(3, 67, 5, 7), (2, 72, 9, 9), (1, 8, 1, 2), (4, 3, 6)], ids=str)
def test_parity_for_each_sample(shape, layout, dtype, device):
    def own_moments(x):
        return torch.var_mean(x.flatten(2), 2, correction=0)[::-1]

    function = functools.partial(ops.channel_moments, per_sample=True)
    assert_parity(function, own_moments, inputs(shape, device, dtype)[:1], layout)


def test_each_samples_moments_are_differentiable_twice(device):
    x = torch.randn(2, 3, 2, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        functools.partial(ops.channel_moments, per_sample=True), [x]
    )


@pytest.mark.parametrize("shape", [(301, 2, 8, 8), (70, 1030), (67, 45, 7, 7)], ids=str)
def test_many_short_planes(shape, device):
    assert_parity(ops.channel_moments, moments, inputs(shape, device, torch.float32)[:1])


@given(shape=st.lists(st.integers(1, 19), min_size=2, max_size=4), last=st.booleans())
def test_any_shape(shape, last, device):
    assert_parity(
        ops.bn_stat_loss,
        loss,
        inputs(shape, device, torch.float64),
        "channels-last" if last else "",
    )


@pytest.mark.parity
@every_layout
def test_a_mean_that_dwarfs_the_spread(layout, device):
    x = torch.randn(16, 8, 12, 12, device=device) + 1e5
    assert_near(ops.channel_moments(laid_out(x, layout))[1], moments(x.double())[1])
    target = torch.full((8,), 1e5, device=device), torch.full((8,), 0.5, device=device)
    assert_parity(lambda x: ops.bn_stat_loss(x, *target), lambda x: loss(x, *target), [x], layout)


@pytest.mark.parity
@every_layout
def test_an_outlier_in_first_place_costs_no_accuracy(layout, device):
    x = torch.randn(64, 8, 16, 16, device=device)
    x[0, :, 0, 0] = 300
    assert_near(ops.channel_moments(laid_out(x, layout))[1], moments(x.double())[1])


def test_half_precision_sums_do_not_overflow(device):
    x = torch.full((64, 2, 64), 60000.0, device=device, dtype=torch.float16)
    x[::2] *= -1
    assert ops.channel_moments(x)[1].tolist() == pytest.approx([3.6e9] * 2, rel=1e-5)


def test_derivatives(device):
    assert_differentiable_twice(ops.bn_stat_loss, *inputs((3, 2, 2, 3), device))
    assert_differentiable_twice(ops.channel_moments, inputs((3, 2, 4), device)[0])


@pytest.mark.parity
def test_a_perfect_match_has_zero_gradient(device):
    x = torch.tensor([[1.0, 4], [3, 4]], device=device, requires_grad=True)
    value = ops.bn_stat_loss(x, x.new_tensor([2, 4]), x.new_tensor([1, 0]))
    assert value == 0
    assert not torch.autograd.grad(value, x)[0].any()


@pytest.mark.parity
@every_layout
@pytest.mark.parametrize("place", [0, -1])
def test_nan_and_infinity_stay_in_their_channel(place, layout, device):
    x, *running = inputs((4, 3, 9), device)
    x[place, 0, place], x[place, 1, place] = torch.nan, torch.inf
    mean, var = ops.channel_moments(laid_out(x, layout))
    assert mean[0].isnan()
    assert mean[1] == torch.inf
    assert var.isnan().tolist() == [True, True, False]
    assert ops.bn_stat_loss(x, *running).isnan()


def test_one_element(device):
    assert [t.item() for t in ops.channel_moments(torch.full((1, 1), 3.0, device=device))] == [3, 0]


def test_mistakes_are_named(device):
    x, mean, var = inputs((2, 3, 4), device)
    for arguments, message in [
        ((x[:0], mean, var), "x must .* not be empty"),
        ((x.long(), mean, var), "x must be .* float"),
        ((x, mean[:2], var), "running_mean must have shape"),
        ((x, mean, var.to("meta")), "running_var is on meta"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.bn_stat_loss(*arguments)


@pytest.mark.parity
@every_dtype
def test_the_squared_distance(dtype, device):
    def definition(x, running_mean, running_var):
        mean, var = moments(x)
        return (mean - running_mean).square().sum() + (var - running_var).square().sum()

    def squared(*tensors):
        return ops.bn_stat_loss(*tensors, distance="squared")

    assert_parity(squared, definition, inputs((3, 300, 2, 3), device, dtype))
    assert_differentiable_twice(squared, *inputs((3, 2, 2), device))
