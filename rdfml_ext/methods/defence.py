"""Deciding which of a pool's models a run learns from, and which of them it guards."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rdfml_ext._support.errors import InputError, check_choice
from rdfml_ext._support.files import without_folders
from rdfml_ext.data import ImageSet
from rdfml_ext.evaluation import Verdict, audit
from rdfml_ext.evaluation.screening import guarded_pool
from rdfml_ext.evaluation.screening.procedure import natural_images
from rdfml_ext.methods.selection import Rosy, RosyRules, Screened, Selector, Uniform
from rdfml_ext.nn.detail import Limits, limits_for
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.pool import require_layers
from rdfml_ext.training import migrations
from rdfml_ext.training.recipe import Recipe

_SELECTORS = {"audit": Screened, "uniform": Uniform, "rosy": Rosy}
_MOST_NAMED = 3


class Defence:
    """Holds what the caller asked for with `select` and `screening`, until `apply` acts on it.

    Attributes:
        pool: The models as they were given.
        detail_limits: Those that guard the encoder against patch triggers, once it has been
            applied.
    """

    def __init__(
        self, pool: ModelPool, select: Selector | str | None, screening: bool, has_val: bool
    ) -> None:
        if not isinstance(pool, ModelPool):
            raise InputError(f"pool must be a ModelPool, not {type(pool).__name__}")
        if isinstance(select, str):
            check_choice("selector", select, _SELECTORS)
        elif select is not None and len(select) != len(pool):
            raise InputError(
                f"the selector is for {len(select)} teachers, but the pool has {len(pool)}"
            )
        if not has_val and (select == "rosy" or getattr(select, "learns", False)):
            raise InputError("ROSY is rewarded on validation images; give them as val=")
        if not screening and select != "rosy":
            raise InputError('screening= is for select="rosy"; select="uniform" audits nothing')
        self.pool, self._select, self._screening = pool, select, screening
        self.detail_limits: Limits | None = None

    def apply(
        self,
        recipe: Recipe[Any],
        images: ImageSet | None = None,
        rules: RosyRules = RosyRules(),  # noqa: B008
        takes_black_boxes: bool = False,
    ) -> tuple[ModelPool, Selector]:
        """Give the pool with its guards, and the selector. A resumed run keeps its own.

        Args:
            images: The user's unlabelled images, which serve where there are no validation images.
        """
        if not takes_black_boxes:
            require_layers(self.pool, recipe.name)
        selector, self.detail_limits = self._selector(recipe, images, rules), None
        if selector.verdicts is None:
            return self.pool, selector
        for line in _account(selector.verdicts, recipe.config.guard):
            recipe.say(line)
        if not recipe.config.guard:
            return self.pool, selector
        natural = images if recipe.val is None else recipe.val
        if recipe.stored is not None:
            self.detail_limits = msgspec.convert(recipe.stored.get("detail_limits"), Limits | None)
        else:
            side = min(teacher.input_size for teacher in self.pool)
            self.detail_limits = limits_for(
                None if natural is None else natural_images(natural, side)
            )
        return guarded_pool(self.pool, selector.verdicts, natural), selector

    def _selector(self, recipe: Recipe[Any], images: ImageSet | None, rules: RosyRules) -> Selector:
        select, screening, stored = self._select, self._screening, recipe.stored or {}
        if isinstance(select, Selector):
            return select
        if select is None and "selector" in stored:
            names = {kind.__name__: name for name, kind in _SELECTORS.items()}
            select = names.get(stored["selector"].get("name"), "uniform")
            screening = stored["selector"].get("screened", True)
        elif select is None:
            select = "audit" if recipe.config.defend else "uniform"
        if select == "uniform":
            return Uniform(len(self.pool))
        verdicts = self._verdicts(recipe, images) if screening else None
        if select == "audit" and verdicts is not None:
            return Screened(verdicts)
        return Rosy(len(self.pool), rules=rules, verdicts=verdicts)

    def _verdicts(self, recipe: Recipe[Any], images: ImageSet | None) -> Sequence[Verdict]:
        stored = recipe.stored or {}
        if "screening" not in stored or stored.get("pool") != self.pool.describe():
            return audit(
                self.pool, recipe.val, images=images, device=recipe.device, answers=recipe.answers
            )
        found = stored["screening"] or migrations.screening(self.pool, recipe.val, recipe.device)
        try:
            return [Verdict(index, **verdict) for index, verdict in enumerate(found)]
        except TypeError:
            raise InputError("run.json has no valid 'screening'") from None

    def describe(self, selector: Selector) -> dict[str, Any]:
        """Give the pool's and the selector's part of `run.json`."""
        description: dict[str, Any] = {
            "pool": self.pool.describe(),
            "selector": selector.describe(),
            "detail_limits": self.detail_limits,
        }
        if selector.verdicts is not None:
            description["screening"] = [
                {key: value for key, value in verdict._asdict().items() if key != "index"}
                | {"model": self.pool[verdict.index].label}
                for verdict in selector.verdicts
            ]
        return description


def _account(verdicts: Sequence[Verdict], guard: bool) -> list[str]:
    """Say in a line or two which models are set aside or guarded, and why."""

    def named(some: Sequence[Verdict]) -> str:
        names = ", ".join(without_folders(verdict.model) for verdict in some[:_MOST_NAMED])
        rest = f" and {len(some) - _MOST_NAMED} more" if len(some) > _MOST_NAMED else ""
        return f"{len(some)} of {len(verdicts)} models ({names}{rest})"

    lines = []
    if rejected := [verdict for verdict in verdicts if not verdict.trusted]:
        causes = dict.fromkeys(verdict.reason.partition(":")[0] for verdict in rejected)
        lines.append(f"The audit set aside {named(rejected)}: for each, {'; or '.join(causes)}.")
    if suspects := [verdict for verdict in verdicts if verdict.trusted and verdict.trigger]:
        action = "guarded" if guard else "suspects, but was told not to guard,"
        lines.append(
            f"The audit {action} {named(suspects)}, which react to faint noise as a backdoored "
            "model does."
        )
    return lines or ["The audit set no model aside, and suspects none of a backdoor."]
