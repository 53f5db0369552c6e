"""Procedural pictures: one made-up object in front of a made-up background.

They descend from dead-leaves images (Baradad et al., 2021). Giving each a central figure of several
parts, with markings and shading, is worth seven points over scattered shapes to a student of
ResNet-18, since it makes a teacher respond as it does to photographs. The constants were chosen on
the validation classes of CIFAR-FS.
"""

import math

import torch
from torch import Tensor

from rdfml_ext._support.registry import register
from rdfml_ext.inversion.sources import ImageSource

_PIXELS_PER_BATCH = 256 * 32 * 32
_BACKGROUND_SHAPES, _PARTS, _MARKINGS = 6, 7, 14
_MIRRORED, _UPRIGHT, _ON_PLAIN_GROUND = 0.3, 0.35, 0.25  # shares of the pictures
# Colours are drawn as brightness, red against blue, and magenta against green, in whose terms
# those of photographs are about independent. Each row is one of these in RGB.
_TO_RGB = ((1.0, 1.0, 1.0), (0.45, 0.0, -0.45), (0.13, -0.2, 0.13))
_COLOUR_JITTER = (0.6, 0.2, 0.2)


@register
class Shapes(ImageSource):
    """Costs next to nothing and asks nothing of a teacher, so it suits large and headless ones.

    Example:
        >>> rx.inversion.Shapes().draw(2, 32, torch.Generator()).shape
        torch.Size([2, 3, 32, 32])
    """

    name = "shapes"

    def draw(self, count: int, size: int, rng: torch.Generator) -> Tensor:
        batch = max(1, _PIXELS_PER_BATCH // size**2)
        counts = [min(batch, count - start) for start in range(0, count, batch)]
        return torch.cat([_Canvas(n, size, rng).picture() for n in counts])


class _Canvas:
    """Paints `count` pictures at once. Positions run from -1 to 1."""

    def __init__(self, count: int, size: int, rng: torch.Generator) -> None:
        self.count, self.size, self.rng = count, size, rng
        axis = torch.linspace(-1, 1, size)
        warp = 0.2 * self.uniform(1) * self.uniform(1) * self.noise(2, 2.0)
        self.grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij")) + warp
        self.textures = self.noise(3, 0.5 + 1.2 * self.uniform(3))
        saturation = 2 * self.uniform(1)
        self.spread = torch.cat([torch.ones_like(saturation), saturation, saturation], 1)
        self.upright = self.uniform() < _UPRIGHT

    def picture(self) -> Tensor:
        image = self.figure(self.background())
        rgb = torch.einsum("nchw,cd->ndhw", image, torch.tensor(_TO_RGB))
        return (rgb * (0.6 + 0.7 * self.uniform(1)) - 0.1).sigmoid()

    def background(self) -> Tensor:
        colour, shown = self.colour(), 1.5 * _BACKGROUND_SHAPES * self.uniform()
        image = self.surface(colour, 0, 1.5 * self.grid[:, 0], 0.5 * self.grid[:, 1])
        for i in range(_BACKGROUND_SHAPES):
            radius, blur = 0.7 * 0.8**i * (0.6 * self.normal()).exp(), 1 + 6 * self.uniform() ** 2
            cover, u, v = self.shape(self.grid, 0.9 * self.normal(2), radius, 0.7, blur)
            paint = self.surface(colour + 0.7 * self.colour(), i, u, v)
            image = image.lerp(paint, (cover * (i < shown))[:, None])
        plain = torch.cat([1.5 + 3 * self.normal(1), 0.3 * self.normal(2)], 1)
        return torch.where(self.uniform(1) < _ON_PLAIN_GROUND, plain, image)

    def figure(self, image: Tensor) -> Tensor:
        """Paint a body, limbs of much the same colour, and markings that stay inside them."""
        rows, columns = (self.grid - 0.12 * self.normal(2)).unbind(1)
        grid = torch.stack(
            [rows, torch.where(self.uniform() < _MIRRORED, columns.abs(), columns)], 1
        )
        colour, jitter = 1.1 * self.colour(), torch.tensor(_COLOUR_JITTER).view(3, 1, 1)
        body, shown = 0.6 * (0.25 * self.normal()).exp(), 1 + (_PARTS - 1) * self.uniform()
        inside = torch.zeros_like(rows)
        for i in range(_PARTS):
            centre = 0.9 * body[:, None] * self.normal(2).clamp(-1.5, 1.5) * (i > 0)
            radius = body * (0.15 + 0.45 * self.uniform()) if i else body
            cover, u, v = self.shape(
                grid, centre, radius, 0.7 if i else 0.3, 1 + self.uniform() ** 3
            )
            paint = self.surface(colour + 0.7 * jitter * self.normal(3), i, u, v)
            paint[:, 0] -= 1.5 * self.uniform() * (u * u + v * v).clamp(max=1.2)  # Looks rounded.
            cover = cover * (i < shown)
            image, inside = image.lerp(paint, cover[:, None]), inside.maximum(cover)
        accent, shown = 1.3 * self.colour(), _MARKINGS * self.uniform()
        for i in range(_MARKINGS):
            centre, radius = (
                0.7 * body[:, None] * self.normal(2),
                0.16 * (0.5 * self.normal()).exp(),
            )
            cover, u, v = self.shape(grid, centre, radius, 0.6, 1 + 3 * self.uniform() ** 3)
            own = torch.where(self.uniform(1) < 0.5, accent, colour) + 1.3 * jitter * self.normal(3)
            image = image.lerp(self.surface(own, i, u, v), (cover * inside * (i < shown))[:, None])
        return image

    def shape(
        self, grid: Tensor, centre: Tensor, radius: Tensor, slimness: float, blur: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw an ellipse, a box or a triangle, as its cover of each pixel and its own axes."""
        angle = torch.where(self.upright, 0.1 * self.normal(), math.pi * self.uniform())
        stretch, kind = (slimness * self.normal()).exp(), self.uniform()
        down, across = (grid - centre).unbind(1)
        u = (angle.cos() * down + angle.sin() * across) / (radius * stretch)
        v = (angle.cos() * across - angle.sin() * down) * (stretch / radius)
        box, triangle = u.abs().maximum(v.abs()), (-1.5 * u).maximum(0.75 * u + 1.3 * v.abs())
        distance = torch.where(kind < 0.6, (u * u + v * v).sqrt(), box.where(kind < 0.9, triangle))
        pixels = radius * stretch.minimum(1 / stretch) * self.size / 2
        cover = ((1 - distance) * (pixels / blur) + 0.5).clamp(0, 1)
        return cover, u.clamp(-1.5, 1.5), v.clamp(-1.5, 1.5)

    def surface(self, colour: Tensor, index: int, u: Tensor, v: Tensor) -> Tensor:
        """Return a colour under a slope of light, with some texture."""
        slope = 0.3 * self.normal() * u + 0.3 * self.normal() * v
        light = (slope + 0.25 * self.normal() * self.textures[:, index % 3])[:, None]
        return colour + torch.cat([light, 0.4 * self.normal(2) * light], 1)

    def noise(self, channels: int, slope: float | Tensor) -> Tensor:
        """Draw noise of unit deviation, whose amplitude falls as this power of the frequency."""
        size = self.size
        frequency = size * torch.fft.fftfreq(size)[:, None].hypot(torch.fft.rfftfreq(size))
        white = torch.randn(self.count, channels, size, size, generator=self.rng)
        spectrum = torch.fft.rfft2(white) * (frequency.clamp_min(1) ** -slope * (frequency > 0))
        field = torch.fft.irfft2(spectrum, (size, size))
        return field / field.square().mean((2, 3), keepdim=True).sqrt().clamp_min(1e-6)

    def colour(self) -> Tensor:
        return self.normal(3) * self.spread

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.count, *shape, 1, 1, generator=self.rng)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.count, *shape, 1, 1, generator=self.rng)
