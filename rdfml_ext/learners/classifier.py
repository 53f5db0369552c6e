"""A classifier from an encoder and a few examples."""

import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import copy_of, device_of, eval_mode
from rdfml_ext._support.errors import InputError, check_range, first_line
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.storage import check_finite, read_stored, save_state
from rdfml_ext.data.image_set import label_values
from rdfml_ext.data.readers import read_unlabelled
from rdfml_ext.learners.base import Head, Learner, embed, warn_if_transductive
from rdfml_ext.learners.examples import Examples, batches, dtype_of
from rdfml_ext.learners.fit import Fit
from rdfml_ext.learners.registry import describe_learner, learner_for, make_learner
from rdfml_ext.nn.encoder import Encoder, describe_encoder, input_size, rebuild_encoder
from rdfml_ext.nn.fusion import unfused
from rdfml_ext.nn.preprocess import check_images

# Changes take turns. Predictions need no lock, since a change replaces the whole fit at once.
_changing = threading.RLock()


class FewShotClassifier(nn.Module):
    """Learns classes from a few examples of each. It is an ordinary module, fit and all.

    Wherever it takes images, they may be an (N, 3, H, W) tensor in [0, 1], a list of files or PIL
    images, a folder, or an `ImageSet`. Calling it gives logits, which are differentiable, so the
    whole can be attacked. The encoder always runs in eval mode, and is shared, not copied.

    Args:
        encoder: Maps (N, 3, H, W) images in [0, 1] to embeddings.
        head: "nearest-mean", "logistic" or a `Learner`; by default the encoder's own.
        calibrate: Whether `fit` prepares `predict_proba`, which takes a few more fits of the head.
    """

    def __init__(
        self, encoder: nn.Module, head: Learner | str | None = None, *, calibrate: bool = True
    ) -> None:
        super().__init__()
        encoder = unfused(encoder)
        self.encoder, self.learner, self.calibrate = encoder, learner_for(encoder, head), calibrate
        self.fitted: Fit | None = None

    @property
    def classes(self) -> list[Any]:
        """The labels as given, sorted; one for each column of the logits."""
        return [] if self.fitted is None else self.fitted.classes

    @classes.setter
    def classes(self, names: Any) -> None:
        self._fit().rename(label_values(names))

    @property
    def input_size(self) -> int:
        """The side at which files are read: the encoder's own, or else that of the examples."""
        return input_size(self.encoder) or self._fit().shape[-1]

    def fit(self, images: Any, labels: Any = None) -> Self:
        """Learn from images and their labels: strings or numbers, in any order and balance.

        An `ImageSet`, or a folder of class folders, brings its own labels.
        """
        warn_if_transductive(self.encoder)
        with _changing:
            return self._refit(self._read(images, labels, input_size(self.encoder)))

    def add(self, images: Any, labels: Any = None) -> Self:
        """Learn new classes, or more examples of old ones. Only the new images are embedded.

        `labels` may also be one string, for all the images.
        """
        if isinstance(labels, str):
            images = images if isinstance(images, Tensor) else read_unlabelled(images)
            labels = [labels] * len(images)
        with _changing:
            if self.fitted is None:
                return self.fit(images, labels)
            new = self._read(images, labels, self.input_size)
            return self._refit(self.fitted.examples().followed_by(new))

    def remove(self, *labels: Any) -> Self:
        """Forget these classes."""
        listed = len(labels) == 1 and isinstance(labels[0], list | set)
        with _changing:
            kept = self._fit().examples().without(label_values(labels[0] if listed else labels))
            return self._refit(kept)

    def forward(self, images: Any) -> Tensor:
        """(Q, classes) logits."""
        fit = self._fit()
        with eval_mode(self.encoder):
            parts = [self._logits(fit, batch) for batch in self._batches(images)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def predict_proba(self, images: Any) -> Tensor:
        """(Q, classes) probabilities, calibrated: of those near 0.8, about 80% come true."""
        return self.assess(images)[0]

    def predict(self, images: Any, *, reject: float | None = None) -> list[Any]:
        """The label of each image.

        Args:
            reject: Answer None for images that look like none of the classes. About this share
                of the images of known classes get None too.
        """
        fit = self._fit()
        logits, unknown = self._assess(fit, images, reject)
        answers = zip(logits.argmax(1).tolist(), unknown.tolist(), strict=True)
        return [None if rejected else fit.classes[index] for index, rejected in answers]

    def assess(self, images: Any, *, reject: float | None = None) -> tuple[Tensor, Tensor]:
        """`predict_proba`'s result, and a (Q,) mask of what `predict` rejects, in one pass."""
        if not self.calibrate:
            raise InputError("probabilities need a classifier made with calibrate=True")
        fit = self._fit()
        logits, unknown = self._assess(fit, images, reject)
        return (fit.sharpness.to(logits) * logits).softmax(1), unknown

    def save(self, path: PathLike) -> None:
        """Write one safetensors file that holds the encoder too. `load_classifier` opens it."""
        fit, encoder = self._fit(), self.encoder
        if not fit.keeps_labels:
            raise InputError("only labels that are strings, numbers or tuples of them can be saved")
        notes = {
            "kind": "classifier",
            "head": describe_learner(self.learner),
            "calibrate": self.calibrate,
            "encoder": describe_encoder(encoder) if type(encoder) is Encoder else None,
        }
        save_state(Path(path).expanduser(), self.state_dict(), notes)

    def _fit(self) -> Fit:
        if self.fitted is None:
            raise RuntimeError("call fit(images, labels) first")
        return self.fitted

    def _batches(self, images: Any) -> Iterator[Tensor]:
        return batches(images, self.input_size, self, dtype_of(self.encoder))

    def _logits(self, fit: Fit, batch: Tensor) -> Tensor:
        return fit.logits(self.encoder, embed(self.encoder, batch) if fit.images is None else batch)

    @torch.no_grad()
    def _assess(self, fit: Fit, images: Any, reject: float | None) -> tuple[Tensor, Tensor]:
        if isinstance(images, Tensor):
            check_images(images)
        if reject is not None:
            check_range("reject", reject, 0, 0.99)
        threshold = fit.novelty().threshold(reject) if reject else None
        logits, unknown = [], []
        with eval_mode(self.encoder):
            for batch in self._batches(images):
                needs_embeddings = fit.images is None or threshold is not None
                embeddings = embed(self.encoder, batch) if needs_embeddings else batch
                logits.append(fit.logits(self.encoder, embeddings if fit.images is None else batch))
                if threshold is not None:
                    unknown.append(fit.novelty()(embeddings) < threshold)
        joined = torch.cat(logits)
        if joined.isnan().any():
            raise InputError("the encoder gives NaN or infinite embeddings")
        return joined, torch.cat(unknown) if unknown else torch.zeros(len(joined), dtype=torch.bool)

    def _read(self, images: Any, labels: Any, size: int | None) -> Examples:
        tunes = not isinstance(self.learner, Head)
        return Examples.read(images, labels, self.encoder, size, keep_images=tunes)

    def _refit(self, examples: Examples) -> Self:
        encoder = self.encoder
        with torch.inference_mode(False), eval_mode(encoder):
            fit = Fit.of(examples, self.learner, encoder)
            if (
                self.calibrate
                and isinstance(encoder, Encoder)
                and encoder.learner["name"] == self.learner.name
            ):
                fit.calibrate(encoder, encoder.calibration)
            elif self.calibrate:
                fit.calibrate(encoder, [])
        self.fitted = fit
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Make a fit of the right shape, whose values are then loaded as any module's are."""
        own = f"{prefix}fitted."
        found = {
            key.removeprefix(own): value for key, value in state.items() if key.startswith(own)
        }
        if found:
            device = device_of(self.encoder, found["targets"].device)
            with eval_mode(self.encoder):
                self.fitted = Fit.shaped_like(found, self.learner, self.encoder, device)
        elif self.fitted is not None:  # The state of an encoder alone leaves the fit as it is.
            state |= self.fitted.state_dict(prefix=own)
        super()._load_from_state_dict(state, prefix, *args)


def load_classifier(path: PathLike, *, student: nn.Module | None = None) -> FewShotClassifier:
    """What `FewShotClassifier.save` wrote, on the CPU.

    Args:
        student: If the encoder or its backbone was your own module, another instance of that.
    """
    file = Path(path).expanduser()
    state, notes = read_stored(file)
    if notes.get("kind") != "classifier":
        raise InputError(f"{file} is not a saved classifier")
    try:
        check_finite(state)
        classifier = FewShotClassifier(
            _stored_encoder(state, notes["encoder"], student),
            make_learner(notes["head"]),
            calibrate=notes["calibrate"],
        )
        classifier.load_state_dict(state)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{file}: {first_line(error)}") from error
    return classifier.eval()


def _stored_encoder(
    state: Mapping[str, Tensor], description: dict[str, Any] | None, student: nn.Module | None
) -> nn.Module:
    if description is not None:
        own = {k.removeprefix("encoder."): v for k, v in state.items() if k.startswith("encoder.")}
        return rebuild_encoder(description, own, student)
    if student is None:
        raise InputError("its encoder is a module of your own: pass one as student=")
    return copy_of(student).cpu()
