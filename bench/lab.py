"""What an experiment is, and what it may use."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import rdfml_ext as rx
from rdfml_ext.data import Splits

BENIGN, POISON = "cifar-fs", "off-domain"


@dataclass
class Lab:
    """The inputs of every experiment.

    Attributes:
        pools: Holds the folders `BENIGN` and `POISON`. With None, the first is trained on the data.
        scratch: Where that pool, and tasks that runs share, are kept.
        changes: Settings for every run.
    """

    data: Splits
    pools: Path | None
    scratch: Path
    device: torch.device
    changes: Mapping[str, Any]

    @functools.cached_property
    def pool(self) -> rx.ModelPool:
        if self.pools is not None:
            return rx.ModelPool.from_folder(self.pools / BENIGN)
        config, folder = rx.PretrainConfig(models=100), self.scratch / "pool"
        return rx.pretrain_pool(self.data.train, folder, config, resume=True, device=self.device)

    def poisoned(self, rate: float, seed: int) -> rx.ModelPool:
        if self.pools is None:
            raise SystemExit(f"this experiment needs --pools, with a folder {POISON}")
        return rx.mix_pools(
            self.pool, rx.ModelPool.from_folder(self.pools / POISON), rate, seed=seed
        )

    def method(self, kind: Any, *source: Any, config: Any = None, **more: Any) -> Any:
        config = (config or kind.preset()).replace(self.changes)
        if getattr(config, "recover_once", False):
            more["task_folder"] = self.scratch / "tasks"
        return kind(*source, config=config, val=self.data.val, device=self.device, **more)


@dataclass(frozen=True)
class Experiment:
    """A row of a table.

    Attributes:
        build: Maps a lab and a seed to a method.
        scoring: Arguments of `rx.evaluate`.
        transductive: Whether it is also scored on the query batch's statistics.
        eps, attack_episodes: The radius at which it is also attacked, and in how many episodes.
        confirmed: Whether AutoAttack, which is far slower, checks four of them.
    """

    build: Callable[[Lab, int], Any]
    seeds: int = 1
    scoring: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    transductive: bool = False
    eps: float | None = None
    attack_episodes: int = 300
    confirmed: bool = True


def on_pool(kind: Any, config: Any = None) -> Callable[[Lab, int], Any]:
    return lambda lab, seed: lab.method(kind, lab.pool, config=config, seed=seed)


def on_images(kind: Any, config: Any = None) -> Callable[[Lab, int], Any]:
    return lambda lab, seed: lab.method(kind, lab.data.train, config=config, seed=seed)


def as_black_box(teacher: rx.Teacher) -> rx.Teacher:
    model = teacher.load()

    def predict(images: torch.Tensor) -> torch.Tensor:
        return model(images).softmax(1)

    return rx.Teacher.from_function(predict, input_size=teacher.input_size, max_queries=6000)


def is_benign(teacher: rx.Teacher) -> bool:
    """Ground truth, for scoring alone."""
    return Path(teacher.name).parent.name != POISON
