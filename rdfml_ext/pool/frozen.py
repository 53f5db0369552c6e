"""A classifier made ready to be inverted and to give features."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, check_choice, first_line
from rdfml_ext.nn.block import fuse_blocks
from rdfml_ext.nn.bn_stat_loss import has_bn_stats
from rdfml_ext.nn.preprocess import Preprocess


def _logits(output: Any) -> Any:
    output = getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) else output


def _vectors(features: Tensor) -> Tensor:
    """Feature maps are averaged over space, and token sequences over tokens."""
    if features.dim() == 3:
        return features.mean(1)
    return features.flatten(2).mean(2) if features.dim() > 3 else features


class FrozenTeacher(nn.Module):
    """Maps images in [0, 1] to logits. It takes `model` over: pass a copy of a user's."""

    def __init__(self, model: nn.Module, preprocess: Preprocess, features: str | None) -> None:
        super().__init__()
        self.model = model.cpu().float().eval().requires_grad_(False)
        self.preprocess = preprocess
        first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
        preprocess.channels = 1 if first is not None and first.in_channels == 1 else 3
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if not tensor.isfinite().all():
                raise InputError(f"{name!r} holds NaN or infinite values")
        size = preprocess.size
        probe = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            logits, last_layer = self._trace(probe)
            if features is not None:
                check_choice("layer", features, dict(model.named_modules()))
            self._tap = (features, "output") if features is not None else (last_layer, "input")
            self._speed_up(probe, logits)
        self.num_classes = logits.shape[1]
        self.has_bn = any(map(has_bn_stats, self.model.modules()))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return _logits(self.model(self.preprocess(images))).flatten(1)

    def features(self, images: Tensor) -> Tensor:
        """(N, D): the input of the classifying layer, or the output of the layer named instead."""
        return self.features_and_logits(images)[0]

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        name, side = self._tap
        if name is None:
            raise InputError("no final linear layer gives the logits: name a layer with features=")
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            taken.append(inputs[0] if side == "input" else _logits(output).clone())

        with self.model.get_submodule(name).register_forward_hook(take):
            logits = self(images)
        if not taken:
            raise InputError(f"the layer {name!r} never runs")
        return _vectors(taken[-1]), logits

    def _trace(self, probe: Tensor) -> tuple[Tensor, str | None]:
        """The logits, and the name of the last layer to run that has one output for each."""
        ran: list[tuple[str, int]] = []
        handles = [
            layer.register_forward_hook(lambda m, *_, name=name: ran.append((name, len(m.weight))))
            for name, layer in self.model.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
        ]
        try:
            logits = self(probe)
        except Exception as error:
            size = self.preprocess.size
            raise InputError(f"fails on {size}-pixel images: {first_line(error)}") from error
        finally:
            for handle in handles:
                handle.remove()
        if logits.shape[0] != len(probe) or logits.shape[1] < 2 or not logits.isfinite().all():
            raise InputError("does not give finite logits for two or more classes")
        return logits, next((name for name, size in reversed(ran) if size == logits.shape[1]), None)

    def _speed_up(self, probe: Tensor, logits: Tensor) -> None:
        """Use fused blocks and channels-last weights, if the model then gives the same logits."""
        original, self.model = self.model, copy.deepcopy(self.model)
        try:
            if self._tap[1] == "input":  # A named layer must stay as it is.
                fuse_blocks(self.model)
            self.model.to(memory_format=torch.channels_last)
            same = torch.allclose(self(probe), logits, rtol=1e-3, atol=1e-3)
        except Exception:  # Its forward reaches into a Sequential, or views its activations.
            same = False
        if not same:
            self.model = original
