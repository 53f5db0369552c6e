"""A classifier from an encoder and a few examples."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import device_of, eval_mode
from rdfml_ext._support.errors import InputError
from rdfml_ext.data.image_set import distinct, label_values
from rdfml_ext.learners.base import Learner, Scorer
from rdfml_ext.learners.registry import learner_for
from rdfml_ext.nn.preprocess import check_images


class FewShotClassifier(nn.Module):
    """Fit on a support set, then call. Logits are differentiable, so the whole can be attacked.

    The encoder always runs in eval mode. Move it to its device before `fit`.

    Args:
        encoder: Maps (N, 3, H, W) images in [0, 1] to embeddings.
        head: "nearest-mean", "logistic" or a `Learner`; by default the encoder's own.

    Attributes:
        classes: The labels as given, sorted; one for each column of the logits.
    """

    def __init__(self, encoder: nn.Module, head: Learner | str | None = None) -> None:
        super().__init__()
        self.encoder, self.learner = encoder, learner_for(encoder, head)
        self.classes: list[Any] = []
        self._score: Scorer | None = None

    def fit(self, images: Tensor, labels: Any) -> Self:
        """Learn from (S, 3, H, W) images and S strings or numbers, in any order and balance."""
        check_images(images)
        values = label_values(labels)
        if len(values) != len(images):
            raise InputError(f"there are {len(images)} images, but {len(values)} labels")
        classes = distinct(values)
        if len(classes) < 2:
            raise InputError(f"the support set needs two or more classes, but has {len(classes)}")
        position = {label: index for index, label in enumerate(classes)}
        # Tensors made in inference mode could not be differentiated through later.
        with torch.inference_mode(False), eval_mode(self.encoder):
            images = self._on_device(images).detach().clone()
            targets = torch.tensor([position[label] for label in values], device=images.device)
            self._score = self.learner.adapt(self.encoder, images, targets, len(classes))
        self.classes = classes
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(Q, 3, H, W) images to (Q, classes) logits."""
        if self._score is None:
            raise RuntimeError("call fit(images, labels) first")
        with eval_mode(self.encoder):
            return self._score(self._on_device(images))

    @torch.no_grad()
    def predict(self, images: Tensor) -> list[Any]:
        """The label of each image."""
        check_images(images)
        return [self.classes[index] for index in self(images).argmax(1).tolist()]

    def _on_device(self, images: Tensor) -> Tensor:
        return images.to(device_of(self.encoder, images.device))
