"""Small data and settings that let whole methods run in a second."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import rdfml_ext as rx

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def shapes(classes=60, per_class=24, size=16, seed=0):
    """Each class is a coarse grey pattern, under random colours that an encoder must ignore."""
    rng = torch.Generator().manual_seed(seed)
    patterns = F.interpolate(torch.randn(classes, 1, 4, 4, generator=rng), size, mode="bilinear")
    images = patterns.repeat_interleave(per_class, 0)
    shifts = torch.randint(-1, 2, (len(images), 2), generator=rng).tolist()
    images = torch.stack([x.roll(shift, (1, 2)) for x, shift in zip(images, shifts, strict=True)])
    tints = torch.randn(len(images), 3, 2, 2, generator=rng)
    images = images + 2.5 * F.interpolate(tints - tints.mean(1, True), size, mode="bilinear")
    labels = [f"class {i:02}" for i in range(classes) for _ in range(per_class)]
    return rx.ImageSet((255 * images.sigmoid()).byte(), labels)


_ALL = {"validate_every": 3, "encoder.width": 8, "encoder.input_size": 16}
_RECOVERY = {"recovery.images.steps": 2, "recovery.per_class": 4}
TINY = {
    "teapot": {
        **_ALL,
        **_RECOVERY,
        "steps": 9,
        "teachers_per_step": 2,
        "opening_tasks": 2,
        "check_every": 1,
        "patience": 1,
    },
    "distill": {
        **_ALL,
        **_RECOVERY,
        "steps": 8,
        "min_tasks": 1,
        "tasks_per_step": 2,
        "anchors": 32,
        "rounds": 2,
        "images_per_round": 16,
        "labellers_per_round": 3,
        "batch": 8,
        "encoder.projection": 8,
    },
    "resistance": {
        **_ALL,
        "steps": 6,
        "ways": 4,
        "attack": "pgd",
        "attack_steps": 1,
        "redistribute_every": 2,
    },
    "purer": {
        **_ALL,
        "steps": 8,
        "teachers": 2,
        "episodes": 2,
        "curriculum_from": 1,
        "patience": 1,
        "reseat_every": 3,
    },
    "dro": {"steps": 6, "validate_every": 3, "teachers_per_step": 2, "learner.steps": 1},
    "frozen": {},
    "average": {"learner.steps": 1},
    "random": {**_ALL, "learner.steps": 1},
}
# Until its hyper-network has learnt, DRO's encoder is at chance, and all its rewards are equal.
LEARNT_DRO = {
    "steps": 120,
    "validate_every": 120,
    "reward_every": 40,
    "optimisation.lr": 0.02,
    "learner.steps": 10,
}
KINDS = {
    m.name: m
    for m in (
        rx.Teapot,
        rx.PoolDistillation,
        rx.Resistance,
        rx.Purer,
        rx.Dro,
        rx.Average,
        rx.Random,
        rx.FrozenFeatures,
    )
}


def tiny(name, pool, data, changes=None, **arguments):
    config = KINDS[name].presets["fast"].replace({**TINY[name], **(changes or {})})
    source = {"resistance": [data.train], "random": []}.get(name, [pool])
    return KINDS[name](*source, **{"val": data.val, "device": "cpu", **arguments}, config=config)


def flags(name, **changes):
    """The same settings for the command line."""
    return [f"--set={key}={value}" for key, value in {**TINY[name], **changes}.items()]


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def snapshot(model):
    """All that a borrower of a model must leave as it was."""
    return (
        [module.training for module in model.modules()],
        [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()],
        [
            (p.requires_grad, p.device, p.stride(), p.grad is None or p.grad.tolist())
            for p in model.parameters()
        ],
        {key: tensor.tolist() for key, tensor in model.state_dict().items()},
    )
