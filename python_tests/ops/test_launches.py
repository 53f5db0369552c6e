"""What the CUDA kernels launch. These run only under emulation, which keeps a log of that."""

import ctypes
import os

import pytest
import torch
from pretend_device import kernels_of
from torch.utils._python_dispatch import TorchDispatchMode

import rdfml_ext as rx
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm, Tail

LIBRARY = os.environ.get("RDFML_EMULATED_KERNELS")
pytestmark = [pytest.mark.parity, pytest.mark.skipif(not LIBRARY, reason="needs the emulation")]
MULTIPROCESSORS = 132  # of an H100


def launches():
    """The blocks of each launch since the last call."""
    return list(iter(ctypes.CDLL(LIBRARY).next_launch, 0))


def test_native_prototype_kernels_fill_a_card_at_the_papers_shapes(native):
    support, query = (torch.rand(4, rows, 640, requires_grad=True) for rows in (25, 75))
    launches()
    rx.ops.proto_logits(support, torch.arange(25) % 5, query, 5).sum().backward()
    means, *others = launches()
    assert means == 4 * 5 * 640 // (32 * 4)  # A warp for every 32 loads of a row: all there are.
    assert len(others) == 2
    assert min(others) >= MULTIPROCESSORS


def test_native_ops_launch_what_the_stand_in_for_a_gpu_counts(native, monkeypatch):
    seen = set()
    # Under a mode such as the one below, this backward pass would keep to PyTorch's own ops.
    monkeypatch.setattr("rdfml_ext.ops.norm_act.needs_plain_backward", lambda grad: False)

    class Check(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launches()
            result = op(*args, **kwargs or {})
            if op.namespace == "rdfml":
                assert len(launches()) == kernels_of(op, args, kwargs or {}), op
                seen.add(op.overloadpacket.__name__)
            return result

    x, ones = torch.rand(2, 4, 4, 4, requires_grad=True), torch.ones(4)
    rows, learned = x.flatten(2), ones.clone().requires_grad_()
    with Check():
        results = [rx.ops.bn_stat_loss(x, ones, ones), *rx.ops.channel_moments(x)]
        results += rx.ops.channel_moments(x.to(memory_format=torch.channels_last), per_sample=True)
        for labels in torch.arange(4) % 2, torch.rand(2, 4, 2):
            results.append(rx.ops.proto_logits(rows, labels, rows, 2))
        for weight, training in (ones, False), (learned, False), (ones, True):
            norm = BatchNorm(weight, ones, ones.clone(), ones.clone(), training)
            results += [norm_act(x, norm, None, Tail(0.0), stats)[0] for stats in (False, True)]
        sum(result.sum() for result in results).backward()
        for norm in "linf", "l2":
            rx.ops.pgd_step(*[x.detach()] * 3, step_size=0.1, eps=0.1, norm=norm)
    assert len(seen) == 10
