"""Learners that change the encoder's weights for each task. The encoder itself is left alone."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from rdfml_ext.learners.base import Learner, Scorer, embed, mix_tasks


def _track_last_batch(model: nn.Module) -> None:
    """Have BatchNorm normalise with each batch, and keep the last one's statistics for `eval`."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.train().momentum = 1.0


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
class Maml(Learner):
    """Gradient descent on the whole encoder and a linear head.

    BatchNorm keeps the support set's statistics to predict, since the head was fitted under them.
    Mixing tasks mixes their images, since there is no one embedding to mix.
    """

    name = "maml"
    inner_lr: float = 0.01
    train_steps: int = 5
    test_steps: int = 10
    first_order: bool = False

    def adapt(self, encoder: nn.Module, support: Tensor, labels: Tensor, ways: int) -> Scorer:
        with torch.inference_mode(False), torch.enable_grad():
            model = copy.deepcopy(encoder).eval().requires_grad_()
            support, labels = support.clone(), labels.clone()
            _track_last_batch(model)
            adapted = _Adapted(model, dict(model.named_parameters()), ways)
            for _ in range(self.test_steps):
                adapted.descend(support, labels, self.inner_lr, second_order=False)
            adapted.freeze()
            with torch.no_grad():
                adapted(support)
            model.eval()
        return adapted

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
class FineTune(Learner):
    """Adam on a copy of the encoder and a new head; BatchNorm keeps the support's statistics."""

    name = "finetune"
    lr: float = 1e-3
    steps: int = 30

    def adapt(self, encoder: nn.Module, support: Tensor, labels: Tensor, ways: int) -> Scorer:
        with torch.inference_mode(False), torch.enable_grad():
            model = copy.deepcopy(encoder).eval().requires_grad_()
            support, labels = support.clone(), labels.clone()
            with torch.no_grad():
                probe = embed(model, support[:1])
            weight = probe.new_zeros(ways, probe.shape[1], requires_grad=True)
            bias = probe.new_zeros(ways, requires_grad=True)
            _track_last_batch(model)
            optimizer = torch.optim.Adam([*model.parameters(), weight, bias], self.lr, fused=True)
            for _ in range(self.steps):
                optimizer.zero_grad()
                F.cross_entropy(F.linear(embed(model, support), weight, bias), labels).backward()
                optimizer.step()
            with torch.no_grad():
                model(support)
            model.eval().requires_grad_(False)
        return lambda images: F.linear(embed(model, images), weight.detach(), bias.detach())
