import copy
import gc
import weakref

import pytest
import timm.layers
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from toys import snapshot

import rdfml_ext as rx

pytestmark = pytest.mark.usefixtures("backend")


def seasoned(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    return model.eval()


def term(x, layer):
    var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    return (mean - layer.running_mean).norm() + (var - layer.running_var).norm()


def measured(model, x):
    with rx.BNStatLoss(model) as stats:
        model(x)
        return stats.loss()


def assert_same_loss(actual, expected, x):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (actual, expected)))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.BatchNorm1d, (6, 3)),
        (nn.BatchNorm1d, (6, 3, 5)),
        (nn.BatchNorm2d, (6, 3, 4, 4)),
        (nn.BatchNorm3d, (2, 3, 2, 3, 4)),
        (nn.SyncBatchNorm, (6, 3, 4, 4)),
        (FrozenBatchNorm2d, (6, 3, 4, 4)),
        (timm.layers.BatchNormAct2d, (6, 3, 4, 4)),
    ],
)
def test_every_kind_of_layer_counts_once_for_each_call(kind, shape, device):
    layer, x = seasoned(kind(3)).to(device), torch.randn(shape, device=device, requires_grad=True)
    model = nn.Sequential(layer, nn.ReLU(inplace=kind is not timm.layers.BatchNormAct2d), layer)
    assert_same_loss(measured(model, x), term(x, layer) + term(layer(x).relu(), layer), x)


def test_fused_blocks_give_the_loss_of_plain_layers(device):
    model = seasoned(rx.nn.Conv4(8, 3, input_size=16)).to(device)
    x = hidden = torch.randn(5, 3, 16, 16, device=device, requires_grad=True)
    expected = 0
    for block in model.features:
        hidden = block.conv(hidden)
        expected = expected + term(hidden, block.bn)
        hidden = nn.functional.max_pool2d(block.bn(hidden).relu(), 2)
    assert_same_loss(measured(model, x), expected, x)


def test_in_train_mode_the_target_is_the_statistics_before_the_call():
    layer, x = seasoned(nn.BatchNorm1d(3)).train(), torch.randn(8, 3, requires_grad=True)
    before = copy.deepcopy(layer)
    assert_same_loss(measured(layer, x), term(x, before), x)


def test_each_call_starts_a_new_sum():
    layer, x = seasoned(nn.BatchNorm1d(3)), torch.randn(8, 3)
    with rx.BNStatLoss(layer) as stats:
        layer(2 * x)
        layer(x)
        torch.testing.assert_close(stats.loss(), term(x, layer))


def test_an_exception_leaves_no_hook_and_no_graph():
    model = nn.Sequential(nn.BatchNorm2d(3), rx.nn.Conv4(4, input_size=16)).eval()
    before, stats = snapshot(model), rx.BNStatLoss(model)
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    for _ in range(3):
        with pytest.raises(KeyError), stats:  # noqa: PT012
            model(x)
            raise KeyError
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    assert snapshot(model) == before
    assert not any(block._stats_hooks for block in model[1].features)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 2), "no BatchNorm"),
        (nn.BatchNorm1d(2, track_running_stats=False), "no running statistics"),
    ],
)
def test_a_model_without_statistics_is_refused(model, message):
    with pytest.raises(rx.InputError, match=message):
        rx.BNStatLoss(model)
