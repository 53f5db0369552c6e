"""RESISTANCE's settings."""

from dataclasses import dataclass, field
from typing import Literal

from rdfml_ext._support.errors import check_range
from rdfml_ext.attacks.base import check_eps
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.training import Config
from rdfml_ext.training.optimisation import Optimisation


@dataclass(frozen=True)
class ResistanceConfig(Config):
    """The defaults are the `fast` preset. A step is one episode.

    Attributes:
        ways: An episode has fewer if the data has fewer classes.
        logit_scale: Multiplies the similarity learner's logits.
        learners: Train both, or one alone as a baseline.
        unify: How two learners become one encoder. Only co-distillation acts during training;
            feature distillation adds a quarter as many steps again.
        attack: How training images are attacked; "none" is natural training.
        attack_loss: What the attack ascends: the KL from the clean prediction, or cross-entropy.
        attack_steps, step_size, global_perturbation: For "pgd" alone.
        robust_weight: lambda, the weight of the KL term.
        beta, gamma: The unified encoder's inertia, and the similarity learner's share in it.
        redistribute_from: T, as a share of the run.
        redistribute_every: m.
        tau: The strength of harmonisation.
        concept_sees_support: Give the concept learner support images as well as queries.
    """

    steps: int = 4000
    validate_every: int = 500
    encoder: EncoderSpec = field(default_factory=lambda: EncoderSpec(width=64))
    optimisation: Optimisation = field(default_factory=lambda: Optimisation(weight_decay=0.05))
    ways: int = 16
    shots: int = 2
    queries: int = 3
    logit_scale: float = 0.03
    flip: bool = True
    learners: Literal["both", "similarity", "concept"] = "both"
    unify: Literal[
        "co-distillation", "prediction-ensemble", "feature-ensemble", "feature-distillation"
    ] = "co-distillation"
    attack: Literal["pgd", "rs-fgsm", "n-fgsm", "none"] = "n-fgsm"
    attack_loss: Literal["kl", "cross-entropy"] = "kl"
    eps: float = 8 / 255
    attack_steps: int = 7
    step_size: float = 2 / 255
    global_perturbation: bool = True
    robust_weight: float = 5.0
    beta: float = 0.5
    gamma: float = 0.5
    redistribute: bool = True
    redistribute_from: float = 0.0
    redistribute_every: int = 10
    harmonise: bool = True
    tau: float = 0.5
    concept_sees_support: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_eps(self.eps)
        check_range("ways", self.ways, 2)
        for name in ("beta", "gamma", "redistribute_from", "step_size"):
            check_range(name, getattr(self, name), 0, 1)


PAPER = ResistanceConfig(
    steps=50 * 512,
    validate_every=512,
    optimisation=Optimisation("sgd", 0.1, weight_decay=5e-4, warm_up=0.5),
    ways=5,
    shots=5,
    queries=15,
    attack="pgd",
    attack_loss="kl",
    beta=0.99,
    redistribute_from=40 / 50,
)
