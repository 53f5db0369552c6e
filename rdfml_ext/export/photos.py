"""A classifier with all that goes before and after it, as one traceable module."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext.learners import FewShotClassifier


def _filter(centres: Tensor, length: Tensor, side: Tensor, size: int) -> Tensor:
    """(size, pixels): how Pillow's bilinear resize averages the central `side` of one axis."""
    scale = side / size
    wanted = (length - side) / 2 + scale * (torch.arange(size) + 0.5)
    weights = (1 - (centres - wanted[:, None]).abs() / scale.clamp_min(1)).relu()
    return weights / weights.sum(1, keepdim=True)


def central_square(photo: Tensor, size: int) -> Tensor:
    """From (H, W, 3) bytes to (1, 3, size, size) floats, as the library reads a file.

    Sizes are handled as tensors, so that one trace serves photos of every size.
    """
    rows, columns = (torch.arange(photo.shape[axis]) + 0.5 for axis in (0, 1))
    height, width = rows.amax(0) + 0.5, columns.amax(0) + 0.5
    side = torch.minimum(height, width)
    pixels = photo.permute(2, 0, 1).float()
    # Pillow takes the columns first, and rounds to bytes after each pass.
    narrow = (pixels @ _filter(columns, width, side, size).T + 0.5).floor()
    square = (_filter(rows, height, side, size) @ narrow + 0.5).floor()
    return square[None] / 255


class PhotoClassifier(nn.Module):
    """From one (H, W, 3) uint8 photo to (classes,) probabilities, and whether it is unknown."""

    def __init__(self, classifier: FewShotClassifier, reject: float | None) -> None:
        super().__init__()
        self.encoder = classifier.encoder
        self.fitted = classifier._fit()
        self.size = classifier.input_size
        self.familiarity: nn.Module | None = None
        if reject:
            self.threshold = self.fitted.novelty().threshold(reject)
            self.familiarity = copy.deepcopy(self.fitted.novelty().familiarity).float()

    def forward(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        images = central_square(photo, self.size)
        embeddings = self.encoder(images).flatten(1)
        inputs = embeddings if self.fitted.images is None else images
        probabilities = self.fitted.probabilities(self.fitted.logits(self.encoder, inputs))[0]
        if self.familiarity is None:
            return probabilities, probabilities.amax(0) < 0
        return probabilities, self.familiarity(embeddings)[0] < self.threshold


def as_photo(image: Tensor, height: int, width: int) -> Tensor:
    """A (3, S, S) image in [0, 1] as (height, width, 3) bytes."""
    stretched = F.interpolate(image[None], (height, width), mode="bilinear")[0]
    return (255 * stretched).round().byte().permute(1, 2, 0).contiguous()
