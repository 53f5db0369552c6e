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
from rdfml_ext._support.ranges import noisy_on_purpose

pytestmark = pytest.mark.usefixtures("backend")
every_norm = pytest.mark.parametrize("norm", ["linf", "l2"])
SETTINGS = {"step_size": 0.05, "eps": 0.1}


def definition(adv, clean, grad, step_size, eps, norm, bounds=(0, 1)):
    if norm == "linf":
        offset = (adv + step_size * grad.sign() - clean).clamp(-eps, eps)
    else:
        dims = tuple(range(1, adv.dim()))
        offset = adv + step_size * grad / grad.norm(2, dims, keepdim=True) - clean
        offset = offset * (eps / offset.norm(2, dims, keepdim=True)).clamp_max(1)
    return (clean + offset).clamp(*bounds)


def inputs(shape, device, dtype=torch.float32, low=0.0, high=1.0):
    clean = low + (high - low) * torch.rand(shape)
    return [
        t.to(device, dtype) for t in (clean + 0.1 * torch.randn(shape), clean, torch.randn(shape))
    ]


@pytest.mark.parity
@every_dtype
@every_layout
@every_norm
@pytest.mark.parametrize("shape", [(5, 1), (3, 3, 5, 7), (4, 3, 8, 8), (2, 20000)], ids=str)
def test_parity(shape, norm, layout, dtype, device):
    adv, clean, grad = inputs(shape, device, dtype, 0.11, 0.79)
    settings = {**SETTINGS, "norm": norm, "bounds": (0.1, 0.8)}
    result = ops.pgd_step(laid_out(adv, layout), laid_out(clean, layout), grad, **settings)
    assert result.dtype == dtype
    assert_near(result, definition(adv.double(), clean.double(), grad.double(), **settings))


@every_norm
def test_derivatives(norm, device):
    step = functools.partial(ops.pgd_step, **SETTINGS, norm=norm)
    assert_parity(
        step, functools.partial(definition, **SETTINGS, norm=norm), inputs((3, 9), device)
    )
    assert_differentiable_twice(step, *inputs((2, 4), device))


@every_norm
@given(eps=st.floats(0, 2), step_size=st.floats(0, 5), size=st.integers(1, 70))
def test_the_result_is_inside_the_ball_and_the_bounds(eps, step_size, size, norm, device):
    adv, clean, grad = inputs((3, size), device)
    result = ops.pgd_step(adv, clean, grad, step_size=step_size, eps=eps, norm=norm)
    assert (result - clean).norm(2 if norm == "l2" else torch.inf, 1).max() <= eps + 1e-6
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parity
@every_layout
@every_norm
@pytest.mark.parametrize("which", [0, 1, 2])
def test_out_may_be_an_input(which, norm, layout, device):
    tensors = [laid_out(t, layout) for t in inputs((3, 4, 6), device)]
    expected, out = ops.pgd_step(*tensors, **SETTINGS, norm=norm), tensors[which]
    version = out._version
    assert ops.pgd_step(*tensors, **SETTINGS, norm=norm, out=out) is out
    assert_near(out, expected)
    assert out._version > version


def test_out_may_overlap_an_input(device):
    adv, clean, grad = inputs((200,), device)
    expected = ops.pgd_step(adv[:-1], clean[1:], grad[1:], **SETTINGS)
    assert torch.equal(
        ops.pgd_step(adv[:-1], clean[1:], grad[1:], **SETTINGS, out=adv[1:]), expected
    )


@pytest.mark.parity
@pytest.mark.parametrize("size", [50, 9000])
@pytest.mark.parametrize("scale", [1e-30, 1e30, 1e-160, 1e-200, 1e200, 1e-300, 1e300])
def test_the_l2_step_ignores_the_size_of_the_gradient(scale, size, device):
    adv, clean, grad = inputs(
        (2, size), device, torch.float32 if 1e-38 < scale < 1e38 else torch.float64
    )
    step = functools.partial(ops.pgd_step, adv, clean, **SETTINGS, norm="l2")
    assert_near(step(torch.stack([grad[0] * scale, grad[1]])), step(grad))


