"""A classifier from an encoder and a few examples."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import copy_of, device_of, eval_mode
from rdfml_ext._support.errors import InputError, check_count, check_range, first_line
from rdfml_ext._support.file_kinds import CLASSIFIER, check_replaceable
from rdfml_ext._support.files import PathLike
from rdfml_ext._support.storage import check_finite, read_stored, save_state
from rdfml_ext.data.image_set import label_values
from rdfml_ext.learners.auto import Auto
from rdfml_ext.learners.base import Head, Learner, embed, warn_if_transductive
from rdfml_ext.learners.classifier import published, shrinking
from rdfml_ext.learners.classifier.examples import Examples, finite, labelled
from rdfml_ext.learners.classifier.fit import Fit, unlabelled_rows
from rdfml_ext.learners.classifier.intake import (
    Images,
    Intake,
    files_of,
    opened,
    without_broken_files,
)
from rdfml_ext.learners.classifier.review import Review, review_examples, review_others
from rdfml_ext.learners.classifier.suggestions import most_informative
from rdfml_ext.learners.registry import describe_learner, learner_for, make_learner
from rdfml_ext.nn.encoder import (
    Encoder,
    describe_encoder,
    input_size,
    rebuild_encoder,
    warn_if_unsafe_to_open,
)
from rdfml_ext.nn.fusion import unfused
from rdfml_ext.nn.preprocess import check_images
from rdfml_ext.pool import Teacher

# Changes take turns. Predictions need no lock, since a change replaces the whole fit at once.
_changing = threading.RLock()


class FewShotClassifier(nn.Module):
    """Learns classes from a few examples of each. It is an ordinary module, fit and all.

    Wherever it takes images, they may be an (N, 3, H, W) tensor in [0, 1], a list of files, open
    files, bytes or PIL images, a folder, or an `ImageSet`.
    Calling it gives logits, which are differentiable, so the
    whole can be attacked. The encoder always runs in eval mode, and is shared, not copied.

    Args:
        encoder: Maps (N, 3, H, W) images in [0, 1] to embeddings.
        head: "auto", "nearest-mean", "ridge", "logistic" or a `Learner`; by default the encoder's.
        calibrate: Whether `fit` prepares `predict_proba`, which takes a few more fits of the head.

    Example:
        >>> dark, light = torch.rand(4, 3, 8, 8) / 2, 1 - torch.rand(4, 3, 8, 8) / 2
        >>> classifier = rx.FewShotClassifier(nn.Flatten())
        >>> _ = classifier.fit(torch.cat([dark, light]), ["night"] * 4 + ["day"] * 4)
        >>> classifier.predict(torch.full((1, 3, 8, 8), 0.9))
        ['day']
    """

    def __init__(
        self, encoder: nn.Module, head: Learner | str | None = None, *, calibrate: bool = True
    ) -> None:
        super().__init__()
        self.encoder = unfused(encoder)
        self.learner = learner_for(self.encoder, head)
        self.calibrate = calibrate
        self.fitted: Fit | None = None

    @classmethod
    def from_name(cls, name: str, head: Learner | str = "auto") -> Self:
        """An unfitted classifier on a published model, such as "timm:resnet18.a1_in1k".

        The "auto" head gets several of the model's layers to choose from, and any other its last.
        """
        if make_learner(head).name != Auto.name:
            return cls(published.published_encoder(name), head)
        teacher = Teacher.from_name(name).load()
        return cls(published.layered_encoder(teacher, published.layered_cuts(teacher)))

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

    def fit(self, images: Any, labels: Any = None, *, unlabelled: Any = None) -> Self:
        """Learn from images and their labels: strings or numbers, in any order and balance.

        An `ImageSet`, or a folder of class folders, brings its own labels.

        Args:
            unlabelled: Further images for the "auto" head to learn from. They may be uneven, or
                partly of other classes. `add` and `remove` go on using them.
        """
        if unlabelled is not None and not isinstance(self.learner, Auto):
            raise InputError('only the "auto" head learns from unlabelled images')
        warn_if_transductive(self.encoder)
        with _changing:
            examples = self._read(images, labels, input_size(self.encoder))
            inbox = None if unlabelled is None else self._inbox(unlabelled, examples.shape[-1])
            return self._refit(examples, inbox)

    def add(self, images: Any, labels: Any = None) -> Self:
        """Learn new classes, or more examples of old ones. Only the new images are embedded.

        `labels` may also be one label, for all the images.
        """
        with _changing:
            if (fit := self.fitted) is None:
                return self.fit(images, labels)
            new = self._read(images, labels, self.input_size)
            return self._refit(fit.examples().followed_by(new), fit.unlabelled)

    def remove(self, *labels: Any) -> Self:
        """Forget these classes."""
        listed = len(labels) == 1 and isinstance(labels[0], list | set)
        with _changing:
            fit = self._fit()
            kept = fit.examples().without(label_values(labels[0] if listed else labels))
            return self._refit(kept, fit.unlabelled)

    def forward(self, images: Any) -> Tensor:
        """(Q, classes) logits."""
        fit, intake = self._fit(), self._intake(self.input_size)
        source = intake.embeddings if fit.images is None else intake.batches
        with eval_mode(self.encoder):
            parts = [fit.logits(self.encoder, inputs) for inputs in source(opened(images))]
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
        return fit.probabilities(logits), unknown

    @torch.no_grad()
    def review(self, images: Any = None, labels: Any = None) -> Review:
        """Measure the accuracy, and look for wrong labels and copies.

        Args:
            images, labels: Other labelled images, as `fit` takes them. Without any, the examples
                are held out in turn, which runs a little low since each fit has fewer of them.
        """
        fit = self._fit()
        if images is None:
            with eval_mode(self.encoder):
                return review_examples(fit, self.encoder)
        others = self._read(images, labels, self.input_size)
        inputs = others.embeddings if others.images is None else others.images
        logits = torch.cat([fit.logits(self.encoder, part) for part in inputs.split(256)])
        return review_others(fit, others, fit.probabilities(logits))

    def suggest(self, images: Any, count: int = 20) -> list[Any]:
        """The images that are most worth labelling next, the best first.

        Files are given as their paths, and any other images as their positions.
        """
        check_count("count", count)
        fit = self._fit()

        def choose(images: Images) -> list[Any]:
            logits, embeddings = self._answers(fit, images, Tensor.cpu)
            rows = most_informative(fit.embeddings, embeddings, fit.probabilities(logits), count)
            files = files_of(images)
            return rows if files is None else [files[row] for row in rows]

        return without_broken_files(images, choose)

    def shrink(
        self,
        images: Any,
        student: str = shrinking.USUAL_STUDENT,
        max_macs: float = 100e6,
    ) -> "FewShotClassifier":
        """A small classifier of the same classes, which this one teaches on unlabelled images.

        Args:
            images: A dozen or more for each class. The examples' files serve too, if they are
                still where they were.
            student: The name of a published model.
            max_macs: The most multiply-adds that one image may cost it.
        """
        check_range("max_macs", max_macs, 1)
        fit = self._fit()
        model = Teacher.from_name(student).load()
        cuts = published.layered_cuts(model, max_macs)

        def taught(inbox: Images) -> list[shrinking.Lesson]:
            logits, embeddings = self._answers(fit, inbox, Tensor.cpu)
            logits = shrinking.best_logits(fit, self.encoder, logits, embeddings)
            return shrinking.lessons_from(fit, inbox, logits, embeddings)

        lessons = without_broken_files(images, taught)
        small = FewShotClassifier(published.layered_encoder(model, cuts))
        small.to(fit.embeddings.device)
        with small._embedding():
            examples = shrinking.as_examples(lessons, small._intake(small.input_size))
        return small._refit(examples, None)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file that holds the encoder too. `load_classifier` opens it."""
        fit, encoder, file = self._fit(), self.encoder, Path(path).expanduser()
        check_replaceable(file, CLASSIFIER)
        if not fit.keeps_labels:
            raise InputError("only labels that are strings, numbers or tuples of them can be saved")
        notes = {
            "kind": "classifier",
            "head": describe_learner(self.learner),
            "calibrate": self.calibrate,
            "encoder": describe_encoder(encoder) if type(encoder) is Encoder else None,
        }
        warn_if_unsafe_to_open(encoder)
        save_state(file, self.state_dict(), notes)

    def _fit(self) -> Fit:
        if self.fitted is None:
            raise RuntimeError("call fit(images, labels) first")
        return self.fitted

    def _intake(self, size: int | None) -> Intake:
        device = None if self.fitted is None else self.fitted.embeddings.device
        return Intake(self.encoder, size, isinstance(self.learner, Auto), device)

    @contextmanager
    def _embedding(self) -> Iterator[None]:
        """Tensors that were made in inference mode could not be differentiated through later."""
        with torch.inference_mode(False), torch.no_grad(), eval_mode(self.encoder):
            yield

    def _answers(self, fit: Fit, images: Images, keep: Callable[[Tensor], Tensor] | None) -> Any:
        """All the logits, and what `keep` makes of each batch's embeddings, joined."""
        if isinstance(images, Tensor):
            check_images(images)
        intake, encoder = self._intake(self.input_size), self.encoder
        tuned = fit.images is not None
        logits, kept = [], []
        with torch.no_grad(), eval_mode(encoder):
            for inputs in (intake.batches if tuned else intake.embeddings)(images):
                logits.append(fit.logits(encoder, inputs))
                if keep is not None:
                    kept.append(keep(embed(encoder, inputs) if tuned else inputs))
        joined = torch.cat(logits)
        if joined.isnan().any():
            raise InputError("the encoder gives NaN or infinite embeddings")
        return joined, torch.cat(kept) if kept else None

    def _assess(self, fit: Fit, images: Any, reject: float | None) -> tuple[Tensor, Tensor]:
        if reject is not None:
            check_range("reject", reject, 0, 0.99)
        if not reject:
            logits, _ = self._answers(fit, opened(images), None)
            return logits, torch.zeros(len(logits), dtype=torch.bool)
        threshold = fit.novelty().threshold(reject)
        logits, familiarities = self._answers(fit, opened(images), fit.novelty())
        return logits, familiarities < threshold

    def _read(self, images: Any, labels: Any, size: int | None) -> Examples:
        tunes = not isinstance(self.learner, Head)
        with self._embedding():
            return Examples.read(*labelled(images, labels), self._intake(size), keep_images=tunes)

    def _inbox(self, images: Any, size: int) -> Tensor | None:
        def embedded(images: Images) -> Tensor | None:
            if isinstance(images, Tensor):
                check_images(images)
            rows = unlabelled_rows(len(images))
            sample = images[rows] if isinstance(images, Tensor) else images.at(rows)
            with self._embedding():
                return finite(torch.cat(list(self._intake(size).embeddings(sample))))

        return without_broken_files(images, embedded)

    def _refit(self, examples: Examples, unlabelled: Tensor | None) -> Self:
        encoder = self.encoder
        with torch.inference_mode(False), eval_mode(encoder):
            fit = Fit.of(examples, self.learner, encoder, unlabelled)
            if self.calibrate:
                # What a run measured holds only for the head that it measured.
                own = isinstance(encoder, Encoder) and encoder.learner["name"] == self.learner.name
                fit.calibrate(encoder, encoder.calibration if own else [])  # type: ignore[arg-type]
        self.fitted = fit
        return self

    def _without_examples(self, mask: Tensor) -> Self:
        """A classifier on the same encoder, fitted to the other examples."""
        fit, twin = self._fit(), copy.copy(self)
        twin._modules = dict(self._modules)
        twin.calibrate = False
        return twin._refit(fit.examples().at((~mask).nonzero()[:, 0].tolist()), fit.unlabelled)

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
            for name in "groups", "origins":
                state.setdefault(own + name, self.fitted.get_buffer(name))
        elif self.fitted is not None:  # The state of an encoder alone leaves the fit as it is.
            state |= self.fitted.state_dict(prefix=own)
        super()._load_from_state_dict(state, prefix, *args)


