"""Random shifts and mirror images, differentiable and free of host synchronisation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support.devices import to_device
from rdfml_ext.nn.preprocess import resize


@dataclass(frozen=True)
class Jitter:
    """For each image, which source row and column each of its rows and columns shows."""

    rows: Tensor  # (*, size)
    columns: Tensor

    @staticmethod
    def draw(
        shape: tuple[int, ...], size: int, rng: torch.Generator, *, reach: int, flip: bool = True
    ) -> "Jitter":
        """Shifts of up to `reach` pixels; what they uncover shows the image reflected."""
        shifted = torch.arange(size) + torch.randint(
            -reach, reach + 1, (2, *shape, 1), generator=rng
        )
        rows, columns = size - 1 - (size - 1 - shifted.abs()).abs()
        mirrored = torch.rand(*shape, 1, generator=rng) < (0.5 if flip else 0.0)
        return Jitter(rows, torch.where(mirrored, size - 1 - columns, columns))

    def to(self, device: torch.device) -> "Jitter":
        return Jitter(to_device(self.rows, device), to_device(self.columns, device))

    def __call__(self, images: Tensor) -> Tensor:
        """Apply to (*, C, size, size) images."""
        if images.requires_grad:
            # A gather's gradient is a scatter: slow on a CPU, and unordered on a GPU.
            positions = torch.arange(images.shape[-1], device=images.device)
            rows = (self.rows[..., None, :, None] == positions).to(images.dtype)
            columns = (self.columns[..., None, None, :] == positions[:, None]).to(images.dtype)
            return rows @ images @ columns
        pixels = self.rows[..., None, :, None] * images.shape[-1] + self.columns[..., None, None, :]
        flat = images.flatten(-2)
        return flat.gather(-1, pixels.flatten(-2).expand(flat.shape)).view(images.shape)


def shift_and_flip(images: Tensor, rng: torch.Generator, flip: bool = True) -> Tensor:
    """Move each of (*, C, size, size) images by up to an eighth of its side, and mirror half."""
    size = images.shape[-1]
    jitter = Jitter.draw(images.shape[:-3], size, rng, reach=size // 8, flip=flip)
    return jitter.to(images.device)(images)


def crop_and_flip(images: Tensor, rng: torch.Generator, flip: bool = True) -> Tensor:
    """Do as `shift_and_flip`, but leave black what a shift uncovers."""
    size = images.shape[-1]
    reach = size // 8
    jitter = Jitter.draw(images.shape[:-3], size + 2 * reach, rng, reach=reach, flip=flip)
    moved = jitter.to(images.device)(F.pad(images, [reach] * 4))
    return moved[..., reach : reach + size, reach : reach + size]


def zoom(images: Tensor, size: int, rng: torch.Generator) -> Tensor:
    """Crop each of (N, C, H, H) images to 60 to 100% of its side, at `size` pixels."""
    scale = 0.6 + 0.4 * torch.rand(len(images), 1, 1, generator=rng)
    shift = (1 - scale) * (2 * torch.rand(len(images), 2, 1, generator=rng) - 1)
    grid = F.affine_grid(torch.cat([scale * torch.eye(2), shift], 2), list(images.shape), False)
    zoomed = F.grid_sample(images, grid.to(images), padding_mode="border", align_corners=False)
    return resize(zoomed, size).clamp(0, 1)


def fade_colours(images: Tensor, most: float, rng: torch.Generator) -> Tensor:
    """Move each of (*, 3, H, W) images towards its grey version, by a random share up to `most`."""
    if most == 0:
        return images
    share = most * torch.rand(*images.shape[:-3], 1, 1, 1, generator=rng)
    red, green, blue = images.split(1, -3)
    return images.lerp((red + green + blue) / 3, to_device(share, images.device).to(images.dtype))


def mix_images(images: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Blend about `share` of (N, *, C, H, W) images with the one before in N, by up to a half."""
    if share == 0:
        return images
    chosen, amount = torch.rand(2, *images.shape[:-3], 1, 1, 1, generator=rng)
    weights = to_device(amount / 2 * (chosen < share), images.device)
    return images.lerp(images.roll(1, 0), weights.to(images.dtype))
