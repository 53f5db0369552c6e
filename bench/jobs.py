"""The measurements behind docs/results.md. Each is a script and its arguments."""

from typing import NamedTuple


class Job(NamedTuple):
    """A command, to be run in the folder of inputs.

    Attributes:
        timed: It runs alone and on every core. The others take one thread each.
        hours: It takes hours, so its stored figures stand until it is asked for by name.
    """

    command: str
    timed: bool = False
    hours: bool = False


def _suite(name: str, flags: str = "", hours: bool = False) -> Job:
    return Job(f"accuracy.py {name} --data cifar100.npz --pools pools {flags}".strip(), hours=hours)


_PLAIN = "--set encoder.normalize=false --set encoder.centre=false --set learner.scale=1"
_BASELINES = "PURER|DRO|AVERAGE|RANDOM"
JOBS = {
    "networks": Job("networks.py", timed=True),
    "ops": Job("ops.py --op '^(BN loss|prototypes|PGD step)$'", timed=True),
    "defence": Job("defence.py --data cifar100.npz --pools pools --source eurosat"),
    "main": _suite("main", f"--only '^(?!{_BASELINES})'"),
    "baselines": _suite("main", f"--only '{_BASELINES}'"),
    "published": _suite("published"),
    "robust-default": _suite("robust", "--only '^RESISTANCE$'"),
    "robust-distillation": _suite("robust", "--only distillation"),
    "auto-margin": Job("auto_margin.py --data cifar100.npz"),
    "full-supervision": Job("full_supervision.py --data cifar100.npz"),
    **{
        name: Job(
            f"accuracy.py main --data {name} --split own --only '^(distillation|TEAPOT)$|RANDOM'"
            " --seeds 1",
            hours=True,
        )
        for name in ("mini-imagenet", "cub", "flowers")
    },
    "long": _suite("long", hours=True),
    "paper-to-fast": _suite("paper-to-fast", hours=True),
    "paper-to-fast-plain-embeddings": _suite("paper-to-fast", f"--only guided {_PLAIN}", True),
    "poison": _suite("poison", "--only 'no defence|ROSY'", True),
    "robust-resnet12": _suite("robust", "--only resnet12", True),
    "robust-traded": _suite("robust", "--only traded", True),
    "robust-querying": _suite("robust", "--only Querying", True),
}
