"""What every training method is: a config, `step()`, and its state."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, Precision, autocast, resolve_device
from rdfml_ext._support.errors import InputError, check_choice, check_count
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.seeds import generator, seeded
from rdfml_ext.data import ImageSet
from rdfml_ext.evaluation import evaluate
from rdfml_ext.evaluation.clean import task_shape
from rdfml_ext.learners import Head, Learner
from rdfml_ext.learners.registry import learner_for
from rdfml_ext.nn.block import ConvBlock
from rdfml_ext.nn.encoder import CUSTOM, Encoder, EncoderSpec
from rdfml_ext.training.loop import Loop
from rdfml_ext.training.run import Record, Run
from rdfml_ext.training.settings import override, to_json

# Validation is the same episodes each time, from few enough images to be run often.
_VAL_IMAGES_A_CLASS, _VAL_EPISODES, _VAL_EPISODES_IF_TUNED = 60, 200, 20


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that every method has.

    Attributes:
        precision: "auto" is bfloat16 where the hardware has it, and float32 elsewhere.
    """

    steps: int = 1
    validate_every: int = 200
    precision: Precision = "auto"
    encoder: EncoderSpec = dataclasses.field(default_factory=EncoderSpec)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                check_count(field.name, getattr(self, field.name))

    def replace(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """A copy with other values. A dotted key reaches into a part: {"encoder.width": 64}."""
        return override(self, {**(changes or {}), **more})


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


C = TypeVar("C", bound=Config)


class Method(ABC, Generic[C]):
    """Call `fit`, or call `step` from a loop of your own until `finished`.

    Attributes:
        encoder: What is being trained.
        presets: The class's named configs, "fast" (the default) and "paper".
    """

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, Any]]
    encoder: Encoder

    def __init__(self, config: C | str, val: Any, seed: int, device: Device | None) -> None:
        if isinstance(config, str):
            check_choice(f"{self.name} preset", config, self.presets)
        elif not isinstance(config, kind := type(self.presets["fast"])):
            raise InputError(f"config must be a preset's name or a {kind.__name__}")
        self.config: C = self.presets[config] if isinstance(config, str) else config
        self.seed, self.device, self.steps_done = seed, resolve_device(device), 0
        self.val: ImageSet | None = None
        if val is not None:
            images = ImageSet.of(val)
            images.require(2, 2, "the validation data")
            self.val = images.subset(range(len(images.classes)), _VAL_IMAGES_A_CLASS)

    @abstractmethod
    def _step(self) -> dict[str, float]: ...

    @abstractmethod
    def _parts(self) -> Mapping[str, Stateful]:
        """Everything that changes from step to step."""

    @property
    def total_steps(self) -> int:
        return self.config.steps

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.total_steps

    def step(self) -> dict[str, float]:
        """Take one training step, and return its metrics."""
        self.encoder.train()
        with (
            torch.enable_grad(),
            seeded(self.seed, self.steps_done, ranks.rank(), device=self.device),
        ):
            metrics = self._step()
        self.steps_done += 1
        return metrics

    def fit(
        self,
        out: PathLike | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        callback: Callable[[Record], None] | None = None,
        save_every: float = 30.0,
        progress: bool = True,
    ) -> Encoder:
        """Train to the end, and return the encoder in eval mode.

        Args:
            out: The run's folder. Without one nothing is written.
            resume: Go on from the checkpoint in `out`, if there is one.
            overwrite: Replace a run in `out`.
            callback: Gets each line of `metrics.jsonl` as a dictionary.
            save_every: Seconds between checkpoints.
        """
        if out is None and resume:
            raise InputError("resume needs out, the folder of the run")
        Loop(self, None if out is None else Run(out), callback)(
            resume, overwrite, save_every, progress
        )
        return self.encoder.eval()

    def state_dict(self) -> dict[str, Any]:
        """All state. Random draws follow from the seed and `steps_done`, and need none."""
        return {
            "steps_done": self.steps_done,
            **{k: part.state_dict() for k, part in self._parts().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for key, part in self._parts().items():
            part.load_state_dict(copy.deepcopy(state[key]))

    def validate(self) -> dict[str, float]:
        """Scores in percent, whose sum picks the best checkpoint. Empty without validation data."""
        return {} if self.val is None else {"val_accuracy": self._val_accuracy()}

    def summary(self) -> dict[str, Any]:
        """Further values for a line of `metrics.jsonl`."""
        return {}

    def sample_images(self) -> Tensor | None:
        """(rows, columns, 3, H, W) of the recovered images, if there are any."""
        return None

    def describe(self) -> dict[str, Any]:
        """What `run.json` holds, and what a resumed run must match."""
        return {
            "method": self.name,
            "seed": self.seed,
            "config": to_json(self.config),
            "encoder": to_json(self.encoder.spec),
            "learner": self.encoder.learner,
            "val": None if self.val is None else self.val.describe(),
        }

    def _val_accuracy(self) -> float:
        assert self.val is not None
        episodes = (
            _VAL_EPISODES
            if isinstance(learner_for(self.encoder, None), Head)
            else _VAL_EPISODES_IF_TUNED
        )
        shape = task_shape(self.val)
        return evaluate(
            self.encoder, self.val, **shape, episodes=episodes, precision=self.config.precision
        ).mean

    def _rng(self, purpose: str, *, per_rank: bool = True) -> torch.Generator:
        return generator(self.seed, purpose, self.steps_done, ranks.rank() if per_rank else 0)

    def _autocast(self) -> torch.autocast:
        return autocast(self.device, self.config.precision)

    def _new_encoder(
        self, learner: Learner, student: nn.Module | None = None, **changes: Any
    ) -> Encoder:
        spec = dataclasses.replace(self.config.encoder, **changes)
        with seeded(self.seed, "encoder"):
            if student is None:
                encoder = Encoder(spec)
                for block in encoder.modules():
                    if isinstance(block, ConvBlock) and block.conv.bias is not None:
                        block.conv.bias.requires_grad = False  # BatchNorm cancels it.
            else:
                encoder = Encoder(
                    dataclasses.replace(spec, arch=CUSTOM), copy.deepcopy(student).cpu()
                )
        encoder.learner = learner.describe()
        return encoder.to(self.device)
