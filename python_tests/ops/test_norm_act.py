import math

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_differentiable_twice,
    assert_near,
    assert_parity,
    every_dtype,
    every_layout,
)

from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import HARD_SWISH, SILU, BatchNorm, Tail

pytestmark = pytest.mark.usefixtures("backend")
every_mode = pytest.mark.parametrize("mode", ["frozen", "frozen with stats", "eval", "training"])
# Each tail, and whether there is a residual.
PATTERNS = {
    "alone": (Tail(), False),
    "added": (Tail(), True),
    "capped": (Tail(0.0, 1.5), False),
    "added, relu": (Tail(0.0), True),
    "relu, pool": (Tail(0.0, window=2), False),
    "added, leaky, pool": (Tail(0.1, window=2), True),
    "stem": (Tail(0.0, window=3, padding=1), False),
    "unpadded pool": (Tail(window=3), False),
    "silu": (Tail(swish=SILU), False),
    "silu, average": (Tail(window=2, swish=SILU, average=True), False),
    "hard swish": (Tail(swish=HARD_SWISH), False),
    "relu, average": (Tail(0.0, window=2, average=True), False),
}
every_pattern = pytest.mark.parametrize("pattern", PATTERNS)


def case(mode, pattern, shape, device, dtype=torch.float32):
    """The op, its definition, and the inputs that get gradients."""
    (tail, added), wide = PATTERNS[pattern], torch.promote_types(dtype, torch.float32)
    affine = torch.randn(2, shape[1]).to(device, wide)
    running = (torch.rand(2, shape[1]) + 0.5).to(device, wide)
    training, frozen, with_stats = mode == "training", "frozen" in mode, mode != "frozen"

    def op(x, *more):
        norm = BatchNorm(*(affine if frozen else more[-2:]), *running.clone(), training)
        y, stats = norm_act(x, norm, more[0] if added else None, tail, with_stats)
        return (y, stats.to(wide)) if with_stats else y

    def definition(x, *more):
        y = F.batch_norm(
            x, *running.double().clone(), *(affine.double() if frozen else more[-2:]), training
        )
        y = F.leaky_relu(y + more[0] if added else y, tail.slope).clamp(max=tail.cap)
        y = {SILU: F.silu, HARD_SWISH: F.hardswish}[tail.swish](y) if tail.swish else y
        pool = F.avg_pool2d if tail.average else F.max_pool2d
        y = pool(y, tail.window, 2, tail.padding) if tail.window > 1 else y
        return (
            (y, torch.stack(torch.var_mean(x, (0, 2, 3), correction=0)[::-1])) if with_stats else y
        )

    images = torch.randn(1 + added, *shape).to(device, dtype)
    return op, definition, [*images, *([] if frozen else affine)]


@pytest.mark.parity
@every_mode
@every_pattern
@pytest.mark.parametrize("shape", [(3, 19, 5, 7), (2, 264, 3, 4)], ids=str)
def test_every_pattern(shape, pattern, mode, device):
    assert_parity(*case(mode, pattern, shape, device), "channels-last")


@pytest.mark.parity
@every_dtype
@every_mode
@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ((2, 1, 2, 2), "relu, pool"),
        ((4, 32, 16, 16), "relu, pool"),
        ((5, 37, 19, 21), "capped"),
        ((3, 24, 7, 6), "added, leaky, pool"),
        ((3, 24, 7, 6), "silu, average"),
    ],
    ids=str,
)
def test_every_dtype(shape, pattern, mode, dtype, device):
    assert_parity(*case(mode, pattern, shape, device, dtype), "channels-last")


@pytest.mark.parity
@every_layout
@every_mode
def test_layouts(mode, layout, device):
    assert_parity(*case(mode, "added, leaky, pool", (3, 8, 6, 5), device), layout)


@every_mode
@pytest.mark.parametrize(
    "pattern", ["added", "capped", "added, leaky, pool", "stem", "silu, average"]
)
def test_derivatives(mode, pattern, device):
    op, _, inputs = case(mode, pattern, (2, 2, 3, 2), device, torch.float64)
    assert_differentiable_twice(op, *inputs)
    x = inputs[0].requires_grad_()  # gradgradcheck takes the differentiable gradient on trust.
    y = op(*inputs)
    total = sum(part.square().sum() for part in (y if isinstance(y, tuple) else [y]))
    assert_near(*(torch.autograd.grad(total, x, None, True, graph)[0] for graph in (True, False)))


@pytest.mark.parity
@pytest.mark.parametrize("momentum", [0.0, 0.3])
def test_training_updates_the_running_statistics_as_torch_does(momentum, device):
    x, running = torch.randn(3, 8, 4, 5, device=device) * 3 + 2, torch.rand(2, 8, device=device)
    expected = running.clone()
    y, _ = norm_act(x, BatchNorm(None, None, *running, True, momentum))
    assert_near(y, F.batch_norm(x, *expected, training=True, momentum=momentum))
    assert_near(running, expected)


@pytest.mark.parity
def test_a_nan_spoils_its_window_alone_and_relu_clears_minus_infinity(device):
    x, ones = torch.rand(1, 8, 4, 4, device=device), torch.ones(8, device=device)
    x[0, 2, 1, 2], x[0, 3] = torch.nan, -math.inf
    y, _ = norm_act(x, BatchNorm(None, None, ones, ones), tail=Tail(0.0, window=2))
    assert (~y.isfinite()).nonzero().tolist() == [[0, 2, 0, 1]]


@pytest.mark.parity
def test_silu_is_accurate_in_both_tails_and_keeps_a_nan(device):
    far = torch.tensor([-1e38, -200, -90, 90, 200, 1e38, math.nan, 0])
    x = torch.cat([torch.linspace(-79, 79, 4088), far]).view(1, 64, 8, 8).to(device)
    ones = torch.ones(64, device=device)
    y, _ = norm_act(x, BatchNorm(None, None, 0 * ones, ones, eps=1e-30), tail=Tail(swish=SILU))
    torch.testing.assert_close(y, F.silu(x.double()).float(), rtol=1e-5, atol=1e-35, equal_nan=True)
