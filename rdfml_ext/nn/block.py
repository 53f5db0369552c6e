"""Convolution, BatchNorm, ReLU and max-pooling as one layer, and finding that pattern in models."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rdfml_ext.ops import channel_moments
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops.block import bn_relu_pool
from rdfml_ext.ops.conv import conv3x3

StatsHook = Callable[[nn.BatchNorm2d, Tensor, int], None]


def _has_hooks(module: nn.Module) -> bool:
    """Its own hooks, or those that `register_module_forward_hook` and its kin set for all."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    )


def can_fuse(x: Tensor) -> bool:
    """Compilers, exporters and tracers get plain ops, so their output needs nothing of ours."""
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(x, Tensor)
    return not tracing and runs_natively(x)


class ConvBlock(nn.Module):
    """`max_pool2d(relu(bn(conv(x))), 2)`, on fused kernels where they apply.

    A layer that carries hooks is called in the ordinary way, so that its hooks run.
    """

    def __init__(self, conv: nn.Conv2d, bn: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.bn = conv, bn
        self._stats_hooks: OrderedDict[int, StatsHook] = OrderedDict()

    def register_stats_hook(self, hook: StatsHook) -> RemovableHandle:
        """Have `hook(bn, stats, count)` called with the (2, C) moments of BatchNorm's input."""
        handle = RemovableHandle(self._stats_hooks)
        self._stats_hooks[handle.id] = hook
        return handle

    def forward(self, x: Tensor) -> Tensor:
        conv, bn, hooks = self.conv, self.bn, self._stats_hooks
        fuse = can_fuse(x)
        if fuse:
            x = x.contiguous(memory_format=torch.channels_last)
        x = conv3x3(x, conv.weight, conv.bias) if fuse and _is_plain_3x3(conv) else conv(x)
        if fuse and _is_plain_bn(bn) and x.numel() > 0:
            y, stats = self._fused(x)
        else:
            y = F.max_pool2d(F.relu(bn(x)), 2)
            stats = torch.stack(channel_moments(x)) if hooks else x
        for hook in hooks.values():
            hook(bn, stats, x.numel() // x.shape[1])
        return y

    def _fused(self, x: Tensor) -> tuple[Tensor, Tensor]:
        bn: Any = self.bn  # _is_plain_bn has ruled out its Nones.
        mean, var, batches = bn.running_mean, bn.running_var, bn.num_batches_tracked
        if not bn.training:
            return bn_relu_pool(x, bn.weight, bn.bias, (mean, var), bn.eps, bool(self._stats_hooks))
        y, stats = bn_relu_pool(x, bn.weight, bn.bias, None, bn.eps)
        with torch.no_grad():
            count = x.numel() // x.shape[1]
            mean.lerp_(stats[0].to(mean.dtype), bn.momentum)
            var.lerp_((stats[1] * (count / (count - 1))).to(var.dtype), bn.momentum)
            batches += 1
        return y, stats


def _is_plain_3x3(conv: nn.Conv2d) -> bool:
    if type(conv) is not nn.Conv2d or _has_hooks(conv):
        return False
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"


def _is_plain_bn(bn: nn.Module) -> bool:
    if type(bn) is not nn.BatchNorm2d or _has_hooks(bn):
        return False
    return bn.affine and bn.track_running_stats and bn.momentum is not None


def _is_halving_pool(pool: nn.Module) -> bool:
    if type(pool) is not nn.MaxPool2d or pool.ceil_mode or pool.return_indices:
        return False
    settings = (pool.kernel_size, 2), (pool.stride, 2), (pool.padding, 0), (pool.dilation, 1)
    return all(value in (wanted, (wanted, wanted)) for value, wanted in settings)


def fuse_blocks(model: nn.Module) -> int:
    """In each `nn.Sequential`, turn runs of the four layers into ConvBlocks. Returns how many.

    The model is changed in place, and its `state_dict` keys with it.
    """
    fused = 0
    for sequence in [module for module in model.modules() if type(module) is nn.Sequential]:
        for i in range(len(sequence) - 3):
            conv, bn, relu, pool = (sequence[i + j] for j in range(4))
            matches = _is_plain_bn(bn) and type(relu) is nn.ReLU and _is_halving_pool(pool)
            if matches and type(conv) is nn.Conv2d and not (_has_hooks(relu) or _has_hooks(pool)):
                assert isinstance(bn, nn.BatchNorm2d)
                sequence[i] = ConvBlock(conv, bn).train(bn.training)
                for j in range(1, 4):
                    sequence[i + j] = nn.Identity()
                fused += 1
    return fused
