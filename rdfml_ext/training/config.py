"""The settings that methods share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from rdfml_ext._support.devices import Precision
from rdfml_ext._support.settings import Count, Settings, override
from rdfml_ext.nn.encoder import EncoderSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeConfig(Settings):
    """The settings of anything that makes an encoder, whether or not it trains.

    Attributes:
        defend: Whether a pool is audited where `select` is not given. The papers' presets are not.
        guard: Whether the teachers of an audited pool are guarded against backdoors.
    """

    defend: bool = True
    guard: bool = True

    def replace(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Make a copy with other values. A dotted key reaches into a part: "encoder.width"."""
        return override(self, {**(changes or {}), **more})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RecipeConfig):
    """A method's settings. Subclass it as a frozen dataclass.

    Each field is checked against its annotation whenever a config is made. A limit goes beside the
    type, as in `Annotated[int, msgspec.Meta(ge=1)]`. What the docstring says of a field under
    "Attributes" is what `rdfml settings` prints.

    Attributes:
        steps: Training steps.
        validate_every: Steps between validations, each of which adds a line to `metrics.jsonl`.
        precision: "auto" is bfloat16 where the hardware has it, and float32 elsewhere.

    Example:
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class MyConfig(rx.Config):
        ...     margin: float = 0.5
        >>> MyConfig().replace({"encoder.width": 64}, margin=0.2).margin
        0.2
    """

    steps: Count = 1
    validate_every: Count = 200
    precision: Precision = "auto"
    encoder: EncoderSpec = dataclasses.field(default_factory=EncoderSpec)
