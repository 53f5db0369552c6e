"""What every training method is: a config, a step, and the parts that hold its state."""

import copy
import dataclasses
import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, autocast, copy_of, resolve_device
from rdfml_ext._support.errors import InputError, check_choice
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.registry import Registry
from rdfml_ext._support.seeds import generator, seeded
from rdfml_ext._support.settings import from_json, to_json
from rdfml_ext.data import ImageSet, Splits
from rdfml_ext.evaluation import evaluate
from rdfml_ext.evaluation.calibration import measure_calibration
from rdfml_ext.evaluation.clean import task_shape
from rdfml_ext.learners import Head, Learner, ProtoNet
from rdfml_ext.learners.registry import describe_learner, learner_for
from rdfml_ext.nn.block import ConvBlock
from rdfml_ext.nn.encoder import CUSTOM, Encoder
from rdfml_ext.pool import ModelPool
from rdfml_ext.training.config import Config, Origin, chosen_settings, origin_of, with_origin
from rdfml_ext.training.loop import Loop
from rdfml_ext.training.migrations import corrections, migrate_state
from rdfml_ext.training.resuming import conflicts, differences, refuse_changes
from rdfml_ext.training.run import Record, Run
from rdfml_ext.training.session import Session

# Validation is the same episodes each time, from few enough images to be run often.
_VAL_IMAGES_PER_CLASS, _VAL_EPISODES, _VAL_EPISODES_IF_TUNED = 60, 200, 20

_NOT_COMPARED = ("format", "preset", "config", "trained")  # of a resumed run's description


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


C = TypeVar("C", bound=Config)


