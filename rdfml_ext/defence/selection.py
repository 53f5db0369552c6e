"""Who picks the teachers: each in turn, those that an audit trusts, or ROSY."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError, check_count
from rdfml_ext._support.settings import Count, NonNegative, Settings, Size
from rdfml_ext.defence.auditing import audit
from rdfml_ext.defence.verdicts import Verdict
from rdfml_ext.pool import ModelPool

# A teacher ten points better is picked 1.6 times as often: a preference that keeps the variety.
_WEIGHT_PER_POINT = 0.05


class Selector(ABC):
    """Picks teachers by their index in a pool.

    In a loop of your own: `chosen = selector.select(4, rng)`, train on them, and then
    `selector.update(chosen, accuracy)`.

    Attributes:
        learns: Whether `update` does anything, and a reward is worth measuring.
        verdicts: The audit that it follows, in the pool's order, if it follows one.

    Example:
        >>> class Fixed(rx.Selector):
        ...     probabilities = torch.tensor([0.75, 0.25])
        >>> sorted(Fixed(2).select(4))
        [0, 0, 0, 1]
    """

    learns = False
    verdicts: Sequence[Verdict] | None = None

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
        """Give the robust sampling rate, which is the chance of picking a `benign` teacher."""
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


class Screened(Selector):
    """Picks every teacher that an audit trusts in turn, and never any other."""

    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        super().__init__(len(verdicts))
        self.verdicts = sorted(verdicts)
        self.trusted = _trusted(self.verdicts)

    @property
    def probabilities(self) -> Tensor:
        return self.trusted / self.trusted.sum()


def _trusted(verdicts: Sequence[Verdict]) -> Tensor:
    if not any(verdict.trusted for verdict in verdicts):
        best = max(verdicts, key=lambda verdict: verdict.score)
        raise InputError(
            f"the audit trusts no model; the best is {best.model}, and {best.reason}. "
            'To use them all the same, pass select="uniform"',
            remedies=["select uniform"],
        )
    return torch.tensor([verdict.trusted for verdict in verdicts])


@dataclass(frozen=True, kw_only=True)
class RosyRules(Settings):
    """How ROSY draws teachers and is rewarded. The defaults follow the text of its paper.

    Attributes:
        distinct: Whether one step's teachers are drawn without replacement.
        baseline: What a reward is compared with: a moving average, the mean of all so far, or the
            previous one. The last credits a step's teachers with the change that it made.
        every: The steps from one reward to the next.
        fresh_tasks: A reward is the accuracy on so many new validation tasks. With None, it is that
            on the same 50 each time, so that rewards differ only as the encoder does.
        smooth: Whether a reward is instead a smoothed accuracy, which even a small step moves.
        lr: Adam's rate. None is 0.1, or a tenth of that after an audit.
    """

    distinct: bool = False
    baseline: Literal["moving", "mean", "previous"] = "moving"
    every: Count = 1
    fresh_tasks: Size | None = None
    smooth: bool = False
    lr: NonNegative | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smooth and self.fresh_tasks:
            raise InputError("a smooth reward has no tasks; set smooth=false to use fresh_tasks")


class Rosy(Selector):
    """ROSY, from the TEAPOT paper: a weight for each teacher, which REINFORCE learns.

    `select` and `update` are the two halves of its algorithm 2.

    Args:
        size: The number of teachers.
        lr: Adam's rate, in place of that of the `rules`.
        momentum: That of the moving average of rewards, which serves as the baseline.
        rules: How it draws teachers, and is rewarded.
        verdicts: An audit to start from. Rejected teachers are then never picked, and better ones
            more often. An audit says far more than the rewards can, so picks follow the
            probabilities evenly instead of at random.

    Example:
        >>> selector = rx.Rosy(3)
        >>> selector.update([0], reward=0.5)
        >>> selector.update([1], reward=0.9)
        >>> int(selector.probabilities.argmax())
        1
    """

    learns = True

    def __init__(
        self,
        size: int,
        *,
        lr: float | None = None,
        momentum: float = 0.9,
        rules: RosyRules = RosyRules(),
        verdicts: Sequence[Verdict] | None = None,
    ) -> None:
        super().__init__(size)
        self.weights, self.trusted = torch.zeros(size), torch.ones(size, dtype=torch.bool)
        if verdicts is not None:
            self.verdicts = sorted(verdicts)
            self.trusted = _trusted(self.verdicts)
            scores = torch.tensor([verdict.score for verdict in self.verdicts], dtype=torch.float64)
            self.weights.copy_(_WEIGHT_PER_POINT * (scores - scores[self.trusted].mean()))
        self.rules, self._momentum = rules, momentum
        self.baseline: float | None = None
        lr = rules.lr if lr is None else lr
        self._lr = (0.1 if verdicts is None else 0.01) if lr is None else lr
        self._optimizer = torch.optim.Adam([self.weights.requires_grad_()], self._lr)

    @classmethod
    def screened(
        cls, pool: ModelPool, val: Any, *, lr: float | None = None, device: Device | None = None
    ) -> Self:
        """Audit the pool, and start from the verdicts."""
        return cls(len(pool), lr=lr, verdicts=audit(pool, val, device=device))

    @property
    def probabilities(self) -> Tensor:
        return self._log_probabilities().detach().exp()

    def select(self, count: int, rng: torch.Generator | None = None) -> list[int]:
        """Draw teachers by the softmax of their weights, which is the policy of equation 9."""
        if self.verdicts is not None:
            return super().select(count, rng)
        distinct = self.rules.distinct and count <= len(self)
        return self.probabilities.multinomial(count, not distinct, generator=rng).tolist()

    @torch.enable_grad()
    def update(self, chosen: Sequence[int], reward: float) -> None:
        """Take the step of equation 11, by Adam, with the earlier rewards as its baseline."""
        baseline = reward if self.baseline is None else self.baseline
        self._optimizer.zero_grad()
        (-(reward - baseline) * self._log_probabilities()[list(chosen)].sum()).backward()
        self._optimizer.step()
        rewards = int(self._optimizer.state[self.weights]["step"])
        momenta = {"moving": self._momentum, "mean": 1 - 1 / rewards, "previous": 0.0}
        momentum = momenta[self.rules.baseline]
        self.baseline = momentum * baseline + (1 - momentum) * reward

    def describe(self) -> dict[str, Any]:
        return {
            "name": "Rosy",
            "screened": self.verdicts is not None,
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
