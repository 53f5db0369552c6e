import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import same_weights, tiny

import rdfml_ext as rx
from rdfml_ext.methods.resistance import adversaries
from rdfml_ext.methods.resistance import method as resistance
from rdfml_ext.methods.resistance.perturbations import GlobalPerturbations
from rdfml_ext.methods.resistance.unifiers import harmonise
from rdfml_ext.methods.robustness import robust_accuracy


@pytest.fixture
def make(data):
    def prepared(**changes):
        method = tiny("resistance", None, data, {"precision": "float32", **changes}, val=None)
        method.prepare()
        return method

    return prepared


@pytest.mark.parametrize(
    ("name", "support_too"), [("similarity", False), ("concept", False), ("concept", True)]
)
def test_each_learners_loss(name, support_too, make):
    method = make(concept_sees_support=support_too)
    episode, encoder, shots = (
        method._draw_episode(),
        method.encoders[name].train(),
        method.config.shots,
    )
    learner = method.learners[name]
    solved = learner.solve(episode, lambda objective, clean, *_: clean.flip(-1), None)

    def embed(images):
        return method.config.embedding_length * encoder(images.flatten(0, 1))

    seen = episode.images if support_too else episode.images[:, shots:]
    if name == "concept":
        classify, features, labels = (
            learner.head,
            embed(seen),
            episode.classes,
        )
    else:
        embedded = embed(episode.images).unflatten(0, (4, -1))
        features, labels = embedded[:, shots:].flatten(0, 1), torch.arange(4)

        def classify(x):
            return -method.config.logit_scale * torch.cdist(x, embedded[:, :shots].mean(1)).square()

    p, q = classify(features).softmax(1), classify(embed(seen.flip(-1))).softmax(1)
    natural = F.nll_loss(p.log(), labels.repeat_interleave(seen.shape[1]))
    robust = (p * (p / q).log()).sum(1).mean()
    torch.testing.assert_close(solved.divergence, robust)
    total = natural + method.config.robust_weight * robust
    torch.testing.assert_close(method.episode_loss(solved), total)


def test_co_distillation_averages_weights_and_running_statistics(make):
    method = make(beta=0.9, gamma=0.25, redistribute=False)
    assert all(same_weights(method.encoder, own) for own in method.encoders.values())
    before = copy.deepcopy(method.encoder.state_dict())
    method.step()
    s, c = (own.state_dict() for own in method.encoders.values())
    for key, u in method.encoder.state_dict().items():
        if u.is_floating_point():
            torch.testing.assert_close(u, 0.9 * before[key] + 0.1 * (0.25 * s[key] + 0.75 * c[key]))


def test_the_average_starts_at_t_from_the_learners_mixture(make):
    method = make(steps=4, unify_from=0.5, beta=0.9, redistribute=False)
    expected = None
    for step in range(4):
        method.step()
        s, c = (next(own.parameters()) for own in method.encoders.values())
        expected = (s + c) / 2 if step < 2 else 0.9 * expected + 0.1 * (s + c) / 2
        torch.testing.assert_close(next(method.encoder.parameters()), expected)


def test_the_paper_preset_unifies_at_epoch_40_and_is_scored_with_a_logistic_head(data):
    method = rx.Resistance(data.train, config="paper", device="cpu")
    method.prepare()
    assert method.config.unify_from * method.config.steps == 40 * 512
    assert method.encoder.learner["name"] == "logistic"


@pytest.mark.parametrize(("enabled", "expected"), [(True, [6, 8]), (False, [])])
def test_redistribution_comes_every_m_steps_from_t(enabled, expected, make):
    method, equal_at = make(steps=9, redistribute_from=0.5, redistribute=enabled), []
    while not method.finished:
        method.step()
        if all(same_weights(method.encoder, own) for own in method.encoders.values()):
            equal_at.append(method.steps_done)
    assert equal_at == expected


def test_harmonisation_slows_the_more_robust_learner():
    assert harmonise(1, math.e**2, 0.5) == pytest.approx(1 - math.tanh(1))
    assert harmonise(3, 1, 0.5) == harmonise(0, 0, 0.5) == 1


