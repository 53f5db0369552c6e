"""What the methods that learn from a pool have in common."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device
from rdfml_ext._support.seeds import derive_seed
from rdfml_ext.defence import Offer
from rdfml_ext.defence.rewards import measure_reward
from rdfml_ext.defence.selection import Rosy, RosyRules, Selector
from rdfml_ext.inversion import RecoveredTask, Recovery
from rdfml_ext.inversion.inverter import Attempt, InversionLoss, KeptInverters
from rdfml_ext.pool import ModelPool, Teacher
from rdfml_ext.training import Config, Method

C = TypeVar("C", bound=Config)


class Inverting:
    """A method that recovers images from its teachers."""

    def inversion_loss(self, attempt: Attempt) -> Tensor:
        """Give the loss of one task's images, as in equations 3 to 5 of the TEAPOT paper.

        Override it to add a term. Recovery descends the result, and keeps the images at its lowest.
        """
        return attempt.loss()

    def _own_loss(self) -> InversionLoss | None:
        """Give `inversion_loss`, unless it is the usual one, which many tasks compute at once."""
        is_usual = getattr(self.inversion_loss, "__func__", None) is Inverting.inversion_loss
        return None if is_usual else self.inversion_loss


class PoolMethod(Inverting, Method[C]):
    """A `Method` that learns from a pool of models.

    Args:
        val: Labelled images of other classes. They pick the best checkpoint and inform the audit,
            and are never trained on.
        select: Who picks the teachers. "audit" sets useless models aside and guards suspect ones,
            and is the default outside the `paper` presets. "uniform" takes every model as it is.
            "rosy" starts from the audit, and learns from rewards. Or pass a `Selector`.
        screening: Whether "rosy" starts from the audit.

    Attributes:
        pool: The models, which `prepare` puts behind their guards.

    Example:
        >>> class Picker(rx.PoolMethod):
        ...     name, presets = "picker", {"fast": rx.Config()}
        ...
        ...     def setup(self):
        ...         self.encoder = self.new_encoder()
        ...
        ...     def train_step(self):
        ...         return {"teachers": len(self.select(2))}
        >>> Picker(pool).step()
        {'teachers': 2}
    """

    takes: ClassVar[Collection[str]] = ("pool", "val", "select", "screening")
    needs: ClassVar[Collection[str]] = ("pool",)

    def __init__(
        self,
        pool: ModelPool,
        *,
        val: Any = None,
        config: C | str | None = None,
        select: Selector | str | None = None,
        screening: bool = True,
        student: nn.Module | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        super().__init__(val=val, config=config, student=student, seed=seed, device=device)
        self._take(Offer(pool, select, screening))
        self._inverters = KeptInverters()

    def _eligible_teachers(self) -> Iterator[Teacher]:
        return (self.pool[index] for index in self.eligible())

    def select(self, count: int) -> list[int]:
        """Pick the indices of `count` teachers for this step, the same on every rank."""
        return self.selector.select(count, self.rng("select", per_rank=False))

    def reward(self, teachers: Sequence[int]) -> None:
        """Reward a selector for training on `teachers`, as in algorithm 2 of the TEAPOT paper."""
        rules = self.selector.rules if isinstance(self.selector, Rosy) else RosyRules()
        if not self.selector.learns or (self.steps_done + 1) % rules.every:
            return
        assert self.val is not None
        shares = ranks.gather(list(teachers))  # Ranks may have drawn different ones.
        alike = all(share == shares[0] for share in shares)
        seed = derive_seed(self.seed, "reward", self.steps_done)
        score = measure_reward(self.encoder, self.val, rules, seed, self.config.precision)
        self.selector.update(shares[0] if alike else sorted(set().union(*shares)), score)

    def recover(self, recovery: Recovery, teachers: Sequence[int]) -> list[RecoveredTask]:
        """Recover one task of images from each of `teachers`, at the encoder's input size."""
        return self._recover(recovery, teachers, derive_seed(self.seed, "recover", self.steps_done))

    def _recover(
        self, recovery: Recovery, teachers: Sequence[int], seed: int
    ) -> list[RecoveredTask]:
        size, precision = self.encoder.input_size, self.config.precision
        return recovery(
            self.pool,
            teachers,
            size,
            seed,
            self.device,
            precision,
            self._inverters,
            self._own_loss(),
        )

    def summary(self) -> dict[str, Any]:
        if not self.selector.learns:
            return {}
        shares = self.selector.probabilities.tolist()
        return {"teacher_probabilities": [round(share, 6) for share in shares]}
