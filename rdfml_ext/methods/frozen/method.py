"""Frozen features train nothing. They make one choice, and store it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError
from rdfml_ext._support.registry import register
from rdfml_ext._support.settings import NonNegative, Positive
from rdfml_ext.data.image_set import largest_side
from rdfml_ext.evaluation.calibration import calibration_from
from rdfml_ext.evaluation.search import Search
from rdfml_ext.learners import ProtoNet
from rdfml_ext.learners.registry import describe_learner
from rdfml_ext.methods.frozen.assembly import SPEC, assemble
from rdfml_ext.methods.frozen.combination import (
    Combination,
    Part,
    combinations,
    default_combination,
)
from rdfml_ext.methods.frozen.table import tabulate
from rdfml_ext.methods.pool_method import PoolMethod
from rdfml_ext.methods.selection import Selector
from rdfml_ext.nn.encoder import (
    FROZEN,
    Encoder,
    EncoderSpec,
    describe_encoder,
    rebuild_encoder,
    warn_if_unsafe_to_open,
)
from rdfml_ext.nn.frozen_backbone import MAX_MEMBERS
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Config
from rdfml_ext.training.session import Session

_SETTINGS = ("max_macs", "max_members", "thrift", "guard")  # Those that it does not ignore.


@dataclass(frozen=True)
class FrozenConfig(Config):
    """Nothing is trained, so of the settings that all methods share, none applies.

    Attributes:
        max_macs: The most multiply-adds that one image may cost the encoder.
        max_members: The most models that are combined.
        thrift: The points of validation accuracy that doubling the cost must gain.

    Example:
        >>> rx.FrozenConfig().replace(max_members=4).max_members
        4
    """

    encoder: EncoderSpec = field(default_factory=lambda: SPEC)
    max_macs: Positive | None = None
    max_members: Annotated[int, Meta(ge=1, le=MAX_MEMBERS)] = 32
    thrift: NonNegative = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps != 1 or self.encoder != SPEC:
            raise InputError("frozen features have no steps to set, and choose their own encoder")


@register
class FrozenFeatures(PoolMethod[FrozenConfig]):
    """Makes an encoder from a pool's own features, with no training.

    On the validation classes it chooses the members, each one's layer and input size, and their
    weights. Each is cut off after its layer. The encoder holds their weights, and needs neither
    the pool nor the libraries that it came from.

    Args:
        val: Labelled images of classes like those to come. Without them, it takes the largest
            models at their last layer, or at a smaller size and an earlier layer to save cost.
        max_macs: The most multiply-adds that one image may cost.
        trusted: On resuming, open the stored network even if it cannot be shown to be safe.

    Attributes:
        table: After `fit`, the accuracy and the cost of the best that was found at each cost.

    Example:
        >>> encoder = rx.FrozenFeatures(rx.ModelPool([pool[0]]), data.val, max_macs=1e6).fit()
        >>> rx.evaluate(encoder, data.test, episodes=20).mean > 20
        True
    """

    name = "frozen"
    presets: ClassVar[Mapping[str, FrozenConfig]] = dict.fromkeys(("fast", "paper"), FrozenConfig())

    def __init__(
        self,
        pool: ModelPool,
        val: Any = None,
        max_macs: float | None = None,
        *,
        config: FrozenConfig | str = "fast",
        select: Selector | str = "uniform",
        seed: int = 0,
        device: Device | None = None,
        trusted: bool = False,
    ) -> None:
        self._trusted = trusted
        config = self._resolve_config(config)
        config = config if max_macs is None else config.replace(max_macs=max_macs)
        super().__init__(pool, val=val, config=config, select=select, seed=seed, device=device)

    def setup(self) -> None:
        self.encoder = Encoder(SPEC, nn.Flatten())  # Raw pixels, until the choice is made.
        self.encoder.learner = describe_learner(ProtoNet())
        self.table: list[dict[str, Any]] = []
        self._scores: dict[str, float] = {}

    def train_step(self) -> dict[str, float]:
        choose = self._by_default if self.val is None else self._by_search
        self._restore(ranks.on_first_rank(choose), trusted=True)
        return {}

    def _run(self, session: Session, save_every: float, progress: bool) -> None:
        session.restore(lambda checkpoint: self.load_state_dict(checkpoint["method"]))
        session.begin(self.describe())
        if not self.finished:
            self.step()
            session.add_record({"step": self.steps_done, **self._scores, **self.summary()})
        if session.writes:
            warn_if_unsafe_to_open(self.encoder)
            state = self.state_dict()
            last = state["weights"], state["layout"]
            session.save({"method": state, "best": None}, {"last": last})

    def _by_default(self) -> dict[str, Any]:
        config, budget = self.config, self.config.max_macs or math.inf
        chosen = default_combination(
            self.pool, self.eligible(), budget, config.max_members, self.device
        )
        self._check_affordable(chosen.parts)
        warnings.warn(
            "with no validation data, layers and input sizes are defaults, and poor models cannot "
            "be told from good ones; give labelled images (--data, val=) to have them chosen",
            stacklevel=2,
        )
        encoder = assemble(self.pool, chosen, max(part.cut.size for part in chosen.parts))
        return _packed(encoder, tabulate(self.pool, [], chosen), {})

    def _by_search(self) -> dict[str, Any]:
        assert self.val is not None
        config, budget = self.config, self.config.max_macs or math.inf
        side = min(largest_side(self.val), max(t.input_size for t in self._eligible_teachers()))
        search = Search(
            self.pool,
            self.val,
            size=side,
            max_macs=budget,
            thrift=config.thrift,
            keep=config.max_members,
            seed=self.seed,
            device=self.device,
        )
        self._check_affordable(search.run(self.eligible()))
        found = list(combinations(search, budget))
        chosen = max(found, key=lambda c: search.value(c.accuracies, c.macs) if c.accuracies else 0)
        encoder = assemble(
            self.pool, chosen, min(side, max(part.cut.size for part in chosen.parts))
        )
        features = [search.features[part.member] for part in chosen.parts]
        members: Any = encoder.backbone.members
        for member, own in zip(members, features, strict=True):
            member.centre.copy_(own.mean(0))
        embeddings = torch.cat([m.finish(own) for m, own in zip(members, features, strict=True)], 1)
        encoder.calibration = calibration_from(embeddings, search.images, ProtoNet())
        singles = [Combination([Part(c.member, c.cut, 1.0)], c.accuracies) for c in search.tried]
        assert chosen.accuracies is not None
        rows = tabulate(self.pool, singles + found, chosen, search.shots)
        return _packed(encoder, rows, {"val_accuracy": chosen.accuracies.few_shot})

    def _check_affordable(self, found: Sequence[Any]) -> None:
        if not found and self.config.max_macs:
            raise InputError(
                f"max_macs is {self.config.max_macs:g}, and every model's cuts cost more"
            )
        if not found:
            raise InputError("no model gives finite features")

    def _restore(self, packed: Mapping[str, Any], trusted: bool) -> None:
        encoder = rebuild_encoder(packed["layout"], packed["weights"], None, trusted)
        self.encoder = encoder.to(self.device)
        self.table, self._scores = packed["table"], packed["scores"]

    def validate(self) -> dict[str, float]:
        return self._scores

    def calibrate(self) -> list[tuple[int, float]]:
        return self.encoder.calibration

    def summary(self) -> dict[str, Any]:
        return {"table": self.table}

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        config = {key: description["config"][key] for key in _SETTINGS}
        return description | {"trained": False, "config": config, "encoder": {"arch": FROZEN}}

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, **_packed(self.encoder, self.table, self._scores)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        if self.finished:
            self._restore(state, self._trusted)


def _packed(
    encoder: Encoder, table: list[dict[str, Any]], scores: dict[str, float]
) -> dict[str, Any]:
    weights: dict[str, Tensor] = encoder.state_dict()
    return {
        "layout": describe_encoder(encoder),
        "weights": weights,
        "table": table,
        "scores": scores,
    }