class Method(ABC, Generic[C]):
    """A way to train an encoder. Call `fit`, or call `step` in a loop of your own until `finished`.

    A new method gives `name` and `presets`, writes `setup` and `train_step`, and is decorated with
    `register`. Validation, checkpoints, resuming, reports and the command line then work for it.

    Args:
        val: Labelled images of other classes, which are scored and never trained on.
        config: A preset's name, or a config.
        student: A backbone of your own, which is copied. It gets normalised images.

    Attributes:
        name: What `rdfml train` and stored runs call it.
        presets: Its named configs. "fast" is the default.
        encoder: What is being trained.

    Example:
        >>> class Untrained(rx.Method):
        ...     name, presets = "untrained", {"fast": rx.Config(steps=3)}
        ...
        ...     def setup(self):
        ...         self.encoder = self.new_encoder()
        ...
        ...     def train_step(self):
        ...         return {}
        >>> encoder = Untrained().fit()
    """

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, Any]]
    encoder: Encoder

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "presets" in vars(cls):
            cls.presets = {k: with_origin(c, Origin({"name": k})) for k, c in cls.presets.items()}

    def __init__(
        self,
        *,
        val: Any = None,
        config: C | str = "fast",
        student: nn.Module | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        self.student = student
        self.seed = seed
        self.device = resolve_device(device)
        self.val = validation_images(val)
        self.steps_done = 0
        self._configure(self._resolve_config(config))

    def _configure(self, config: C) -> None:
        self.config: C = config
        self._waiting = True
        if "encoder" in vars(self) or not self._is_slow_to_set_up():
            self._prepare()

    def _is_slow_to_set_up(self) -> bool:
        """If so, `setup` waits for `fit`, or for the first use of anything that it makes."""
        return False

    def _prepare(self) -> None:
        if self._waiting:
            self._waiting = False
            try:
                self._set_up()
            except BaseException:
                self._waiting = True
                raise

    def _set_up(self) -> None:
        self.setup()

    if not TYPE_CHECKING:  # Which would then take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if vars(self).get("_waiting") and not name.startswith("__"):
                self._prepare()
            return object.__getattribute__(self, name)

    def _image_sets(self) -> Iterable[ImageSet]:
        """Those that the steps will read."""
        return [value for value in vars(self).values() if isinstance(value, ImageSet)]

    # What a method defines.

    @abstractmethod
    def setup(self) -> None:
        """Make `self.encoder`, and all else that depends on `self.config`.

        The constructor ends with this, unless an audit must come first: then `fit` starts with
        it. It runs again if a resumed run has other stored settings.
        """

    @abstractmethod
    def train_step(self) -> dict[str, float]:
        """Do the work of step number `self.steps_done`, and return its metrics."""

    def parts(self) -> Mapping[str, Stateful]:
        """All that changes from step to step. By default, each attribute with a `state_dict`."""
        self._prepare()
        found = {key: value for key, value in vars(self).items() if isinstance(value, Stateful)}
        return {key: part for key, part in found.items() if key != "student"}

    @classmethod
    def variant(cls, name: str) -> Mapping[str, Any]:
        """The changes to a preset that the options of `preset` stand for.

        Override it with a keyword argument for each option, such as `robust: bool = False`.
        """
        return {}

    @property
    def total_steps(self) -> int:
        return self.config.steps

    def validate(self) -> dict[str, float]:
        """Scores in percent, whose sum picks the best checkpoint. Empty without validation data."""
        return {} if self.val is None else {"val_accuracy": self.val_accuracy()}

    def calibrate(self) -> list[tuple[int, float]]:
        """The encoder's `calibration`, measured on the validation classes."""
        return [] if self.val is None else measure_calibration(self.encoder, self.val)

    def summary(self) -> dict[str, Any]:
        """Further values for a line of `metrics.jsonl`.

        A list of dictionaries under "table" is shown in the terminal and in the report.
        """
        return {}

    def sample_images(self) -> Tensor | None:
        """(rows, columns, 3, H, W) of the images that it made, if there are any."""
        return None

    def describe(self) -> dict[str, Any]:
        """What `run.json` holds, and what a resumed run must match."""
        origin = origin_of(self.config)
        return {
            "method": self.name,
            "trained": True,
            "seed": self.seed,
            "preset": self._usual_options() | dict(origin.preset) if origin else {},
            "config": to_json(self.config),
            "encoder": to_json(self.encoder.spec),
            "learner": self.encoder.learner,
            "val": None if self.val is None else self.val.describe(),
        }

    # What a method may use.

    def new_encoder(self, learner: Learner | None = None, **changes: Any) -> Encoder:
        """An untrained encoder as `config.encoder` says, or around the user's `student`."""
        spec = dataclasses.replace(self.config.encoder, **changes)
        with seeded(self.seed, "encoder"):
            if self.student is None:
                encoder = Encoder(spec)
                for block in encoder.modules():
                    if isinstance(block, ConvBlock) and block.conv.bias is not None:
                        block.conv.bias.requires_grad = False  # BatchNorm cancels it.
            else:
                encoder = Encoder(
                    dataclasses.replace(spec, arch=CUSTOM), copy_of(self.student).cpu()
                )
        encoder.learner = describe_learner(learner or ProtoNet())
        return encoder.to(self.device)

    def rng(self, purpose: str, *, per_rank: bool = True) -> torch.Generator:
        """A CPU generator that follows from the seed, the step and `purpose` alone."""
        return generator(self.seed, purpose, self.steps_done, ranks.rank() if per_rank else 0)

    def autocast(self) -> torch.autocast:
        """A block in the precision that the config asks for."""
        return autocast(self.device, self.config.precision)

    def val_accuracy(self) -> float:
        """The encoder's few-shot accuracy on the validation classes, in percent."""
        if self.val is None:
            raise InputError(f"{self.name} has no validation data")
        is_head = isinstance(learner_for(self.encoder, None), Head)
        return evaluate(
            self.encoder,
            self.val,
            **task_shape(self.val),
            episodes=_VAL_EPISODES if is_head else _VAL_EPISODES_IF_TUNED,
            precision=self.config.precision,
        ).mean

    # What users call.

    @classmethod
    def preset(cls, name: str = "fast", **options: Any) -> C:
        """A named config. Options are those of the method's `variant`, or any of its settings."""
        check_choice(f"{cls.name} preset", name, cls.presets)
        chosen = {key: options.pop(key, usual) for key, usual in cls._usual_options().items()}
        config = cls.presets[name].replace(cls.variant(name, **chosen))
        return with_origin(config, Origin({"name": name, **chosen})).replace(options)

    @classmethod
    def _usual_options(cls) -> dict[str, Any]:
        _, *options = inspect.signature(cls.variant).parameters.values()
        return {option.name: option.default for option in options}

    @classmethod
    def _resolve_config(cls, config: C | str) -> C:
        if isinstance(config, str):
            return cls.preset(config)
        if not isinstance(config, kind := type(next(iter(cls.presets.values())))):
            raise InputError(f"config must be a preset's name or a {kind.__name__}")
        return config

    @classmethod
    def inputs(cls, pool: ModelPool | None, data: Splits | None) -> dict[str, Any]:
        """The constructor's arguments from what the command line was given.

        By default it gets `pool`, `train` and `val`, if it takes them. Data without a split is
        whichever the method lacks: its training images, or else its validation images.
        """
        takes, found = inspect.signature(cls).parameters, dict[str, Any]()
        if pool is not None:
            found["pool"] = pool
        if data is not None and "train" in takes:
            found["train"] = data.train
        if data is not None and "val" in data and (data.divided or "train" not in takes):
            found["val"] = data.val
        return found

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
            metrics = self.train_step()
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
            resume: Go on from the checkpoint in `out`, if there is one, under its stored settings.
            overwrite: Replace a run in `out`, once this one has saved its first checkpoint.
            callback: Gets each line of `metrics.jsonl` as a dictionary.
            save_every: Seconds between checkpoints.
        """
        session = Session(None if out is None else Run(out), callback)
        with session.holding(resume, overwrite, save_every):
            if session.run is not None and session.stored is not None:
                self._adopt(session.run, session.stored)
            else:
                for images in self._image_sets():  # A broken file must not end the run midway.
                    images.check_readable()
            self._prepare()
            self._run(session, save_every, progress)
        return self.encoder.eval()

    def _run(self, session: Session, save_every: float, progress: bool) -> None:
        Loop(self, session)(save_every, progress)

    def state_dict(self) -> dict[str, Any]:
        """All state. Random draws follow from the seed and `steps_done`, and need none."""
        parts = {key: part.state_dict() for key, part in self.parts().items()}
        return {"steps_done": self.steps_done, "calibration": self.encoder.calibration, **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrate_state(self.name, state)
        self.steps_done = state["steps_done"]
        for key, part in self.parts().items():
            part.load_state_dict(copy.deepcopy(state[key]))
        self.encoder.calibration = list(state["calibration"])

    def _adopt(self, run: Run, stored: dict[str, Any]) -> None:
        """Take on a stored run's settings, unless it differs in something that the caller chose."""
        refuse_changes(run.folder, differences(stored["method"], self.name, "method"))
        origin, usual = origin_of(self.config), self._usual_options() | {"name": "fast"}
        asked = {k: v for k, v in (origin.preset if origin else {}).items() if v != usual.get(k)}
        refuse_changes(run.folder, conflicts(stored.get("preset") or {}, asked, "preset"))
        chosen = chosen_settings(self.config, self.presets)
        refuse_changes(run.folder, conflicts(stored["config"], chosen, "config"))
        config = from_json(self.config, stored["config"])
        if config != self.config:
            if asked.keys() - (stored.get("preset") or {}).keys():
                warnings.warn(
                    f"{run.folder} goes on under its stored settings, not the preset's",
                    stacklevel=2,
                )
            self._configure(config)
        given = self.describe()
        facts = {key: stored[key] for key in stored if key not in _NOT_COMPARED}
        refuse_changes(run.folder, differences(facts, to_json(given)))
        for correction in corrections(stored, given):
            warnings.warn(correction, stacklevel=2)


METHODS: Registry[Method[Any]] = Registry("method", Method)


def validation_images(val: Any) -> ImageSet | None:
    if val is None:
        return None
    images = ImageSet.of(val)
    images.require(2, 2, "the validation data")
    return images.subset(range(len(images.classes)), _VAL_IMAGES_PER_CLASS)
