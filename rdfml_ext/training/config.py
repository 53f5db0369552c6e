"""The settings that every method has, and which of them a caller chose."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from rdfml_ext._support.devices import Precision
from rdfml_ext._support.settings import Count, Settings, flatten, override, to_json
from rdfml_ext.nn.encoder import EncoderSpec


class Origin(NamedTuple):
    """How a config came about. A resumed run takes all that the caller left alone from its files.

    Attributes:
        preset: The preset's name under "name", and the options that it was given.
        keys: The settings that were changed afterwards.
    """

    preset: Mapping[str, Any]
    keys: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    """A method's settings. Subclass it as a frozen dataclass.

    Each field is checked against its annotation whenever a config is made. A limit goes beside the
    type, as in `Annotated[int, msgspec.Meta(ge=1)]`. What the docstring says of a field under
    "Attributes" is what `rdfml settings` prints.

    Attributes:
        steps: Training steps.
        validate_every: Steps between validations, each of which adds a line to `metrics.jsonl`.
        precision: "auto" is bfloat16 where the hardware has it, and float32 elsewhere.
        guard: Whether the teachers of a pool that ROSY has screened are guarded against backdoors.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class MyConfig(rx.Config):
        ...     margin: float = 0.5
        >>> MyConfig().replace({"encoder.width": 64}, margin=0.2).margin
        0.2
    """

    steps: Count = 1
    validate_every: Count = 200
    precision: Precision = "auto"
    encoder: EncoderSpec = dataclasses.field(default_factory=EncoderSpec)
    guard: bool = dataclasses.field(default=True, kw_only=True)

    def replace(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """A copy with other values. A dotted key reaches into a part: {"encoder.width": 64}."""
        changes = {**(changes or {}), **more}
        result = override(self, changes)
        if (origin := origin_of(self)) is None:
            return result
        keys = {self.former_names.get(key, key) for key in changes}
        return with_origin(result, origin._replace(keys=origin.keys | keys))


def origin_of(config: Config) -> Origin | None:
    """None for a config from its constructor, or from `dataclasses.replace`."""
    return vars(config).get("_origin")


def with_origin(config: Any, origin: Origin) -> Any:
    marked = copy.copy(config)
    vars(marked)["_origin"] = origin
    return marked


def chosen_settings(config: Config, presets: Mapping[str, Config]) -> dict[str, Any]:
    """The settings that the caller chose, by dotted keys.

    For a config of unknown origin, they are those in which it departs from the nearest preset, or
    from its class's defaults if those are nearer.
    """
    values = dict(flatten(to_json(config)))
    if (origin := origin_of(config)) is not None:
        prefixes = tuple(f"{key}." for key in origin.keys)
        return {key: value for key, value in values.items() if f"{key}.".startswith(prefixes)}

    def departures(preset: Config) -> dict[str, Any]:
        usual = dict(flatten(to_json(preset)))
        return {k: value for k, value in values.items() if k not in usual or usual[k] != value}

    starts = list(presets.values())
    with contextlib.suppress(TypeError):  # A user's own config may have a required field.
        starts.append(type(config)())
    return min(map(departures, starts), key=len)