@pytest.mark.parity
@every_norm
def test_a_zero_gradient_gives_no_step_and_a_zero_radius_the_clean_image(norm, device):
    adv, clean, grad = inputs((2, 9), device)
    assert torch.equal(ops.pgd_step(clean, clean, 0 * grad, **SETTINGS, norm=norm), clean)
    assert torch.equal(ops.pgd_step(adv, clean, grad, step_size=1, eps=0, norm=norm), clean)


@pytest.mark.parity
@every_norm
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_and_infinity_go_as_in_the_reference(dtype, which, poison, norm, device):
    tensors = inputs((2, 20), device, dtype)
    tensors[which][0, 3] = poison
    settings = {**SETTINGS, "norm": norm, "bounds": None if which == 1 else (0, 1)}
    result = ops.pgd_step(*tensors, **settings)
    assert_near(result, ops.reference.pgd_step(*tensors, **settings))
    assert result[1].isfinite().all()


@pytest.mark.parity
@every_norm
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_empty_batches(shape, norm, device):
    assert ops.pgd_step(*inputs(shape, device), **SETTINGS, norm=norm).shape == shape


def test_mistakes_are_named(device):
    adv, clean, grad = inputs((2, 3), device)
    for changes, message in [
        ({"grad": grad[:1]}, "grad must have shape"),
        ({"clean": clean.to("meta")}, "clean is on meta"),
        ({"eps": -1}, "eps must be"),
        ({"step_size": torch.nan}, "step_size must be"),
        ({"bounds": (1, 0)}, "bounds must be"),
        ({"eps": torch.ones(2, device=device)}, "eps has shape"),
        ({"eps": torch.ones(3, device="meta")}, "eps is on meta"),
        ({"norm": "l1"}, "unknown norm"),
        ({"out": adv.double()}, "out must have"),
        ({"out": adv.clone().requires_grad_()}, "not differentiable"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.pgd_step(**{"adv": adv, "clean": clean, "grad": grad, **SETTINGS, **changes})


def settings_of_shape(form, shape, device):
    ones = [1] * (len(shape) - 2)
    forms = {
        "sample": (shape[0], 1, *ones),
        "channel": (shape[1], *ones),
        "both": (*shape[:2], *ones),
    }
    return torch.rand(4, *forms.get(form, shape)).to(device)


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@every_norm
@pytest.mark.parametrize("form", ["sample", "channel", "both", "element"])
@pytest.mark.parametrize(
    "shape", [(5, 4), (3, 3, 5, 7), (2, 3, 40, 40), (2, 7, 4, 2), (2, 72)], ids=str
)
def test_settings_may_be_tensors(shape, form, norm, layout, dtype, device):
    adv, clean, grad = inputs(shape, device, dtype, 0.46, 0.54)
    _, _, low, high = values = settings_of_shape(form, shape, device)
    step_size, eps, *_ = (
        values if norm == "linf" else 3 * settings_of_shape("sample", shape, device)
    )
    settings = {
        "step_size": step_size / 5,
        "eps": eps / 5,
        "norm": norm,
        "bounds": (0.45 - low / 10, 0.55 + high / 10),
    }
    result = ops.pgd_step(laid_out(adv, layout), clean, grad, **settings)
    assert result.dtype == dtype
    assert_near(
        result,
        definition(adv.double(), clean.double(), grad.double(), **settings),
        1 + 1e4 * (dtype == torch.float64),
    )


@every_norm
def test_a_step_in_normalised_space_is_the_step_on_the_pixels(norm, device):
    adv, clean, grad = inputs((3, 3, 4, 4), device)
    mean, std = 0.2 + torch.rand(2, 3, 1, 1, device=device)
    normalised = ops.pgd_step(
        (adv - mean) / std,
        (clean - mean) / std,
        grad * std,
        step_size=0.05 / std,
        eps=0.1 / std,
        norm=norm,
        bounds=(-mean / std, (1 - mean) / std),
    )
    assert_near(normalised * std + mean, ops.pgd_step(adv, clean, grad, **SETTINGS, norm=norm))


@every_norm
def test_tensor_settings_have_derivatives(norm, device):
    adv, clean, grad = inputs((2, 4), device)
    eps = torch.tensor([[0.05], [0.15]], device=device, dtype=torch.float64)
    step = functools.partial(ops.pgd_step, step_size=0.05, norm=norm, bounds=None)
    assert_differentiable_twice(functools.partial(step, eps=eps), adv, clean, grad)
    assert_differentiable_twice(
        lambda a, e: step(a, clean.double(), grad.double(), eps=e), adv, eps
    )


@pytest.mark.parametrize("name", ["step_size", "eps", "bounds"])
def test_wrong_values_in_a_tensor_are_named_on_the_cpu(name):
    wrong = torch.tensor([0.1, -0.1, 0.1])
    with pytest.raises(InputError, match=f"{name} must be"):
        ops.pgd_step(
            *inputs((2, 3), "cpu"), **SETTINGS | {name: (0, wrong) if name == "bounds" else wrong}
        )


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-1, 1), (torch.zeros(3, 1, 1), 1.0)], ids=str)
def test_clean_images_outside_the_bounds_are_refused(bounds):
    adv, clean, grad = inputs((9, 3, 4, 4), "cpu")
    ops.pgd_step(adv, clean, grad, **SETTINGS, bounds=bounds)
    clean[7, 1, 2, 3] = 1.5
    for _ in range(2):
        with pytest.raises(InputError, match="pass their own bounds, or bounds=None"):
            ops.pgd_step(adv, clean, grad, **SETTINGS, bounds=bounds)
    assert (ops.pgd_step(adv, clean, grad, **SETTINGS, bounds=None) - clean).abs().max() < 0.101


