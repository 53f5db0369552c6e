"""Ways to make, from a `Lab`, the method or the encoder that an experiment scores."""

from collections.abc import Callable
from typing import Any

import torch
from lab import POISON, Lab, is_benign
from torch import nn

import rdfml_ext as rx

RESNET, DINO = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
MOBILENET = "timm:mobilenetv3_small_100.lamb_in1k"
VIT = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def on_pool(
    kind: Any, changes: Any = None, *, models: int | None = None, budget: Any = None, **preset: Any
) -> Callable[[Lab], Any]:
    return lambda lab: lab.method(
        kind, lab.pool(models=models), changes=changes, budget=budget, preset=preset
    )


def resistance(changes: Any = None, budget: Any = None, **more: Any) -> Callable[[Lab], Any]:
    return lambda lab: lab.method(
        rx.Resistance, lab.data.train, changes=changes, budget=budget, **more
    )


class _Features(nn.Module):
    def __init__(self, teacher: nn.Module) -> None:
        super().__init__()
        self.teacher = teacher

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(self.teacher.features(images))


def best_teacher(lab: Lab, pool: rx.ModelPool | None = None) -> nn.Module:
    pool = pool or lab.pool()
    return _Features(
        pool.load(rx.audit(pool, lab.data.val, device=lab.device)[0].index, lab.device)
    )


def untrained(lab: Lab) -> nn.Module:
    torch.manual_seed(lab.seed)
    return rx.nn.Encoder(rx.EncoderSpec()).to(lab.device)


def poisoned(kind: Any, budget: Any, rate: int, defence: str) -> Callable[[Lab], Any]:
    def build(lab: Lab) -> Any:
        pool = rx.mix_pools(lab.pool(), lab.pool(POISON), rate / 100, seed=lab.seed)
        if defence == "benign only":
            pool = rx.ModelPool(teacher for teacher in pool if is_benign(teacher))
        select = {"ROSY": rx.Rosy(len(pool)), "screened": "rosy"}.get(defence, "uniform")
        return lab.method(kind, pool, changes={"guard": False}, budget=budget, select=select)

    return build


def glyph_pool(lab: Lab) -> rx.ModelPool:
    config = rx.PretrainConfig(models=8, steps=200, batch=32, flip=False)
    return rx.pretrain_pool(
        lab.data.train, lab.scratch / "glyph-pool", config, resume=True, device=lab.device
    )


def published(
    kind: Any, *names: str, folders: tuple[str, ...] = (), changes: Any = None, **more: Any
) -> Callable[[Lab], Any]:
    """`images=True` stands for the training classes' images, whose labels are not read."""

    def build(lab: Lab) -> Any:
        members = [teacher for folder in folders for teacher in lab.pool(folder)]
        pool = rx.ModelPool([*members, *map(rx.Teacher.from_name, names)])
        images = {"images": lab.data.train} if more.get("images") is True else {}
        return lab.method(kind, pool, changes=changes, **more | images)

    return build


def student(name: str, robust: bool, changes: Any) -> Callable[[Lab], Any]:
    """ResNet-18 teaches a published model, on the training classes' images."""
    suited = rx.PoolDistillation.variant("fast", robust, published=True)
    return published(
        rx.PoolDistillation, RESNET, changes={**suited, **changes}, images=True, student=name
    )
