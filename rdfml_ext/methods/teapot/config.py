"""TEAPOT's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.settings import Count, Several, Share, Size
from rdfml_ext.defence.selection import RosyRules
from rdfml_ext.inversion import GeneratorImages, PyramidImages, Recovery
from rdfml_ext.learners import Anil, Learner, Maml, ProtoNet
from rdfml_ext.methods.episodic import check_trainable
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.training import Config, Optimisation

# Replay learns the images' labels, so it gains more from careful images than from many.
_PYRAMID = PyramidImages(steps=40, lr=0.2, betas=(0.5, 0.99))
# Under the published rules, the policy soon settles on one teacher, and not always a good one.
_STEADY_ROSY = RosyRules(baseline="previous", smooth=True, lr=0.005)


@dataclass(frozen=True, kw_only=True)
class TeapotConfig(Config):
    """TEAPOT's settings. The defaults are the `fast` preset.

    Attributes:
        learner: How the encoder adapts to a task.
        recover_once: Whether each teacher's task is recovered once, and used again at every later
            pick. The paper recovers a new one each time.
        teachers_per_step: Tasks recovered in one teacher-guided step.
        opening_tasks, opening_every: Until `opening_tasks` are recovered, new tasks come every
            `opening_every` steps.
        check_every, patience: After that, validation runs every `check_every` steps, and new tasks
            come after `patience` checks without a gain; with no validation data, as if none gained.
        plateau_restarts: Whether a gain is one on the best score since the latest new tasks, and
            not on the best of the whole run.
        task_budget: No more tasks are recovered than this.
        memory_tasks: The bank's capacity.
        replay_tasks, ways, shots, queries: The shape of a replay step.
        together: Replayed classes come in groups of this many from one teacher. Recovered images
            bear their teacher's style, which would otherwise be enough to tell classes apart.
        mix: The share of replayed tasks whose features are mixed with another's.
        blend: The share of replayed images that are blended with one from another task.
        fade: The most by which replayed images lose colour, which recovery exaggerates.
        interpolate: Draw replayed classes across stored tasks; otherwise replay whole tasks.
        teacher_guided: Learn new tasks from the teacher's predictions; otherwise from hard labels.
        guidance, temperature: If so, this share of a replay's loss is the divergence from its small
            teachers' predictions on all of its queries, which `temperature` softens.
        support_apart: Whether a task's support images come from a run of recovery of their own, and
            stay apart from its queries in replay.
        soft_support: Whether the learner also adapts to the teacher's predictions on a new task's
            support images, in place of their classes.
        crop_new: Whether new tasks' images are shifted, over black, and mirrored.
        shift_replayed: Whether replayed images are shifted, over their reflection, and mirrored.
        rosy: How ROSY draws teachers and is rewarded, if it is used.

    Example:
        >>> rx.TeapotConfig().replace(memory_tasks=20).memory_tasks
        20
    """

    steps: Count = 3000
    encoder: EncoderSpec = field(default_factory=lambda: EncoderSpec(normalize=True, centre=True))
    learner: Learner = field(default_factory=lambda: ProtoNet(scale=20.0))
    optimisation: Optimisation = field(default_factory=lambda: Optimisation(lr=0.003))
    recovery: Recovery = field(default_factory=lambda: Recovery(_PYRAMID, per_class=12))
    recover_once: bool = False
    teachers_per_step: Size = 4
    opening_tasks: Count = 100
    opening_every: Count = 8
    check_every: Count = 40
    patience: Count = 10
    task_budget: Count = 120
    memory_tasks: Count = 2000
    replay_tasks: Size = 2
    ways: Several = 15
    together: Size = 5
    shots: Size = 2
    queries: Size = 2
    mix: Share = 0.0
    blend: Share = 1.0
    fade: Share = 0.15  # Teachers judge by colour too, so guided images keep most of theirs.
    interpolate: bool = True
    teacher_guided: bool = True
    plateau_restarts: bool = False
    support_apart: bool = False
    soft_support: bool = False
    crop_new: bool = False
    shift_replayed: bool = True
    rosy: RosyRules = _STEADY_ROSY
    guidance: Share = 0.85
    temperature: Annotated[float, Meta(ge=1e-3, le=1e6)] = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_trainable(self.learner)
        if self.shots + self.queries > self.recovery.per_class:
            raise InputError(
                f"shots + queries is {self.shots + self.queries}, "
                f"but recovery.per_class is only {self.recovery.per_class}"
            )


PAPER = TeapotConfig(
    defend=False,
    steps=60_000,
    guidance=0.0,
    mix=0.5,
    encoder=EncoderSpec(),
    learner=ProtoNet(),
    optimisation=Optimisation("adam", 1e-3, warm_up=None),
    precision="float32",
    recovery=Recovery(GeneratorImages()),
    support_apart=True,
    opening_tasks=4,
    check_every=1,
    plateau_restarts=True,
    task_budget=240_000,
    memory_tasks=20,
    replay_tasks=4,
    ways=5,
    together=1,
    shots=5,
    queries=15,
    blend=0.0,
    fade=0.0,
    crop_new=True,
    shift_replayed=False,
    rosy=RosyRules(distinct=True, baseline="mean", every=4, fresh_tasks=4),
)
# On unit embeddings, one large step makes a linear head much like the nearest class mean. A second
# of that size would overshoot.
FOR_LEARNER: dict[tuple[str, str], dict[str, Any]] = {
    ("fast", "protonet"): {},
    ("fast", "anil"): {
        "learner": Anil(450.0, train_steps=1, test_steps=1),
        "encoder.task_ways": 15,
    },
    ("fast", "maml"): {
        "learner": Maml(0.005, train_steps=2, test_steps=3, first_order=True, head_lr=300.0),
        "encoder.task_ways": 15,
        "steps": 1500,
    },
    ("paper", "protonet"): {},
    ("paper", "anil"): {"learner": Anil(), "encoder.task_ways": 5, "soft_support": True},
    ("paper", "maml"): {"learner": Maml(), "encoder.task_ways": 5, "soft_support": True},
}
