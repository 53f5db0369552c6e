"""What a classifier has learned from its examples, as module state."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.seeds import seeded
from rdfml_ext.data.image_set import distinct
from rdfml_ext.learners.base import Head, Learner, Scorer
from rdfml_ext.learners.calibration import fitted_length, folds, margin
from rdfml_ext.learners.examples import Examples
from rdfml_ext.learners.novelty import NoveltyDetector

_HEAD_FOLDS, _TUNING_FOLDS = 5, 2


def _decode(facts: Tensor) -> tuple[list[Any], tuple[int, ...]]:
    def hashable(value: Any) -> Any:
        return tuple(map(hashable, value)) if isinstance(value, list) else value

    classes, shape = hashable(json.loads(bytes(facts.tolist())))
    return list(classes), shape


class Fit(nn.Module):
    """A classifier replaces it whole and never refits it, so threads can share it.

    Attributes:
        embeddings, targets: The examples, and each one's position in `classes`.
        images: The examples themselves, kept only for a learner that tunes the encoder.
        facts: `classes`, and the `shape` of an example, as the bytes of JSON.
        sharpness: The factor that turns logits into calibrated ones.
    """

    embeddings: Tensor
    targets: Tensor
    images: Tensor | None
    facts: Tensor
    sharpness: Tensor

    def __init__(
        self,
        learner: Learner,
        encoder: nn.Module,
        classes: list[Any],
        shape: tuple[int, ...],
        targets: Tensor,
        embeddings: Tensor,
        images: Tensor | None,
    ) -> None:
        super().__init__()
        self.learner, self.classes, self.shape, device = learner, classes, shape, embeddings.device
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("targets", targets.to(device))
        self.register_buffer("images", images)
        self.rename(classes)
        self.register_buffer("sharpness", torch.ones((), device=device))
        scorer = self._adapted(encoder, slice(None))
        self.scorer = scorer if isinstance(scorer, nn.Module) else None
        # What follows from the buffers but cannot be stored, moved or copied is made on demand.
        self._derived: dict[str, Any] = {} if self.scorer is not None else {"scorer": scorer}

    @classmethod
    def of(cls, examples: Examples, learner: Learner, encoder: nn.Module) -> "Fit":
        classes = distinct(examples.labels)
        if len(classes) < 2:
            raise InputError(f"the support set needs two or more classes, but has {len(classes)}")
        position = {label: index for index, label in enumerate(classes)}
        targets = torch.tensor([position[label] for label in examples.labels])
        # Copies, since what was joined in inference mode could not be differentiated through.
        images = None if examples.images is None else examples.images.clone()
        embeddings = examples.embeddings.clone()
        return cls(learner, encoder, classes, examples.shape, targets, embeddings, images)

    @classmethod
    def shaped_like(
        cls, state: Mapping[str, Tensor], learner: Learner, encoder: nn.Module, device: torch.device
    ) -> "Fit":
        """One that `state`, which is another's `state_dict`, can be loaded into."""
        if isinstance(learner, Head) == ("images" in state):
            raise InputError(
                f"the state is from a classifier with another head than {learner.name}"
            )
        targets, embeddings = (
            state[key].to(device, copy=True) for key in ("targets", "embeddings")
        )
        images = state["images"].to(device, copy=True) if "images" in state else None
        fit = cls(learner, encoder, *_decode(state["facts"]), targets, embeddings, images)
        fit._derived = {}  # The encoder's own weights are yet to be loaded.
        return fit

    def examples(self) -> Examples:
        labels = [self.classes[target] for target in self.targets.tolist()]
        return Examples(labels, self.embeddings, self.images, self.shape)

    def rename(self, classes: list[Any]) -> None:
        if len(classes) != len(self.classes):
            raise InputError(f"there are {len(self.classes)} classes, but {len(classes)} names")
        self.classes, text = classes, json.dumps([classes, self.shape], default=str)
        self.register_buffer(
            "facts", self.targets.new_tensor(list(text.encode()), dtype=torch.uint8)
        )

    @property
    def keeps_labels(self) -> bool:
        """Whether its labels come back from `state_dict` as they are."""
        return _decode(self.facts)[0] == self.classes

    def _adapted(self, encoder: nn.Module, rows: slice | Tensor) -> Scorer:
        targets, ways = self.targets[rows], len(self.classes)
        with torch.inference_mode(False), torch.no_grad(), seeded("fit"):
            if isinstance(self.learner, Head):
                wide = torch.promote_types(self.embeddings.dtype, torch.float32)
                return self.learner.on(encoder).fit(
                    self.embeddings[rows].to(wide)[None], targets[None], ways
                )
            assert self.images is not None
            with torch.enable_grad():
                return self.learner.adapt(encoder, self.images[rows], targets, ways)

    def _apply_scorer(self, scorer: Scorer, inputs: Tensor) -> Tensor:
        return scorer(inputs[None])[0] if self.images is None else scorer(inputs)

    def logits(self, encoder: nn.Module, inputs: Tensor) -> Tensor:
        """Of embeddings under a `Head`, and otherwise of images."""
        return self._apply_scorer(self.ready_scorer(encoder), inputs)

    def ready_scorer(self, encoder: nn.Module) -> Scorer:
        if self.scorer is None and "scorer" not in self._derived:
            self._derived["scorer"] = self._adapted(encoder, slice(None))
        return self._derived["scorer"] if self.scorer is None else self.scorer

    def novelty(self) -> NoveltyDetector:
        if "novelty" not in self._derived:
            ways = len(self.classes)
            self._derived["novelty"] = NoveltyDetector(self.embeddings, self.targets, ways)
        return self._derived["novelty"]

    @torch.no_grad()
    def calibrate(self, encoder: nn.Module, measured: Sequence[tuple[int, float]]) -> None:
        inputs = self.embeddings if self.images is None else self.images

        def scaled(scorer: Scorer, fitted_on: slice | Tensor) -> tuple[Tensor, Tensor]:
            logits = torch.cat([self._apply_scorer(scorer, part) for part in inputs.split(256)])
            return logits, margin(logits[fitted_on], self.targets[fitted_on])

        held_out = []
        for mask in folds(
            self.targets.cpu(), _HEAD_FOLDS if self.images is None else _TUNING_FOLDS
        ):
            mask = mask.to(inputs.device)
            logits, own = scaled(self._adapted(encoder, ~mask), ~mask)
            held_out.append((logits[mask] / own, self.targets[mask]))
        length = fitted_length(measured, len(inputs) / len(self.classes), held_out)
        self.sharpness.copy_(length / scaled(self.ready_scorer(encoder), slice(None))[1])

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._derived = {}
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": {}}
