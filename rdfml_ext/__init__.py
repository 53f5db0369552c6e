"""Robust, data-free few-shot learning from pools of classifiers, on fused PyTorch kernels."""

from importlib.metadata import version

from rdfml_ext import attacks, inversion, learners, nn, ops
from rdfml_ext._support.errors import DivergenceError, InputError
from rdfml_ext.data import ImageSet, load_dataset
from rdfml_ext.evaluation import audit, evaluate, evaluate_robustness, sweep_eps
from rdfml_ext.inversion import recover_images
from rdfml_ext.learners import FewShotClassifier
from rdfml_ext.methods import (
    Average,
    Dro,
    PoolDistillation,
    Purer,
    Random,
    Resistance,
    Rosy,
    Selector,
    Teapot,
)
from rdfml_ext.nn import BNStatLoss
from rdfml_ext.ops import use_backend
from rdfml_ext.pool import ModelPool, Teacher, mix_pools
from rdfml_ext.training import PretrainConfig, load_encoder, pretrain_pool

__version__ = version("rdfml_ext")

__all__ = [
    "Average",
    "BNStatLoss",
    "DivergenceError",
    "Dro",
    "FewShotClassifier",
    "ImageSet",
    "InputError",
    "ModelPool",
    "PoolDistillation",
    "PretrainConfig",
    "Purer",
    "Random",
    "Resistance",
    "Rosy",
    "Selector",
    "Teacher",
    "Teapot",
    "attacks",
    "audit",
    "evaluate",
    "evaluate_robustness",
    "inversion",
    "learners",
    "load_dataset",
    "load_encoder",
    "mix_pools",
    "nn",
    "ops",
    "pretrain_pool",
    "recover_images",
    "sweep_eps",
    "use_backend",
]
