import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rdfml_ext as rx
from rdfml_ext.nn.augment import Jitter, fade_colours, mix_images
from rdfml_ext.nn.backbones import BACKBONES
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.nn.generator import ConditionalGenerator, UpsampleConv
from rdfml_ext.nn.preprocess import resize


@pytest.mark.parametrize("arch", ["conv4", "smooth-conv4", "pooled-resnet12"])
def test_training_with_and_without_the_kernels_ends_alike(arch, native, device):
    first = BACKBONES[arch](6, 3, input_size=16).to(device, torch.float64)
    models = {"native": first, "reference": copy.deepcopy(first)}
    x, y = torch.randn(9, 3, 16, 16).to(device, torch.float64), torch.arange(9, device=device) % 3
    for backend, model in models.items():
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with rx.use_backend(backend):
            for _ in range(5):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models.values()))


def test_hooks_inside_a_block_still_run():
    model, seen = rx.nn.Conv4(4, input_size=16), []
    model.features[0].bn.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    model(torch.rand(2, 3, 16, 16))
    assert seen == [(2, 4, 16, 16)]


def test_the_transposed_convolution_equals_upsampling_and_convolving():
    layer, x = UpsampleConv(3, 4), torch.randn(2, 3, 5, 6)
    torch.testing.assert_close(
        layer(x), F.conv2d(F.interpolate(x, scale_factor=2), layer.weight, padding=1)
    )


def test_the_generator_depends_on_the_label():
    images = ConditionalGenerator(2, 16, 4, 8)(torch.randn(1, 8).expand(2, -1), torch.arange(2))
    assert images.shape == (2, 3, 16, 16)
    assert not torch.equal(*images)


@pytest.mark.parametrize(
    ("arch", "size", "features"),
    [("conv4", 32, 256), ("conv4", 84, 1600), ("resnet12", 32, 640), ("resnet12", 84, 640)],
)
def test_the_papers_feature_sizes(arch, size, features):
    encoder = rx.nn.Encoder(EncoderSpec(arch, 64, size))
    assert encoder(torch.rand(2, 1, 40, 50)).shape == (2, features)


@given(size=st.integers(8, 20), seed=st.integers(0, 99))
def test_a_shift_is_the_same_with_and_without_gradients(size, seed):
    jitter = Jitter.draw((3,), size, torch.Generator().manual_seed(seed), reach=size // 4)
    images = torch.rand(3, 2, size, size)
    torch.testing.assert_close(jitter(images), jitter(images.clone().requires_grad_()))


def test_blending_takes_at_most_half_from_the_previous_task():
    images = torch.arange(2.0).view(2, 1, 1, 1, 1).expand(2, 200, 3, 2, 2)
    taken = (mix_images(images, 0.5, torch.Generator().manual_seed(0)) - images).abs()
    assert 0.45 < taken.max() <= 0.5
    assert (taken > 0).float().mean() == pytest.approx(0.5, abs=0.1)


def test_fading_keeps_brightness_and_loses_no_more_colour_than_asked():
    images = torch.rand(50, 3, 4, 4)
    faded = fade_colours(images, 0.8, torch.Generator().manual_seed(0))
    torch.testing.assert_close(faded.mean(1), images.mean(1))
    kept = faded.std(1).sum((1, 2)) / images.std(1).sum((1, 2))
    assert 0.2 <= kept.min() < 0.3 < 0.9 < kept.max() <= 1


def test_centring_follows_the_training_mean_and_acts_only_outside_training():
    encoder, images = rx.nn.Encoder(EncoderSpec(width=4, centre=True)), torch.rand(6, 3, 32, 32)
    for _ in range(200):
        trained = encoder(images)
    assert trained.min() >= 0
    raw = encoder.eval().backbone(encoder.preprocess(images))
    torch.testing.assert_close(encoder(images), raw - trained.mean(0), atol=1e-3, rtol=0)


def test_a_global_hook_sees_the_layers_of_fused_blocks():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        rx.nn.Conv4(4, input_size=16).eval()(torch.rand(2, 3, 16, 16))
    assert seen.count(nn.Conv2d) == seen.count(nn.BatchNorm2d) == 4


def test_shrinking_by_a_large_factor_avoids_the_kernel_that_cuda_refuses(device, monkeypatch):
    images = torch.rand(1, 3, 403, 403)
    expected = F.interpolate(images, (4, 4), mode="bilinear", antialias=True)
    monkeypatch.delattr(F, "interpolate")
    torch.testing.assert_close(resize(images.to(device), 4).cpu(), expected)
