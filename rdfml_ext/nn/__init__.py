"""Backbones, the generator, the BN-statistic loss as a context manager, and fused blocks."""

from rdfml_ext.nn.backbones import Backbone, Conv4, ResNet12
from rdfml_ext.nn.bn_stat_loss import BNStatLoss
from rdfml_ext.nn.encoder import Encoder

__all__ = ["BNStatLoss", "Backbone", "Conv4", "Encoder", "ResNet12"]
