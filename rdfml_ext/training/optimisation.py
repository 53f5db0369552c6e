"""An optimiser, its schedule, and one safe update."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.errors import DivergenceError
from rdfml_ext._support.settings import NonNegative, Settings
from rdfml_ext.training.muon import Muon


@dataclass(frozen=True)
class Optimisation(Settings):
    """An optimiser and its schedule.

    Attributes:
        optimizer: Muon, AdamW, or SGD with momentum.
        lr, weight_decay: The peak learning rate, and the weight decay.
        warm_up: The share of the run over which the rate rises, after which it falls linearly to
            zero. None keeps it constant.

    Example:
        >>> rx.Optimisation("adam", lr=0.1, warm_up=None).rate(step=5, steps=10)
        0.1
    """

    optimizer: Literal["muon", "adam", "sgd"] = "muon"
    lr: NonNegative = 0.01
    weight_decay: NonNegative = 0.0
    warm_up: Annotated[float, Meta(ge=0, le=0.99)] | None = 0.05

    def rate(self, step: int, steps: int) -> float:
        if self.warm_up is None:
            return self.lr
        rising = (step + 1) / max(1, self.warm_up * steps)
        return self.lr * max(0, min(1, rising, (1 - step / steps) / (1 - self.warm_up)))


def mean_values(*scalars: Tensor) -> list[float]:
    """Return each one's mean over the ranks, for one message and one wait for the device."""
    values = torch.stack([scalar.detach().float() for scalar in scalars])
    ranks.average([values])
    return values.tolist()


class Updater:
    """Trains one module, keeping its weights and running statistics equal on all ranks.

    Call it with a loss and the step's number. It follows the schedule, and stops a run that has
    diverged before the weights are spoiled.

    Example:
        >>> layer = nn.Linear(2, 1)
        >>> update = rx.Updater(layer, rx.Optimisation("sgd", lr=0.1), steps=10)
        >>> losses = [update(layer(torch.ones(2)).square().sum(), step) for step in range(2)]
        >>> losses[1] < losses[0]
        True
    """

    def __init__(self, module: nn.Module, settings: Optimisation, steps: int) -> None:
        self.module, self.settings, self.steps = module, settings, steps
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        lr, decay = settings.lr, settings.weight_decay
        self.optimizer: torch.optim.Optimizer
        if settings.optimizer == "muon":
            self.optimizer = Muon(parameters, lr, decay)
        elif settings.optimizer == "adam":
            self.optimizer = torch.optim.AdamW(parameters, lr, weight_decay=decay)
        else:
            self.optimizer = torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=decay)

    def __call__(
        self, loss: Tensor, step: int, lr_factor: float = 1.0, value: float | None = None
    ) -> float:
        """Descend `loss`, and return its mean over the ranks, which `value` gives if known."""
        [value] = mean_values(loss) if value is None else [value]
        rate = self.settings.rate(step, self.steps) * lr_factor
        if not math.isfinite(value):
            raise DivergenceError(
                f"the loss became {value} at step {step + 1}, at a learning rate of "
                f"{rate:.3g}; lower optimisation.lr, or check the inputs for NaN"
            )
        self.optimizer.zero_grad()
        loss.backward()
        ranks.synchronise(self.module)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return value

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
