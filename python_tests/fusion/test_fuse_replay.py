"""Without gradients, later calls replay the second. Nothing may tell them from the first."""

import gc
import weakref

import pytest
import torch
import torchvision
from torch import nn
from two_blocks import TwoBlocks

import rdfml_ext as rx
from rdfml_ext.fusion.plan import Plan

pytestmark = pytest.mark.usefixtures("native")


class Pair(TwoBlocks):
    def forward(self, x, other):
        y = self.relu(self.bn(self.conv(x)))
        left, right = (self.bn2(self.conv2(y)) + y).chunk(2, 1)
        return {"joined": torch.cat([right, left, other], dim=1), "flat": y.reshape(y.size(0), -1)}


@pytest.fixture
def warm():
    """A frozen model, whose fused view has reached the stage of replaying."""
    model = Pair().eval().requires_grad_(False)
    for _ in range(3):
        rx.nn.fuse(model)(*torch.rand(2, 2, 3, 8, 8))
    return model


def _agrees(model, *inputs):
    for _ in range(3):
        torch.testing.assert_close(rx.nn.fuse(model)(*inputs), model(*inputs), check_stride=True)


def test_a_replay_takes_no_step_and_gives_the_first_calls_bits(monkeypatch):
    fast = rx.nn.fuse(torchvision.models.mobilenet_v3_small().eval().requires_grad_(False))
    x = torch.rand(1, 3, 40, 40)
    first, _ = fast(x), fast(torch.rand_like(x))
    monkeypatch.setattr(Plan, "_run_steps", lambda *_: pytest.fail("it took the steps"))
    assert torch.equal(fast(x), first)


def test_a_replay_reads_the_weights_as_they_are_now(warm):
    warm.conv.weight.data.mul_(2)
    warm.bn2.running_mean = torch.randn(8)
    _agrees(warm, *torch.rand(2, 2, 3, 8, 8))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: x[:1],
        lambda model, x: x.transpose(2, 3),
        lambda model, x: model.double() and x.double(),
        lambda model, x: x.to(memory_format=torch.channels_last),
    ],
)
def test_other_tensors_get_a_run_of_their_own(warm, change):
    _agrees(warm, *(change(warm, x) for x in torch.rand(2, 2, 3, 8, 8)))


def test_one_tensor_given_twice_is_not_taken_for_two_that_are_always_the_same():
    model, (x, other) = Pair().eval().requires_grad_(False), torch.rand(2, 2, 3, 8, 8)
    _agrees(model, x, x)
    _agrees(model, x, other)


def test_a_gradient_and_autocast_are_not_lost_after_replays(warm):
    x, other = torch.rand(2, 2, 3, 8, 8)
    assert rx.nn.fuse(warm)(x.clone().requires_grad_(), other)["flat"].requires_grad
    with torch.autocast("cpu"):
        assert rx.nn.fuse(warm)(x, other)["flat"].dtype == torch.bfloat16


def test_a_replay_in_training_mode_counts_each_batch_once(warm):
    _agrees(warm.train(), *torch.rand(2, 2, 3, 8, 8))
    assert warm.bn.num_batches_tracked == 6


def test_a_recording_keeps_no_tensor_alive():
    model, x = Pair().eval().requires_grad_(False), torch.rand(2, 3, 8, 8)
    _agrees(model, x, x + 1)
    kept = weakref.ref(x), weakref.ref(model.conv.weight)
    del x
    model.conv.weight = None
    gc.collect()
    assert [ref() for ref in kept] == [None, None]


def test_a_tiny_batchnorm_alone_is_left_to_pytorch_from_the_first_call(monkeypatch):
    monkeypatch.undo()
    block = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU())
    tiny, large = torch.randn(4, 16, 4, 4), torch.randn(4, 16, 32, 32)
    for _ in range(2):
        assert "too small" in str(rx.nn.fuse(block).explain(tiny))
    assert "BatchNorm + ReLU" in str(rx.nn.fuse(block).explain(large))
