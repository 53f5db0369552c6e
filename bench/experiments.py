"""The accuracy experiments: for each suite, its named rows."""

from collections.abc import Callable
from typing import Any

import teapot_paper
from adversarial_querying import AdversarialQuerying
from lab import Experiment, Lab, as_black_box, on_images, on_pool

import rdfml_ext as rx

RESNET, MOBILENET = "timm:resnet18.a1_in1k", "timm:mobilenetv3_small_100.lamb_in1k"
EPS = 8 / 255
_TUNED = {"episodes": 100}  # for learners that tune the encoder on each
_BRIEFLY_ATTACKED = {"eps": EPS / 2, "attack_episodes": 40, "confirmed": False}
_DISTIL, _RESISTANCE = rx.PoolDistillation.preset, rx.Resistance.preset


def _random(lab: Lab, seed: int) -> Any:
    return lab.method(rx.Random, seed=seed)


def _from_answers(lab: Lab, seed: int) -> Any:
    return lab.method(rx.PoolDistillation, rx.ModelPool(map(as_black_box, lab.pool)), seed=seed)


def _from_resnet(
    kind: Any, config: Any, images: bool = False, **more: Any
) -> Callable[[Lab, int], Any]:
    """With `images`, it also gets those of the training classes, whose labels are not read."""

    def build(lab: Lab, seed: int) -> Any:
        pool, given = rx.ModelPool([rx.Teacher.from_name(RESNET)]), {"images": lab.data.train}
        return lab.method(kind, pool, config=config, seed=seed, **more, **given if images else {})

    return build


def _traded(lab: Lab, seed: int) -> Any:
    """The `resnet12` preset's learners, trained a little further with robustness weighing more."""
    config = _RESISTANCE("resnet12")
    first = lab.method(rx.Resistance, lab.data.train, config=config, seed=seed)
    first.fit(lab.scratch / f"resnet12-{seed}", resume=True)
    further = {"steps": 1200, "robust_weight": 24.0, "optimisation.lr": 0.003}
    config = config.replace(further, attack_from=0.0, eps_ramp=0.0, scales=(1.0,))
    method = lab.method(rx.Resistance, lab.data.train, config=config, seed=seed)
    method.prepare()
    method.encoder.load_state_dict(first.encoder.state_dict())
    for name, learner in method.learners.items():
        learner.trained.load_state_dict(first.learners[name].trained.state_dict())
    return method


SUITES: dict[str, dict[str, Experiment]] = {
    "main": {
        "distillation": Experiment(on_pool(rx.PoolDistillation)),
        "distillation, long": Experiment(on_pool(rx.PoolDistillation, _DISTIL(long=True))),
        "distillation from answers alone": Experiment(_from_answers),
        "frozen features": Experiment(on_pool(rx.FrozenFeatures)),
        "TEAPOT": Experiment(on_pool(rx.Teapot), seeds=3),
        "PURER": Experiment(on_pool(rx.Purer)),
        "DRO": Experiment(on_pool(rx.Dro), scoring=_TUNED),
        "AVERAGE": Experiment(on_pool(rx.Average), scoring=_TUNED),
        "RANDOM": Experiment(_random, scoring=_TUNED),
    },
    "long": teapot_paper.LONG,
    "paper-to-fast": teapot_paper.PAPER_TO_FAST,
    "poison": teapot_paper.POISON,
    "robust": {
        "RESISTANCE": Experiment(on_images(rx.Resistance), eps=EPS),
        "RESISTANCE, resnet12": Experiment(
            on_images(rx.Resistance, _RESISTANCE("resnet12")), eps=EPS
        ),
        "RESISTANCE, traded": Experiment(_traded, eps=EPS, confirmed=False),
        "robust distillation": Experiment(
            on_pool(rx.PoolDistillation, _DISTIL(robust=True)), eps=EPS
        ),
        "Adversarial Querying": Experiment(on_images(AdversarialQuerying), eps=EPS),
    },
    "published": {
        "frozen": Experiment(
            _from_resnet(rx.FrozenFeatures, rx.FrozenConfig(max_macs=120e6)), **_BRIEFLY_ATTACKED
        ),
        "distilled": Experiment(_from_resnet(rx.PoolDistillation, _DISTIL(long=True), True)),
        "distilled into MobileNetV3": Experiment(
            _from_resnet(
                rx.PoolDistillation, _DISTIL(published=True, max_macs=15e6), True, student=MOBILENET
            )
        ),
        "hardened": Experiment(
            _from_resnet(
                rx.PoolDistillation,
                _DISTIL(published=True, robust=True, max_macs=120e6, eps=EPS / 2),
                True,
                student=RESNET,
            ),
            **_BRIEFLY_ATTACKED,
        ),
    },
}
