"""What all ways to make an encoder have: presets, inputs, one set-up, and a run's folder."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar, Generic, TypeVar

from rdfml_ext._support.devices import Device, resolve_device
from rdfml_ext._support.errors import InputError, check_choice
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.progress import notice
from rdfml_ext._support.registry import Registry
from rdfml_ext._support.settings import flatten, from_json, to_json
from rdfml_ext.data import ImageSet, Splits
from rdfml_ext.data.seen import marks_of
from rdfml_ext.nn.encoder import Encoder
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.answers import AnswerLog
from rdfml_ext.training import migrations
from rdfml_ext.training.config import RecipeConfig
from rdfml_ext.training.resuming import conflicts, differences, refuse_changes
from rdfml_ext.training.run import Record, Run
from rdfml_ext.training.session import Session

C = TypeVar("C", bound=RecipeConfig)

_VAL_IMAGES_PER_CLASS = 60  # Few enough for validation to be run often.
_NOT_COMPARED = (
    "format",
    "preset",
    "config",
    "trained",
    "seen",
    "robust",
    "screening",
    "detail_limits",
)  # on resuming


class Recipe(ABC, Generic[C]):
    """A way to make an encoder. The constructor only stores, and `prepare` sets up.

    Args:
        val: Labelled images of other classes, which are scored and never trained on.
        config: A preset's name, or a config. By default it is the "fast" preset, or the stored
            settings of a run that is resumed.

    Attributes:
        name: What `rdfml train` and stored runs call it.
        presets: Its named configs.
        variants: The options that `variant` takes, with their defaults.
        takes, needs: The constructor's arguments that the command line may pass, beside `config`,
            `seed` and `device`; and those that it must.
        stored: The description of the run that is being resumed, if one is.
        answers: What it has asked the teachers that only answer.
    """

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, Any]]
    variants: ClassVar[Mapping[str, Any]] = {}
    takes: ClassVar[Collection[str]] = ("val",)
    needs: ClassVar[Collection[str]] = ()

    def __init__(
        self,
        *,
        val: Any = None,
        config: C | str | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        self.seed = seed
        self.device = resolve_device(device)
        self.val = None if val is None else validation_images(ImageSet.of(val))
        self.stored: dict[str, Any] | None = None
        self.answers = AnswerLog()
        self._prepared, self._quiet = False, False
        self._choose_config(config)

    def _choose_config(
        self,
        config: C | str | None,
        options: Mapping[str, Any] | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """Store the config, and which of its settings the caller chose.

        Args:
            options, changes: A variant's options and settings, from the constructor's arguments.
        """
        options, changes = options or {}, changes or {}
        self.preset_options: dict[str, Any] = {}
        if config is None or isinstance(config, str):
            name = config or "fast"
            self.preset_options = {"name": name, **self.variants, **options}
            self.config: C = self.preset(name, **options).replace(changes)
        elif isinstance(config, kind := type(next(iter(self.presets.values())))):
            self.config = config.replace(changes)
        else:
            raise InputError(f"config must be a preset's name or a {kind.__name__}")
        self._chosen_options = {k: v for k, v in options.items() if v != self.variants[k]}
        self._chosen = dict(changes if config is None else flatten(to_json(self.config)))

    # What a subclass defines.

    @abstractmethod
    def setup(self) -> None:
        """Make `self.encoder`, and all else that depends on `self.config`."""

    @abstractmethod
    def _run(self, session: Session, save_every: float, progress: bool) -> None:
        """Do the work of `fit` in the run's folder, from its checkpoint if it has one."""

    @classmethod
    def variant(cls, name: str) -> Mapping[str, Any]:
        """Give the changes to a preset that its options stand for.

        Override it with a keyword argument for each of `variants`, such as `robust: bool = False`.
        """
        return {}

    @classmethod
    def inputs(cls, pool: ModelPool | None, data: Splits | None) -> dict[str, Any]:
        """Turn the command line's models and data into the constructor's arguments.

        Data without a split is the training images if the method takes any, and else the
        validation images.
        """
        found: dict[str, Any] = {} if pool is None else {"pool": pool}
        if data is not None and "train" in cls.takes:
            found["train"] = data.train
        if data is not None and "val" in data and (data.divided or "train" not in cls.takes):
            found["val"] = data.val
        return found

    def validate(self) -> dict[str, float]:
        """Give scores in percent, whose sum picks the best checkpoint."""
        return {}

    def summary(self) -> dict[str, Any]:
        """Give further values for a line of `metrics.jsonl`.

        A list of dictionaries under "table" is shown in the terminal and in the report.
        """
        return {}

    def describe(self) -> dict[str, Any]:
        """Give what `run.json` holds, and what a resumed run must match."""
        return {
            "method": self.name,
            "seed": self.seed,
            "preset": self.preset_options,
            "config": to_json(self.config),
            "val": None if self.val is None else self.val.describe(),
            "seen": sorted(self.seen()),
        }

    def seen(self) -> frozenset[str]:
        """Give the marks of the classes and images that it learns from or chooses on."""
        return frozenset().union(*map(marks_of, self._image_sets()))

    def _image_sets(self) -> Iterable[ImageSet]:
        """List the images that it will read."""
        return [value for value in vars(self).values() if isinstance(value, ImageSet)]

    def say(self, text: str) -> None:
        """Tell the user something, unless `fit` was asked for no progress."""
        if not self._quiet:
            notice(text)

    # What users call.

    @classmethod
    def preset(cls, name: str = "fast", **options: Any) -> C:
        """Give a named config. Options are the method's `variants`, or any of its settings."""
        check_choice(f"{cls.name} preset", name, cls.presets)
        chosen = {key: options.pop(key, default) for key, default in cls.variants.items()}
        return cls.presets[name].replace(cls.variant(name, **chosen)).replace(options)

    def prepare(self) -> None:
        """Run `setup`, once. `fit`, `step` and the first use of `encoder` begin with this."""
        if not self._prepared:
            self._prepared = True  # `setup` may use what calls this.
            try:
                self.setup()
                self.encoder.seen = self.seen()
            except BaseException:
                self._prepared = False
                vars(self).pop("encoder", None)
                raise

    @functools.cached_property
    def encoder(self) -> Encoder:
        """The encoder that `setup` assigns."""
        self.prepare()
        if "encoder" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.setup must assign self.encoder")
        return vars(self)["encoder"]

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
        """Run to the end, and return the encoder in eval mode.

        Args:
            out: The run's folder. Without one nothing is written.
            resume: Go on from the checkpoint in `out`, if there is one, under its stored settings.
            overwrite: Replace a run in `out`, once this one has saved its first checkpoint.
            callback: Gets each line of `metrics.jsonl` as a dictionary.
            save_every: Seconds between checkpoints.
        """
        self._quiet = not progress
        session = Session(None if out is None else Run(out), callback)
        with session.holding(resume, overwrite, save_every), ExitStack() as stack:
            if session.run is not None and session.writes:
                stack.enter_context(self.answers.kept_in(session.run.answers, overwrite))
            if session.run is not None and session.stored is not None:
                self._resume(session.run, session.stored)
            else:
                for images in self._image_sets():  # A broken file must not end the run midway.
                    images.check_readable()
            self._run(session, save_every, progress)
        return self.encoder.eval()

    def _resume(self, run: Run, stored: dict[str, Any]) -> None:
        """Take on a stored run's settings, unless it differs in something that the caller chose."""
        refuse_changes(run.folder, differences(stored["method"], self.name, "method"))
        self.check_choices(run, stored, self._chosen_options, self._chosen, "pass no config")
        self.config, self.stored = from_json(self.config, stored["config"]), stored
        self._prepared = False
        vars(self).pop("encoder", None)
        given = to_json(self.describe())
        facts = {key: value for key, value in stored.items() if key not in _NOT_COMPARED}
        comparable = migrations.comparable(facts, given, stored["format"])
        refuse_changes(run.folder, differences(comparable, given))
        migrations.announce_corrections(stored)

    @classmethod
    def check_choices(
        cls,
        run: Run,
        stored: Mapping[str, Any],
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
        advice: str,
    ) -> None:
        """Raise if a stored run has other values for these options of a preset, or settings."""
        recorded = stored.get("preset") or {}
        if unrecorded := {k: options[k] for k in options.keys() - {"name", *recorded}}:
            settings = {**cls.variant(options.get("name", "fast"), **unrecorded), **settings}
        changes = [
            *conflicts(recorded, options, "preset"),
            *conflicts(stored["config"], dict(flatten(to_json(dict(settings)))), "config"),
        ]
        refuse_changes(run.folder, changes, f"; to go on under the stored ones, {advice}")


METHODS: Registry[Recipe[Any]] = Registry("method", Recipe)


def validation_images(images: ImageSet) -> ImageSet:
    images.require(2, 2, "the validation data")
    return images.subset(range(len(images.classes)), _VAL_IMAGES_PER_CLASS)
