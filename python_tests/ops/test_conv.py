import functools

import pytest
import torch
import torch.nn.functional as F
from parity import assert_differentiable_twice, assert_near, assert_parity, every_layout

from rdfml_ext.ops._backend import INSTRUCTION_SETS, instruction_set, set_instruction_set
from rdfml_ext.ops.conv import conv3x3
from rdfml_ext.ops.winograd import winograd_conv

either_way = pytest.mark.parametrize("upsample", [False, True])


def definition(x, weight, bias, upsample=False):
    return F.conv2d(F.interpolate(x, scale_factor=2) if upsample else x, weight, bias, padding=1)


def inputs(before, after, height, width, batch=2, **where):
    shapes = (batch, before, height, width), (after, before, 3, 3), (after,)
    return [torch.randn(shape).to(**where) for shape in shapes]


def assert_matches(op, tensors, upsample, layout="contiguous", leeway=1):
    functions = (functools.partial(f, upsample=upsample) for f in (op, definition))
    assert_parity(*functions, tensors, layout, leeway)


@pytest.mark.usefixtures("backend")
@either_way
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 32, 8, 8), (37, 3, 5, 19), (1, 2, 1, 1), (64, 96, 9, 6)], ids=str
)
def test_every_route_matches_the_definition(shape, dtype, upsample, device):
    # The folded kernel is rounded, and so is each partial sum where the CPU lacks bfloat16.
    leeway = 2 if upsample and dtype == torch.bfloat16 else 1
    assert_matches(conv3x3, inputs(*shape, device=device, dtype=dtype), upsample, leeway=leeway)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4)])
def test_thin_derivatives(before, after, device):
    assert_differentiable_twice(conv3x3, *inputs(before, after, 3, 2, batch=1, device=device))


@pytest.mark.usefixtures("native")
class TestWinograd:
    @either_way
    @every_layout
    @pytest.mark.parametrize("shape", [(32, 32, 1, 1), (32, 64, 7, 10, 9)], ids=str)
    def test_parity(self, shape, layout, upsample):
        assert_matches(winograd_conv, inputs(*shape), upsample, layout)

    @pytest.mark.parametrize("isa", ["baseline", "avx2"])
    def test_narrower_vectors(self, isa):
        best = instruction_set()
        if INSTRUCTION_SETS.index(isa) > INSTRUCTION_SETS.index(best):
            pytest.skip(f"this CPU lacks {isa}")
        set_instruction_set(isa)
        try:
            assert_matches(winograd_conv, inputs(64, 32, 5, 6), upsample=True)
        finally:
            set_instruction_set(best)

    @either_way
    def test_second_derivatives(self, upsample):
        def second(op, x, weight, bias):
            y = op(x.requires_grad_(), weight.requires_grad_(), bias, upsample)
            first = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
            return torch.autograd.grad(sum(g.square().sum() for g in first), (x, weight))

        tensors = inputs(32, 32, 4, 5)
        exact = second(definition, *(t.double() for t in tensors))
        for pair in zip(second(winograd_conv, *tensors), exact, strict=True):
            assert_near(*pair)

    def test_bits_depend_on_neither_threads_nor_batch(self):
        x, weight, bias = inputs(32, 32, 16, 16, batch=40)

        def run():
            y = winograd_conv(x, weight.requires_grad_(), bias, False)
            return y, *torch.autograd.grad(y, weight, y)

        first = run()
        torch.set_num_threads(3)
        try:
            assert all(map(torch.equal, first, run()))
        finally:
            torch.set_num_threads(1)
        assert torch.equal(first[0][7:8], winograd_conv(x[7:8], weight, bias, False))