def load_classifier(
    path: PathLike, *, student: nn.Module | None = None, trusted: bool = False
) -> FewShotClassifier:
    """What `FewShotClassifier.save` wrote, on the CPU.

    Args:
        student: If the encoder or its backbone was your own module, another instance of that.
        trusted: Open a frozen network even if it cannot be shown to be safe to run.
    """
    file = Path(path).expanduser()
    state, notes = read_stored(file)
    if notes.get("kind") != "classifier":
        raise InputError(f"{file} is not a saved classifier")
    try:
        check_finite(state)
        classifier = FewShotClassifier(
            _stored_encoder(state, notes["encoder"], student, trusted),
            make_learner(notes["head"]),
            calibrate=notes["calibrate"],
        )
        classifier.load_state_dict(state)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{file}: {first_line(error)}") from error
    return classifier.eval()


def _stored_encoder(
    state: Mapping[str, Tensor],
    description: dict[str, Any] | None,
    student: nn.Module | None,
    trusted: bool,
) -> nn.Module:
    if description is not None:
        own = {k.removeprefix("encoder."): v for k, v in state.items() if k.startswith("encoder.")}
        return rebuild_encoder(description, own, student, trusted)
    if student is None:
        raise InputError("its encoder is a module of your own: pass one as student=")
    return copy_of(student).cpu()
