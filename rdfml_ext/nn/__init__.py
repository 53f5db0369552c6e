"""Backbones, the BN-statistic loss as a context manager, and `fuse`, which speeds up any model."""

from rdfml_ext.fusion import Fused, fuse
from rdfml_ext.nn.backbones import Backbone, Conv4, ResNet12
from rdfml_ext.nn.bn_stat_loss import BNStatLoss
from rdfml_ext.nn.encoder import Encoder

__all__ = ["BNStatLoss", "Backbone", "Conv4", "Encoder", "Fused", "ResNet12", "fuse"]
