"""Small data and settings that let whole methods run in a second."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from PIL import Image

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
    usual = {"val": data.val, "device": "cpu"}
    return KINDS[name](*source, **usual | arguments, config=config)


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


def photo(seed=0, width=64, height=48):
    coarse = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    pixels = F.interpolate(coarse, (height, width), mode="bilinear")[0]
    return Image.fromarray((255 * pixels).byte().permute(1, 2, 0).numpy())


def write_photos(folder, images, names):
    """(N, 3, H, W) images as the files of these names under `folder`."""
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(folder / name)
    return folder


def write_class_folders(folder, data):
    images, labels = zip(*data, strict=True)
    return write_photos(folder, images, [f"{label}/{i}.png" for i, label in enumerate(labels)])


def clusters(counts, seed, noise=0.6, first=0):
    """Noisy copies of one 8x8 picture for each class from `first` on, and their labels."""
    centres = torch.rand(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = first + torch.repeat_interleave(torch.tensor(counts))
    own = torch.rand(len(labels), 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return (1 - noise) * centres[labels] + noise * own, labels


@rx.register
class ToyModels(rx.TeacherSource):
    """Published models that need no download: "toy:8" is a random network of that width."""

    name = "toy"

    def published(self, model):
        def build():
            width, layers = int(model), []
            for channels in 3, width, width:
                block = torch.nn.Conv2d(channels, width, 3, padding=1), torch.nn.BatchNorm2d(width)
                layers.append(torch.nn.Sequential(*block, torch.nn.ReLU()))
            pool = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()
            return torch.nn.Sequential(*layers, *pool, torch.nn.Linear(4 * width, 3))

        return build, {"input_size": 16, "mean": 0.5, "std": 0.25}


def prepared(method):
    method.prepare()
    return method


def before_the_last_step(method):
    """A distillation drops its training set when it ends."""
    while prepared(method).steps_done + 1 < method.total_steps:
        method.step()
    return method
