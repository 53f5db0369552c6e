"""What the methods that learn from a pool have in common."""

from collections.abc import Sequence
from typing import Any, TypeVar

from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError, check_choice
from rdfml_ext._support.seeds import derive_seed
from rdfml_ext.inversion import RecoveredTask, Recovery
from rdfml_ext.methods.selection import Rosy, Selector, Uniform
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Config, Method

C = TypeVar("C", bound=Config)


class DataFreeMethod(Method[C]):
    def __init__(
        self,
        pool: ModelPool,
        config: C | str,
        val: Any,
        select: Selector | str,
        seed: int,
        device: Device | None,
    ) -> None:
        super().__init__(config, val, seed, device)
        if not isinstance(pool, ModelPool):
            raise InputError(f"pool must be a ModelPool, not {type(pool).__name__}")
        if isinstance(select, str):
            check_choice("selector", select, ("uniform", "rosy"))
        if self.val is None and (select == "rosy" or getattr(select, "learns", False)):
            raise InputError("ROSY needs validation data")
        if isinstance(select, str):
            select = (
                Rosy.screened(pool, self.val, device=self.device)
                if select == "rosy"
                else Uniform(len(pool))
            )
        if len(select) != len(pool):
            raise InputError(
                f"the selector is for {len(select)} teachers, but the pool has {len(pool)}"
            )
        self.pool, self.selector = pool, select

    def describe(self) -> dict[str, Any]:
        return {
            **super().describe(),
            "pool": self.pool.describe(),
            "selector": self.selector.describe(),
        }

    def summary(self) -> dict[str, Any]:
        if not self.selector.learns:
            return {}
        return {
            "teacher_probabilities": [round(p, 6) for p in self.selector.probabilities.tolist()]
        }

    def _select(self, count: int) -> list[int]:
        return self.selector.select(count, self._rng("select", per_rank=False))

    def _reward(self, teachers: Sequence[int]) -> None:
        if self.selector.learns:
            self.selector.update(teachers, self._val_accuracy() / 100)

    def _recover(self, recovery: Recovery, teachers: Sequence[int]) -> list[RecoveredTask]:
        seed, size = derive_seed(self.seed, "recover", self.steps_done), self.encoder.input_size
        return recovery(self.pool, teachers, size, seed, self.device, self.config.precision)
