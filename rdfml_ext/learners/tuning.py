"""Learners that change the encoder's weights for each task. The encoder itself is left alone."""

import copy
from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from rdfml_ext.learners.base import Learner, Scorer, mix_tasks


class _Adapted:
    """An encoder with weights of its own and a linear head that starts from zero."""

    def __init__(self, encoder: nn.Module, weights: dict[str, Tensor], ways: int) -> None:
        self.encoder, self.weights, self.ways = encoder, weights, ways
        self.head: list[Tensor] = []

    def __call__(self, images: Tensor) -> Tensor:
        # named_parameters lists tied weights once, and functional_call keeps them tied.
        features = functional_call(self.encoder, self.weights, (images,)).flatten(1)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        if not self.head:
            shapes = (self.ways, features.shape[1]), (self.ways,)
            self.head = [features.new_zeros(shape, requires_grad=True) for shape in shapes]
        return F.linear(features, *self.head)

    def descend(self, images: Tensor, labels: Tensor, lr: float, second_order: bool) -> None:
        loss = F.cross_entropy(self(images), labels)
        tensors = [*self.weights.values(), *self.head]
        grads = torch.autograd.grad(
            loss, tensors, create_graph=second_order, materialize_grads=True
        )
        *weights, weight, bias = (t.add(g, alpha=-lr) for t, g in zip(tensors, grads, strict=True))
        self.weights, self.head = dict(zip(self.weights, weights, strict=True)), [weight, bias]

    def freeze(self) -> None:
        self.weights = {name: weight.detach() for name, weight in self.weights.items()}
        self.head = [tensor.detach() for tensor in self.head]


@dataclass(frozen=True)
class _Tuning(Learner):
    """Tunes a copy of the encoder under a new head.

    BatchNorm keeps the support set's statistics to predict, since the head was fitted under them.
    """

    @abstractmethod
    def _tune(self, adapted: _Adapted, support: Tensor, labels: Tensor) -> None: ...

    def adapt(self, encoder: nn.Module, support: Tensor, labels: Tensor, ways: int) -> Scorer:
        with torch.inference_mode(False), torch.enable_grad():
            model = copy.deepcopy(encoder).eval().requires_grad_()
            for layer in model.modules():
                if isinstance(layer, _BatchNorm):
                    layer.train().momentum = 1.0
            adapted, support = (
                _Adapted(model, dict(model.named_parameters()), ways),
                support.clone(),
            )
            self._tune(adapted, support, labels.clone())
            adapted.freeze()
            with torch.no_grad():
                adapted(support)
            model.eval()
        return adapted


@dataclass(frozen=True)
class Maml(_Tuning):
    """Gradient descent on the whole encoder and a linear head.

    Mixing tasks mixes their images, since there is no one embedding to mix.
    """

    name = "maml"
    inner_lr: float = 0.01
    train_steps: int = 5
    test_steps: int = 10
    first_order: bool = False

    def _tune(self, adapted: _Adapted, support: Tensor, labels: Tensor) -> None:
        for _ in range(self.test_steps):
            adapted.descend(support, labels, self.inner_lr, second_order=False)

    def meta_logits(
        self,
        encoder: nn.Module,
        support: Tensor,
        labels: Tensor,
        query: Tensor,
        ways: int,
        mix: Tensor | None = None,
    ) -> Tensor:
        weights: dict[str, Tensor] = {
            n: p for n, p in encoder.named_parameters() if p.requires_grad
        }
        logits = []
        for known, own, unknown in zip(
            mix_tasks(support, mix), labels, mix_tasks(query, mix), strict=True
        ):
            adapted = _Adapted(encoder, weights, ways)
            for _ in range(self.train_steps):
                adapted.descend(known, own, self.inner_lr, not self.first_order)
            logits.append(adapted(unknown))
        return torch.stack(logits)


@dataclass(frozen=True)
class FineTune(_Tuning):
    """Adam on the whole encoder and a linear head."""

    name = "finetune"
    lr: float = 1e-3
    steps: int = 30

    def _tune(self, adapted: _Adapted, support: Tensor, labels: Tensor) -> None:
        with torch.no_grad():
            adapted(support[:2])  # The first call makes the head.
        tensors = [*adapted.weights.values(), *adapted.head]
        optimizer = torch.optim.Adam(tensors, self.lr, fused=True)
        for _ in range(self.steps):
            optimizer.zero_grad()
            F.cross_entropy(adapted(support), labels).backward()
            optimizer.step()
