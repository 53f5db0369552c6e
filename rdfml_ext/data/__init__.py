"""Data sets, class splits and episodes."""

from rdfml_ext.data.episodes import Episodes, sample_episodes
from rdfml_ext.data.image_set import ImageSet
from rdfml_ext.data.loading import Splits, load_dataset

__all__ = ["Episodes", "ImageSet", "Splits", "load_dataset", "sample_episodes"]