@pytest.mark.parametrize(
    ("enabled", "factor"), [(True, 1 - math.tanh(0.5 * math.log(4))), (False, 1)]
)
def test_harmonisation_reaches_the_learning_rate(enabled, factor, make):
    method = make(harmonise=enabled)
    for learner, kl in zip(method.learners.values(), (4.0, 1.0), strict=True):
        learner.solve = lambda *a, f=learner.solve, x=kl: f(*a)._replace(divergence=torch.tensor(x))
    method.step()
    rates = {
        name: update.optimizer.param_groups[0]["lr"] for name, update in method.updates.items()
    }
    assert rates["concept"] / rates["similarity"] == pytest.approx(factor)


def test_a_global_perturbation_ascends_the_summed_distance_from_the_class_mean():
    encoders = [nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.Tanh()) for _ in range(3)]
    images, classes = 0.2 + 0.6 * torch.rand(2, 4, 3, 2, 2), torch.tensor([3, 1])
    perturbations = GlobalPerturbations(4, 2, torch.device("cpu"))
    start = perturbations.deltas.uniform_(-0.1, 0.1).clone().requires_grad_()
    pairs = [(f, own, start[c]) for f in encoders for own, c in zip(images, classes, strict=True)]
    sum((f(own + delta) - f(own).mean(0)).square().sum() for f, own, delta in pairs).backward()
    perturbations.advance(encoders, images, classes, 0.05, 0.1)
    torch.testing.assert_close(
        perturbations.deltas, (start + 0.05 * start.grad.sign()).clamp(-0.1, 0.1)
    )


def test_global_perturbations_start_pgd_and_are_off_for_single_steps(make, monkeypatch):
    offsets = []
    monkeypatch.setattr(
        adversaries, "ascend", lambda _, start, clean, **__: offsets.append(start - clean) or clean
    )
    for enabled in (True, False):
        make(global_perturbation=enabled).step()
    shared = [torch.allclose(offset[0], offset[1], atol=1e-6) for offset in offsets]
    assert shared == [True, True, False, False]
    assert make(attack="rs-fgsm").perturbations is None


@pytest.mark.parametrize(
    "changes",
    [
        {"unify": "prediction-ensemble"},
        {"unify": "feature-ensemble"},
        {"unify": "feature-distillation"},
        {"learners": "similarity", "attack": "n-fgsm"},
        {"learners": "concept", "attack": "none"},
        {"encoder.arch": "resnet12", "attack_loss": "kl", "steps": 2},
    ],
    ids=str,
)
def test_every_variant_trains_what_it_saves(changes, make, tmp_path):
    method, images = make(**changes), torch.rand(2, 3, 16, 16)
    untrained = copy.deepcopy(method.encoder).eval()(images)
    trained = method.fit(tmp_path)(images)
    assert not torch.allclose(trained, untrained)
    assert torch.equal(rx.load_encoder(tmp_path)(images), trained)


def test_the_default_attack_ascends_the_loss_of_the_true_labels(make):
    method, objectives = make(), []

    def adversary(objective, clean, *_):
        objectives.append(objective(clean))
        return clean

    solved = method.learners["concept"].solve(method._draw_episode(), adversary, None)
    torch.testing.assert_close(objectives, [F.cross_entropy(solved.logits, solved.labels)])


@pytest.mark.filterwarnings("ignore:catastrophic")
def test_adversarial_training_gives_robustness(make, data):
    changes = {
        "steps": 200,
        "ways": 12,
        "flip": False,
        "eps": 0.06,
        "encoder.width": 16,
        "validate_every": 200,
    }
    encoders = (make(**changes, attack=attack).fit() for attack in ("none", "rs-fgsm"))
    natural, robust = (
        rx.evaluate_robustness(e, data.test, attacks="cw", eps=0.06, episodes=8).worst.mean
        for e in encoders
    )
    assert robust > natural + 5


