"""The accuracy experiments: for each suite, its named runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

import rdfml_ext as rx
from rdfml_ext.data import Splits
from rdfml_ext.data.glyphs import draw_glyphs

RATES = 10, 20, 40, 60, 80
RESNET, DINO = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
# TEAPOT at about a third of the `fast` preset's cost, for tables that need dozens of runs.
SMALL = {
    "steps": 800,
    "validate_every": 100,
    "recovery.per_class": 8,
    "recovery.images.steps": 20,
    "opening_every": 16,
    "task_budget": 100,
}
# The equal budget of the RESISTANCE ablations.
SHORT = {"steps": 500, "validate_every": 500, "encoder.width": 32}


@dataclass
class Lab:
    """What an experiment may use."""

    npz: Path
    pools: Path
    scratch: Path
    seed: int
    device: torch.device
    split: str
    changes: dict[str, Any]

    @functools.cached_property
    def data(self) -> Splits:
        return (
            rx.load_dataset(draw_glyphs(), "auto")
            if self.split == "glyphs"
            else rx.load_dataset(self.npz, self.split)
        )

    def pool(self, name: str = "cifar-fs", models: int | None = None) -> rx.ModelPool:
        whole = rx.ModelPool.from_folder(self.pools / name)
        return rx.ModelPool(list(whole)[:models])

    def method(
        self, kind: Any, *source: Any, changes: Any = None, preset: Any = (), **more: Any
    ) -> Any:
        config = kind.preset("fast", *preset).replace({**(changes or {}), **self.changes})
        arguments = {"val": self.data.val, "seed": self.seed, "device": self.device, **more}
        return kind(*source, config=config, **arguments)


@dataclass(frozen=True)
class Experiment:
    """`build` gives a method to train, or an encoder to score as it is."""

    build: Callable[[Lab], Any]
    seeds: int = 1
    split: str = "cifar-fs"
    episodes: int = 600
    per_class: int | None = None  # test images, for encoders too dear to run on all
    attacked: dict[int, int] = field(default_factory=dict)  # episodes under PGD-20 and CW, by shots
    autoattack: int = 0  # 5-shot episodes under AutoAttack
    paper: str = ""


def on_pool(
    kind: Any, changes: Any = None, *preset: Any, models: int | None = None
) -> Callable[[Lab], Any]:
    return lambda lab: lab.method(kind, lab.pool(models=models), changes=changes, preset=preset)


def resistance(changes: Any = None) -> Callable[[Lab], Any]:
    return lambda lab: lab.method(rx.Resistance, lab.data.train, changes=changes)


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


def poisoned(kind: Any, changes: Any, rate: int, defence: str) -> Callable[[Lab], Any]:
    def build(lab: Lab) -> Any:
        pool = rx.mix_pools(lab.pool(), lab.pool("off-domain"), rate / 100, seed=lab.seed)
        if defence == "benign only":
            pool = rx.ModelPool(teacher for teacher in pool if is_benign(teacher))
        select = {"ROSY": rx.Rosy(len(pool)), "screened": "rosy"}.get(defence, "uniform")
        return lab.method(kind, pool, changes=changes, select=select)

    return build


def is_benign(teacher: rx.Teacher) -> bool:
    """Ground truth, for scoring alone."""
    return Path(teacher.name).parent.name != "off-domain"


def glyph_pool(lab: Lab) -> rx.ModelPool:
    config = rx.PretrainConfig(8, steps=200, batch=32, flip=False)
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


def on_recovered(lab: Lab) -> Any:
    recovered = rx.recover_images(
        lab.pool(), rx.PoolDistillation.preset().recovery, seed=lab.seed, device=lab.device
    )
    return lab.method(rx.Resistance, recovered, changes={"steps": 1500, "encoder.width": 32})


_ROBUST: dict[str, Any] = {"attacked": {5: 100, 1: 30}, "autoattack": 2}
_TUNED = 100  # episodes, for learners that tune the encoder on each
_ABLATIONS = {
    "RESISTANCE": {},
    "natural training": {"attack": "none"},
    "similarity learner alone": {"learners": "similarity"},
    "concept learner alone": {"learners": "concept"},
    "no redistribution": {"redistribute": False},
    "the paper's beta and T": {"beta": 0.99, "redistribute_from": 0.8},
    "no harmonisation": {"harmonise": False},
    "concept learner sees support": {"concept_sees_support": True},
    "prediction ensemble": {"unify": "prediction-ensemble"},
    "feature ensemble": {"unify": "feature-ensemble"},
    "feature distillation": {"unify": "feature-distillation"},
    "PGD-2": {"attack": "pgd", "attack_steps": 2, "step_size": 5 / 255},
    "PGD-2, no global perturbation": {
        "attack": "pgd",
        "attack_steps": 2,
        "step_size": 5 / 255,
        "global_perturbation": False,
    },
}
_VANILLA = {**SMALL, "interpolate": False, "mix": 0.0, "teacher_guided": False}
_BOUND, _WIDE = {"max_macs": 120e6}, {"encoder.width": 64}
_CONV4S, _ALL_CONV4S = ("cifar-fs",), ("cifar-fs", "off-domain")
_NO_FLIP = {"recovery.flip": False, "steps": 1500}

SUITES: dict[str, dict[str, Experiment]] = {
    "main": {
        "distillation": Experiment(on_pool(rx.PoolDistillation), seeds=3),
        "distillation, Conv4-64": Experiment(on_pool(rx.PoolDistillation, _WIDE)),
        "distillation, float32": Experiment(on_pool(rx.PoolDistillation, {"precision": "float32"})),
        "TEAPOT": Experiment(on_pool(rx.Teapot), seeds=3, paper="40.3 / 55.7"),
        "TEAPOT-ANIL": Experiment(on_pool(rx.Teapot, None, "anil"), paper="39.7 / 52.9"),
        "TEAPOT-MAML": Experiment(on_pool(rx.Teapot, None, "maml"), episodes=_TUNED),
        "PURER": Experiment(on_pool(rx.Purer), paper="27.0 / 40.5"),
        "PURER-ANIL": Experiment(on_pool(rx.Purer, None, "anil"), paper="26.4 / 41.2"),
        "DRO": Experiment(on_pool(rx.Dro), episodes=_TUNED, paper="29.4 / 35.3"),
        "AVERAGE": Experiment(on_pool(rx.Average), episodes=_TUNED, paper="23.9 / 27.0"),
        "RANDOM": Experiment(
            lambda lab: lab.method(rx.Random), episodes=_TUNED, paper="28.6 / 34.8"
        ),
        "best single teacher": Experiment(best_teacher),
        "untrained encoder": Experiment(untrained),
        "raw pixels": Experiment(lambda _: nn.Flatten()),
    },
    "robust": {
        "RESISTANCE": Experiment(resistance(), **_ROBUST),
        "distillation, robust": Experiment(on_pool(rx.PoolDistillation, None, True), **_ROBUST),
        "RESISTANCE on recovered images": Experiment(on_recovered, attacked={5: 40}),
        "RESISTANCE, FC100": Experiment(
            resistance({"steps": 1500, "encoder.width": 32}), split="fc100", attacked={5: 40}
        ),
    },
    "ablations": {
        name: Experiment(resistance(SHORT | c), attacked={5: 30}) for name, c in _ABLATIONS.items()
    },
    "poison": {
        f"{kind.name}, {rate}%, {defence}": Experiment(
            poisoned(kind, changes, rate, defence), seeds=seeds
        )
        for kind, changes, rates, seeds in (
            (rx.Teapot, SMALL, RATES, 1),
            (rx.Purer, {}, (20, 40), 3),
        )
        for rate in rates
        for defence in ("no defence", "ROSY", "screened", "benign only")
        if defence != "benign only"
        or rate >= 40  # Up to 40%, the benign models are the same hundred.
    },
    "tables": {
        "V": Experiment(on_pool(rx.Teapot, _VANILLA | {"memory_tasks": 4}), paper="26.8 / 39.2"),
        "V + M": Experiment(on_pool(rx.Teapot, _VANILLA), paper="28.3 / 41.5"),
        "V + M + I": Experiment(
            on_pool(rx.Teapot, SMALL | {"teacher_guided": False}), paper="38.4 / 53.5"
        ),
        "V + M + I + T": Experiment(on_pool(rx.Teapot, SMALL), paper="40.3 / 55.7"),
        "classes drawn singly": Experiment(on_pool(rx.Teapot, SMALL | {"together": 1})),
        **{
            f"memory of {size}": Experiment(
                on_pool(rx.Teapot, SMALL | {"memory_tasks": size}), paper=paper
            )
            for size, paper in {1: "34.1 / 48.1", 10: "39.3 / 54.0", 20: "40.8 / 57.1"}.items()
        },
        **{
            f"TEAPOT, {size} models": Experiment(
                on_pool(rx.Teapot, SMALL, models=size), paper=paper
            )
            for size, paper in {10: "38.3 / 49.8", 50: "39.2 / 52.4"}.items()
        },
        **{
            f"AVERAGE, {n} models": Experiment(on_pool(rx.Average, models=n), episodes=_TUNED)
            for n in (1, 10)
        },
    },
    "other-pools": {
        "glyphs, distillation": Experiment(
            lambda lab: lab.method(rx.PoolDistillation, glyph_pool(lab), changes=_NO_FLIP),
            split="glyphs",
        ),
        "glyphs, TEAPOT": Experiment(
            lambda lab: lab.method(rx.Teapot, glyph_pool(lab), changes=_NO_FLIP), split="glyphs"
        ),
        "glyphs, best single teacher": Experiment(
            lambda lab: best_teacher(lab, glyph_pool(lab)), split="glyphs"
        ),
        "glyphs, untrained encoder": Experiment(untrained, split="glyphs"),
        "glyphs, distillation, recovered images alone": Experiment(
            lambda lab: lab.method(
                rx.PoolDistillation, glyph_pool(lab), changes=_NO_FLIP, images="recovered"
            ),
            split="glyphs",
        ),
        "glyphs, frozen, own pool": Experiment(
            lambda lab: lab.method(rx.FrozenFeatures, glyph_pool(lab)), split="glyphs"
        ),
        "glyphs, frozen, ResNet-18": Experiment(
            published(rx.FrozenFeatures, RESNET, changes=_BOUND), split="glyphs"
        ),
        "glyphs, ResNet-18": Experiment(
            published(rx.PoolDistillation, RESNET, changes=_NO_FLIP), split="glyphs"
        ),
        "glyphs, ResNet-18, images": Experiment(
            published(rx.PoolDistillation, RESNET, changes=_NO_FLIP, images=True), split="glyphs"
        ),
    },
    "frozen": {
        "ResNet-18, 120M": Experiment(published(rx.FrozenFeatures, RESNET, changes=_BOUND)),
        "ResNet-18, 120M, no validation": Experiment(
            published(rx.FrozenFeatures, RESNET, changes=_BOUND, val=None)
        ),
        "ResNet-18 and 168 Conv4s, 120M": Experiment(
            published(rx.FrozenFeatures, RESNET, folders=_ALL_CONV4S, changes=_BOUND)
        ),
        "ResNet-18 and DINOv2": Experiment(
            published(rx.FrozenFeatures, RESNET, DINO), per_class=60
        ),
        "100 Conv4s": Experiment(published(rx.FrozenFeatures, folders=_CONV4S)),
        "168 Conv4s": Experiment(published(rx.FrozenFeatures, folders=_ALL_CONV4S)),
    },
    "published": {
        "ResNet-18": Experiment(published(rx.PoolDistillation, RESNET)),
        "ResNet-18, no validation": Experiment(published(rx.PoolDistillation, RESNET, val=None)),
        "ResNet-18, images": Experiment(published(rx.PoolDistillation, RESNET, images=True)),
        "ResNet-18, images, Conv4-64": Experiment(
            published(rx.PoolDistillation, RESNET, changes=_WIDE, images=True)
        ),
        "100 Conv4s and ResNet-18": Experiment(
            published(rx.PoolDistillation, RESNET, folders=_CONV4S)
        ),
    },
}
