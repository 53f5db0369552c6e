"""The one training loop, what it stores, and pre-training a pool."""

from rdfml_ext.training.method import Config, Method
from rdfml_ext.training.pretrain import PretrainConfig, pretrain_pool
from rdfml_ext.training.run import Run, load_encoder

__all__ = ["Config", "Method", "PretrainConfig", "Run", "load_encoder", "pretrain_pool"]