@pytest.mark.parametrize("attack", ["pgd", "rs-fgsm"])
def test_the_attack_starts_late_and_its_radius_rises(attack, make):
    method = make(
        steps=8, attack_from=0.25, eps_ramp=0.5, eps=0.04, step_size=0.08, attack=attack,
        learners="concept",
    )  # fmt: skip
    learner, radii = method.learners["concept"], []

    def solve(episode, adversary, rng, own=learner.solve):
        grey = torch.full((4, 3, 16, 16), 0.5)
        moved = grey if adversary is None else adversary(torch.sum, grey, None, rng)
        radii.append((moved - grey).max().item())
        return own(episode, adversary, rng)

    learner.solve = solve
    method.fit()
    assert radii == pytest.approx([0, 0, 0.01, 0.02, 0.03, 0.04, 0.04, 0.04], abs=1e-6)


@pytest.mark.parametrize("learners", ["both", "similarity"])
def test_images_grow_in_training_and_the_encoder_keeps_its_own_size(learners, make):
    network = {"encoder.arch": "smooth-resnet12", "encoder.width": 2, "encoder.input_size": 24}
    method = make(**network, steps=4, scales=(0.1, 0.85), learners=learners, attack_steps=1)
    seen = set()
    for encoder in {method.encoder, *method.encoders.values()}:
        encoder.preprocess.register_forward_hook(
            lambda _, __, out: seen.add((method.steps_done, out.shape[-1]))
        )
    while not method.finished:
        method.step()
    method.encoder(torch.rand(2, 3, 32, 32))
    assert seen == {(0, 16), (1, 16), (2, 20), (3, 20), (4, 24)}


@pytest.mark.parametrize("projection", [None, 8])
def test_scales_that_the_backbone_cannot_take_are_refused(projection, make):
    encoder = {"encoder.input_size": 32, "encoder.projection": projection}
    with pytest.raises(rx.InputError, match="backbone that takes any size"):
        make(**encoder, scales=[0.5, 1]).step()


def test_the_resnet12_preset_trains_and_opens(data, tmp_path):
    config = rx.Resistance.preset("resnet12", steps=4, ways=2, shots=1, queries=1)
    encoder = rx.Resistance(data.train, config=config, device="cpu").fit(tmp_path)
    images = torch.rand(2, 3, 32, 32)
    assert sum(getattr(m, "kernel_size", 0) == (3, 3) for m in encoder.modules()) == 12
    assert torch.equal(rx.load_encoder(tmp_path)(images), encoder(images))


def test_catastrophic_overfitting_gives_a_warning(data):
    class Overfitted(nn.Module):
        """Blind to a step of exactly eps from an 8-bit image, and fragile to smaller ones."""

        def forward(self, x):
            offset = 255 * x - (255 * x).round().detach()
            blind = offset.abs().flatten(1).median(1).values > 0.39
            return (x - x.mean((2, 3), keepdim=True) + offset * ~blind.view(-1, 1, 1, 1)).flatten(1)

    with pytest.warns(UserWarning, match="catastrophic overfitting"):
        robust_accuracy(Overfitted(), data.val, 0.4 / 255, single_step=True)


def test_classes_in_both_training_and_validation_are_refused(data):
    with pytest.raises(rx.InputError, match="in both train and val"):
        rx.Resistance(data.train, val=data.train).prepare()


def test_images_recovered_from_a_pool_follow_flip_and_the_pool_is_recorded(pool, monkeypatch):
    asked, recover = [], resistance.recover_images

    def briefly(pool, recovery, **settings):
        asked.append((recovery.flip, settings["precision"]))
        return recover(pool, rx.inversion.Recovery(rx.inversion.PyramidImages(1)), **settings)

    monkeypatch.setattr(resistance, "recover_images", briefly)
    config = rx.Resistance.preset(flip=False, precision="float32").replace(
        {"encoder.input_size": 16}
    )
    (method := rx.Resistance(pool, config=config)).prepare()
    assert method.describe()["pool"] == pool.describe()
    assert asked == [(False, "float32")]


def test_a_step_past_the_end_changes_no_weight(make):
    method = make(learners="similarity", attack="none")
    before = copy.deepcopy(list(method.fit().parameters()))
    method.step()
    assert all(map(torch.equal, before, method.encoder.parameters()))