@pytest.mark.parity
@every_dtype
@every_norm
@pytest.mark.parametrize("eps", [0.5 / 255, 8 / 255, 0.7])
def test_the_result_stays_in_the_ball_in_any_type_and_under_any_bounds(eps, norm, dtype, device):
    adv, clean, grad = inputs((3, 1000), device, dtype, -2, 2)
    clean[:, :50] *= 1e-5
    with noisy_on_purpose():  # As on a GPU, where most batches are not read.
        result = ops.pgd_step(adv, clean, grad, step_size=eps, eps=eps, norm=norm)
    offset = result.double() - clean.double()
    assert offset.norm(2 if norm == "l2" else torch.inf, 1).max() <= eps + 1e-6
    assert (result <= clean.clamp(min=1)).all()
    assert (result >= clean.clamp(max=0)).all()


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("norm", "gaps", "eps", "expected"),
    [("linf", 1.75, 9, 2), ("linf", 1.25, 9, 1), ("linf", 3, 1.75, 1), ("l2", 1.75, 9, 1)],
)
def test_a_16_bit_step_ends_on_the_right_neighbour(norm, gaps, eps, expected, dtype, device):
    """Under linf it is the nearest in the ball, and under l2 the one towards the clean pixel."""
    clean, grad = torch.tensor([[1.5, 1.5, -1.5, -1.5], [1, -1, 1, -1]]).to(device, dtype)[
        ..., None
    ]
    gap = torch.finfo(dtype).eps
    settings = {"step_size": gaps * gap, "eps": eps * gap, "norm": norm, "bounds": None}
    assert torch.equal(ops.pgd_step(clean, clean, grad, **settings), clean + expected * gap * grad)


@pytest.mark.parity
def test_an_l2_step_on_hundreds_of_tiles(device):
    """On a GPU, the first samples are then written while later ones are summed."""
    adv, clean, grad = inputs((140, 1025), device)
    grad[::2, :1024] = 0
    expected = definition(adv.double(), clean.double(), grad.double(), **SETTINGS, norm="l2")
    assert_near(ops.pgd_step(adv, clean, grad, **SETTINGS, norm="l2", out=adv), expected)
