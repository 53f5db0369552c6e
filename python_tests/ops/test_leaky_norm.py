import functools

import pytest
import torch
import torch.nn.functional as F
from parity import assert_differentiable_twice, assert_parity, every_dtype, every_layout

from rdfml_ext.ops.leaky_norm import leaky_norm

pytestmark = pytest.mark.usefixtures("native")


def definition(x, weight, bias, eps, leak):
    var, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    unit = (x - mean) / (var + eps).sqrt()
    return F.leaky_relu(unit * weight[:, None, None] + bias[:, None, None], leak)


def inputs(shape, dtype=torch.float32):
    return [torch.randn(size).to(dtype) for size in (shape, shape[1], shape[1])]


def assert_matches(tensors, leak, layout="contiguous"):
    functions = (functools.partial(f, eps=1e-3, leak=leak) for f in (leaky_norm, definition))
    assert_parity(*functions, tensors, layout)


@every_dtype
@every_layout
@pytest.mark.parametrize("shape", [(2, 1, 3, 1), (5, 37, 19, 21)], ids=str)
def test_parity(shape, dtype, layout):
    assert_matches(inputs(shape, dtype), 0.2, layout)


def test_a_leak_of_one_is_batch_norm_alone():
    assert_matches(inputs((3, 32, 4, 4)), 1.0)


def test_derivatives():
    op = functools.partial(leaky_norm, eps=1e-3, leak=0.2)
    assert_differentiable_twice(op, *inputs((2, 3, 2, 2)))
