"""An optimiser, its schedule, and one safe update."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.errors import DivergenceError, check_choice, check_range
from rdfml_ext.training.muon import Muon


@dataclass(frozen=True)
class Optimisation:
    """`warm_up` is the share of the run over which the rate rises; None keeps it constant.

    After the warm-up the rate falls linearly to zero.
    """

    optimizer: Literal["muon", "adam", "sgd"] = "muon"
    lr: float = 0.01
    weight_decay: float = 0.0
    warm_up: float | None = 0.05

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, ("muon", "adam", "sgd"))
        check_range("lr", self.lr, 0)
        check_range("warm_up", self.warm_up or 0, 0, 0.99)

    def rate(self, step: int, steps: int) -> float:
        if self.warm_up is None:
            return self.lr
        rising = (step + 1) / max(1, self.warm_up * steps)
        return self.lr * max(0, min(1, rising, (1 - step / steps) / (1 - self.warm_up)))


class Updater:
    """Trains one module, keeping its weights and running statistics equal on all ranks."""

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

    def __call__(self, loss: Tensor, step: int, lr_factor: float = 1.0) -> float:
        """Descend `loss`, and return its mean over the ranks."""
        value, rate = loss.detach().clone(), self.settings.rate(step, self.steps) * lr_factor
        ranks.average([value])
        if not value.isfinite():
            raise DivergenceError(
                f"the loss became {float(value)} at step {step + 1}, at a learning rate of "
                f"{rate:.3g}; lower optimisation.lr, or check the inputs for NaN"
            )
        self.optimizer.zero_grad()
        loss.backward()
        ranks.synchronise(self.module)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return float(value)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
