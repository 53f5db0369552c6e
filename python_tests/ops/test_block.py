import pytest
import torch
import torch.nn.functional as F
from parity import assert_differentiable_twice, assert_parity, every_dtype, every_layout

from rdfml_ext.ops.block import bn_relu_pool

pytestmark = pytest.mark.usefixtures("backend")
every_mode = pytest.mark.parametrize("mode", ["frozen", "frozen with stats", "training"])


def functions(mode, channels, device):
    running = None if mode == "training" else tuple(torch.rand(2, channels, device=device) + 0.5)
    outputs = slice(1 if mode == "frozen" else 2)

    def op(x, weight, bias):
        return bn_relu_pool(x, weight, bias, running, 1e-5, mode != "frozen")[outputs]

    def definition(x, weight, bias):
        known = [t.double() for t in running] if running else [None, None]
        y = F.max_pool2d(F.batch_norm(x, *known, weight, bias, training=not running).relu(), 2)
        return (y, torch.stack(torch.var_mean(x, (0, 2, 3), correction=0)[::-1]))[outputs]

    return op, definition


def inputs(shape, device, dtype=torch.float32):
    affine = torch.randn(
        2, shape[1], device=device, dtype=torch.promote_types(dtype, torch.float32)
    )
    return torch.randn(shape).to(device, dtype), *affine


@pytest.mark.parity
@every_dtype
@every_mode
@pytest.mark.parametrize(
    "shape", [(2, 1, 2, 2), (3, 19, 5, 7), (4, 32, 16, 16), (2, 264, 3, 4)], ids=str
)
def test_parity(shape, mode, dtype, device):
    assert_parity(*functions(mode, shape[1], device), inputs(shape, device, dtype), "channels-last")


@pytest.mark.parity
@every_layout
@every_mode
def test_layouts(mode, layout, device):
    assert_parity(*functions(mode, 8, device), inputs((3, 8, 6, 5), device), layout)


@every_mode
def test_derivatives(mode, device):
    assert_differentiable_twice(functions(mode, 2, device)[0], *inputs((2, 2, 3, 4), device))


@pytest.mark.parity
def test_a_nan_spoils_its_window_alone(device):
    x, weight, bias = inputs((1, 8, 4, 4), device)
    x[0, 2, 1, 2] = torch.nan
    y = functions("frozen", 8, device)[0](x, weight, bias)[0]
    assert y.isnan().nonzero().tolist() == [[0, 2, 0, 1]]
