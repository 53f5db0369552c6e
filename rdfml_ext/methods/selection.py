"""Who picks the teachers: everyone in turn, or ROSY."""

import functools
import statistics
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError, check_choice, check_count
from rdfml_ext._support.settings import Count, Settings, Size
from rdfml_ext.data.image_set import ImageSet, largest_side
from rdfml_ext.evaluation import audit
from rdfml_ext.evaluation.backdoors import natural_images
from rdfml_ext.pool import ModelPool

# A teacher ten points better is picked 1.6 times as often: a preference that keeps the variety.
_WEIGHT_PER_POINT = 0.05


class Selector(ABC):
    """Picks teachers by their index in a pool.

    In a loop of your own: `chosen = selector.select(4, rng)`, train on them, and then
    `selector.update(chosen, accuracy)`.

    Attributes:
        learns: Whether `update` does anything, and a reward is worth measuring.
        vetted: Whether every teacher that it can pick has passed an audit.

    Example:
        >>> class Fixed(rx.Selector):
        ...     probabilities = torch.tensor([0.75, 0.25])
        >>> sorted(Fixed(2).select(4))
        [0, 0, 0, 1]
    """

    learns = False
    vetted = False

    def __init__(self, size: int) -> None:
        check_count("size", size)
        self._credit = torch.zeros(size, dtype=torch.float64)

    def __len__(self) -> int:
        return len(self._credit)

    @property
    @abstractmethod
    def probabilities(self) -> Tensor:
        """Each teacher's long-run share of the picks."""

    def select(self, count: int, rng: torch.Generator | None = None) -> list[int]:
        """Always pick the teacher furthest behind its share, so that none is missed by luck."""
        shares, chosen = self.probabilities.double(), []
        for _ in range(count):
            self._credit += shares
            ties = 1e-9 * torch.rand(len(self), generator=rng, dtype=torch.float64)
            chosen.append(int((self._credit + ties).masked_fill(shares == 0, -torch.inf).argmax()))
            self._credit[chosen[-1]] -= 1
        return chosen

    def update(self, chosen: Sequence[int], reward: float) -> None:  # noqa: B027
        """Learn from the validation accuracy, in [0, 1], that followed training on `chosen`."""

    def rsr(self, benign: Iterable[int]) -> float:
        """The robust sampling rate: the probability of picking one of the `benign` teachers."""
        return float(self.probabilities[list(benign)].sum())

    def describe(self) -> dict[str, Any]:
        return {"name": type(self).__name__}

    def state_dict(self) -> dict[str, Any]:
        return {"credit": self._credit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._credit = state["credit"].clone()


class Uniform(Selector):
    """Every teacher once, in random order, and then again."""

    @property
    def probabilities(self) -> Tensor:
        return torch.full((len(self),), 1 / len(self))


@dataclass(frozen=True)
class RosyRules(Settings):
    """What ROSY's paper leaves open.

    Attributes:
        distinct: Whether one step's teachers are drawn without replacement.
        baseline: What a reward is compared with: a moving average, or the mean of all so far.
        every: The steps from one reward to the next.
        fresh_tasks: A reward is the accuracy on so many new validation tasks. With None, it is that
            on the same 50 each time, so that rewards differ only as the encoder does.
    """

    distinct: bool = False
    baseline: Literal["moving", "mean"] = "moving"
    every: Count = 1
    fresh_tasks: Size | None = None


class Rosy(Selector):
    """One weight a teacher, sampled by softmax and learned by REINFORCE. As published.

    Args:
        size: The number of teachers.
        lr: Adam's rate.
        momentum: Of the moving average of rewards that serves as the baseline.

    Attributes:
        rules: How it draws and learns. TEAPOT sets them to its `rosy` settings.

    Example:
        >>> selector = rx.Rosy(3)
        >>> selector.update([0], reward=0.5)
        >>> selector.update([1], reward=0.9)
        >>> int(selector.probabilities.argmax())
        1
    """

    learns = True
    rules = RosyRules()

    def __init__(self, size: int, *, lr: float = 0.1, momentum: float = 0.9) -> None:
        super().__init__(size)
        self.weights = torch.zeros(size, requires_grad=True)
        self.trusted = torch.ones(size, dtype=torch.bool)
        self.baseline: float | None = None
        self._lr, self._momentum = lr, momentum
        self._optimizer = torch.optim.Adam([self.weights], lr)

    @classmethod
    def screened(
        cls, pool: ModelPool, val: Any, *, lr: float = 0.01, device: Device | None = None
    ) -> Self:
        """Start from an audit: rejected teachers are never picked, and better ones more often.

        The audit says far more than the rewards can, so the rate is lower, and picks follow the
        probabilities evenly instead of at random.
        """
        verdicts = audit(pool, val, device=device)
        scores = [verdict.score for verdict in verdicts if verdict.trusted]
        if not scores:
            raise InputError(
                f"screening trusts no model; the best is {verdicts[0].model}, "
                f"and {verdicts[0].reason}"
            )
        selector = cls(len(pool), lr=lr)
        selector.vetted = True
        for verdict in verdicts:
            selector.trusted[verdict.index] = verdict.trusted
            selector.weights.data[verdict.index] = _WEIGHT_PER_POINT * (
                verdict.score - statistics.mean(scores)
            )
        return selector

    @property
    def probabilities(self) -> Tensor:
        return self._log_probabilities().detach().exp()

    def select(self, count: int, rng: torch.Generator | None = None) -> list[int]:
        if self.vetted:
            return super().select(count, rng)
        distinct = self.rules.distinct and count <= len(self)
        return self.probabilities.multinomial(count, not distinct, generator=rng).tolist()

    @torch.enable_grad()
    def update(self, chosen: Sequence[int], reward: float) -> None:
        baseline = reward if self.baseline is None else self.baseline
        self._optimizer.zero_grad()
        (-(reward - baseline) * self._log_probabilities()[list(chosen)].sum()).backward()
        self._optimizer.step()
        rewards = int(self._optimizer.state[self.weights]["step"])
        momentum = 1 - 1 / rewards if self.rules.baseline == "mean" else self._momentum
        self.baseline = momentum * baseline + (1 - momentum) * reward

    def describe(self) -> dict[str, Any]:
        return {
            "name": "Rosy",
            "screened": self.vetted,
            "lr": self._lr,
            "momentum": self._momentum,
        }

    def state_dict(self) -> dict[str, Any]:
        own = {"weights": self.weights.detach(), "trusted": self.trusted, "baseline": self.baseline}
        return {**super().state_dict(), **own, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights.data.copy_(state["weights"])
        self.trusted, self.baseline = state["trusted"].clone(), state["baseline"]
        self._optimizer.load_state_dict(state["optimizer"])

    def _log_probabilities(self) -> Tensor:
        return self.weights.masked_fill(~self.trusted, -torch.inf).log_softmax(0)


class Choice:
    """What `select=` and `screening=` ask for, checked at once. An audit waits until it is needed.

    Attributes:
        audits: Whether making the selector takes an audit of the pool.
    """

    def __init__(
        self,
        select: Selector | str,
        pool: ModelPool,
        val: Any,
        screening: bool,
        device: Device | None,
    ) -> None:
        if isinstance(select, str):
            check_choice("selector", select, ("uniform", "rosy"))
        elif len(select) != len(pool):
            raise InputError(
                f"the selector is for {len(select)} teachers, but the pool has {len(pool)}"
            )
        if val is None and (select == "rosy" or getattr(select, "learns", False)):
            raise InputError("ROSY needs validation data: --select rosy needs --data")
        if not screening and select != "rosy":
            warnings.warn("--no-screening does nothing without --select rosy", stacklevel=2)
        self.audits = select == "rosy" and screening
        self.pool = pool
        self._select = select
        self._val = val
        self._device = device

    @functools.cached_property
    def selector(self) -> Selector:
        if self.audits:
            return Rosy.screened(self.pool, self._val, device=self._device)
        if isinstance(self._select, str):
            return (Rosy if self._select == "rosy" else Uniform)(len(self.pool))
        return self._select


def pool_to_use(
    pool: ModelPool, selector: Selector, val: ImageSet | None, guard: bool
) -> ModelPool:
    """A pool that needed screening may also hold backdoors, which pass it."""
    if not (guard and selector.vetted) or val is None:
        return pool
    images = natural_images(val, min(largest_side(val), max(t.input_size for t in pool)))
    return ModelPool(teacher.guarded(images) for teacher in pool)
