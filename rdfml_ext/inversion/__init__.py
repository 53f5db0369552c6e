"""Recovering images from a classifier's weights."""

from rdfml_ext.inversion.images import GeneratorImages, ImageModel, PyramidImages
from rdfml_ext.inversion.recovery import RecoveredTask, Recovery, recover_images

__all__ = [
    "GeneratorImages",
    "ImageModel",
    "PyramidImages",
    "RecoveredTask",
    "Recovery",
    "recover_images",
]
