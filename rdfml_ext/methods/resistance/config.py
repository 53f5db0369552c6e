"""RESISTANCE's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from rdfml_ext._support.settings import Count, NonNegative, Positive, Several, Share, Size
from rdfml_ext.attacks.ball import check_eps
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.training import Config
from rdfml_ext.training.optimisation import Optimisation


@dataclass(frozen=True, kw_only=True)
class ResistanceConfig(Config):
    """RESISTANCE's settings. The defaults are the `fast` preset, and a step is one episode.

    Attributes:
        ways, shots, queries: An episode's classes, and its support and query images of each. It has
            fewer classes if the data has.
        flip: Whether mirroring keeps an image's class. Turn it off for text and digits.
        logit_scale: Multiplies the similarity learner's logits.
        learners: Train both, or one alone as a baseline.
        unify: How two learners become one encoder. Only co-distillation acts during training;
            feature distillation adds a quarter as many steps again.
        attack: How training images are attacked; "none" is natural training.
        attack_loss: What the attack ascends: the KL from the clean prediction, or cross-entropy.
        eps: How far an attack may move each pixel.
        attack_steps, step_size: The number and size of the steps of "pgd".
        global_perturbation: Whether "pgd" starts from a perturbation that each class keeps.
        robust_weight: lambda, the weight of the KL term. More trades clean accuracy for attacked.
        beta, gamma: The unified encoder's inertia, and the similarity learner's share in it.
        redistribute: Whether the learners are set back to the unified encoder from time to time.
        redistribute_from, redistribute_every: The paper's T, as a share of the run, and its m.
        harmonise, tau: Whether the more robust learner is slowed down, and how strongly.
        concept_sees_support: Give the concept learner support images as well as queries.
        unify_from: The share of the run after which the running average starts. Until then the
            unified encoder is the learners' plain mixture.
        head: What the finished encoder is scored and used with.
        embedding_length: If the encoder normalises, the learners scale its unit vectors to this
            length. A plain Conv4's embeddings, which `logit_scale` suits, are about 13 long.
        attack_from: The share of the run that is natural training, whose steps cost half as much.
        eps_ramp: The share of the run, after that, over which the radius rises from zero to `eps`.
        scales: The shares of `encoder.input_size` that images are shrunk to, each for an equal part
            of the run. Below one, the backbone must take any size, as "smooth-resnet12" does.

    Example:
        >>> rx.ResistanceConfig().replace(robust_weight=3.0).robust_weight
        3.0
    """

    steps: Count = 5000
    validate_every: Count = 500
    encoder: EncoderSpec = field(
        default_factory=lambda: EncoderSpec("pooled-resnet12", (16, 48, 64, 64), normalize=True)
    )
    optimisation: Optimisation = field(
        default_factory=lambda: Optimisation(lr=0.004, weight_decay=0.3)
    )
    ways: Several = 16
    shots: Size = 2
    queries: Size = 3
    logit_scale: Positive = 0.03
    flip: bool = True
    learners: Literal["both", "similarity", "concept"] = "both"
    unify: Literal[
        "co-distillation", "prediction-ensemble", "feature-ensemble", "feature-distillation"
    ] = "co-distillation"
    attack: Literal["pgd", "rs-fgsm", "n-fgsm", "none"] = "n-fgsm"
    attack_loss: Literal["kl", "cross-entropy"] = "cross-entropy"
    eps: NonNegative = 8 / 255
    attack_steps: Count = 7
    step_size: Share = 2 / 255
    global_perturbation: bool = True
    robust_weight: NonNegative = 6.0
    beta: Share = 0.5
    gamma: Share = 0.5
    redistribute: bool = True
    redistribute_from: Share = 0.0
    redistribute_every: Count = 10
    harmonise: bool = True
    tau: NonNegative = 0.5
    concept_sees_support: bool = False
    unify_from: Share = 0.0
    head: Literal["nearest-mean", "logistic"] = "nearest-mean"
    embedding_length: Positive = 13.0
    attack_from: Share = 0.0
    eps_ramp: Share = 0.0
    scales: Annotated[tuple[Share, ...], Meta(min_length=1, max_length=64)] = (1.0,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_eps(self.eps)


# Over this many steps the default's network does no better than this one on new classes.
RESNET12 = ResistanceConfig().replace(
    {"encoder.arch": "smooth-resnet12", "encoder.width": (32, 64, 96, 128)},
    optimisation=Optimisation(weight_decay=0.05),
    steps=10_000,
    validate_every=1000,
    attack_loss="kl",
    attack_from=0.1,
    eps_ramp=0.15,
    scales=(0.5, 0.75, 1.0, 1.0),
    robust_weight=8.0,
)
PAPER = ResistanceConfig(
    defend=False,
    encoder=EncoderSpec(width=64),
    embedding_length=1.0,
    robust_weight=5.0,
    steps=50 * 512,
    validate_every=512,
    optimisation=Optimisation("sgd", 0.1, weight_decay=5e-4, warm_up=0.5),
    ways=5,
    shots=5,
    queries=15,
    attack="pgd",
    attack_loss="kl",
    beta=0.99,
    unify_from=40 / 50,
    redistribute_from=40 / 50,
    head="logistic",
)
