import contextlib

import pytest
import torch
from torch import nn
from toys import snapshot

import rdfml_ext as rx
from rdfml_ext.attacks import CW, PGD, AutoAttack
from rdfml_ext.attacks.steps import n_fgsm, random_start_fgsm


@pytest.fixture
def no_square_attack(monkeypatch):
    """It makes 5,000 queries."""
    monkeypatch.setattr("pyautoattack.square.SquareAttack.perturb", lambda _, x, y: x)


def linear_problem(classes, count=200):
    """Images stay clear of the bounds, so the distance to the boundary has a closed form."""
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(48, classes)),
        0.3 + 0.4 * torch.rand(count, 3, 4, 4),
    )
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    return model, images, model(images).argmax(1)


@pytest.mark.parametrize("kind", [PGD, CW])
@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.015, 1), ("l2", 0.08, 2)])
@pytest.mark.parametrize("confidence", [1, 1e5])
def test_on_a_linear_model_attacks_match_the_closed_form(kind, norm, eps, dual, confidence, device):
    model, images, labels = (part.to(device) for part in linear_problem(2))
    for parameter in model.parameters():
        parameter.data *= confidence
    distance = model(images).diff().abs()[:, 0] / model[1].weight.diff(dim=0).norm(dual)
    adversarial, success = kind(eps, norm, steps=40)(model, images, labels)
    clear = (distance / eps - 1).abs() > 0.01
    assert 0.2 < success.float().mean() < 0.8
    assert torch.equal(success[clear], (distance < eps)[clear])
    assert torch.equal(model(adversarial).argmax(1) != labels, success)
    assert (adversarial - images).flatten(1).norm(
        torch.inf if norm == "linf" else 2, 1
    ).max() <= eps * 1.0001


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.usefixtures("no_square_attack")
def test_autoattack_breaks_exactly_what_can_be_broken(norm):
    model, images, labels = linear_problem(5, 12)
    logits, weight, eps = model(images), model[1].weight, 0.008 if norm == "linf" else 0.045
    gaps = (weight[labels, None] - weight).norm(1 if norm == "linf" else 2, -1)
    distance = ((logits.amax(1, keepdim=True) - logits) / gaps).nan_to_num(torch.inf).amin(1)
    state = torch.get_rng_state()
    success = AutoAttack(eps, norm)(model, images, labels).success
    assert 0 < success.sum() < 12
    assert torch.equal(success, distance < eps)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("no_square_attack")
def test_autoattack_takes_channels_last_images_and_gradients():
    model = rx.nn.Conv4(8, 4, input_size=16).eval()
    images = torch.rand(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    assert not AutoAttack(1e-6)(model, images, model(images).argmax(1)).success.any()


def test_autoattack_refuses_few_classes_by_name():
    with pytest.raises(rx.InputError, match="DLR loss needs 4"):
        AutoAttack()(*linear_problem(3))


def test_restarts_only_add_successes():
    problem = linear_problem(5)
    once, often = (PGD(0.02, steps=1, step_size=1e-3, restarts=n)(*problem).success for n in (1, 8))
    assert (often >= once).all()
    assert often.sum() > once.sum()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_an_attack_works_in_any_mode_and_leaves_the_model_alone(mode):
    model = rx.nn.Conv4(8, 3, input_size=16)
    model(torch.rand(4, 3, 16, 16)).sum().backward()
    model.features[1].eval()
    before = snapshot(model)
    with mode():
        images = torch.rand(6, 3, 16, 16)
        classifier = rx.FewShotClassifier(model).fit(images, range(6))
        assert PGD(0.5)(classifier, images, torch.arange(6)).success.all()
    assert snapshot(model) == before


def test_mistakes_of_scale_are_named():
    model, images, labels = linear_problem(2)
    with pytest.raises(rx.InputError, match="did you mean 8/255"):
        PGD(8)
    for wrong in (255 * images, images - 0.5):
        with pytest.raises(rx.InputError, match=r"must lie in \[0, 1\]"):
            PGD()(model, wrong, labels)
    assert PGD()(model, images.fill_(1 + 1e-6), labels).adversarial.max() == 1


def test_single_steps_keep_to_their_own_bounds():
    clean, rng = torch.full((50, 20), 0.5), torch.Generator().manual_seed(0)
    projected, free = (
        step(torch.sum, clean, 0.1, rng) - clean for step in (random_start_fgsm, n_fgsm)
    )
    assert [*projected.aminmax()] == pytest.approx([0.025, 0.1], abs=2e-3)
    assert [*free.aminmax()] == pytest.approx([-0.1, 0.3], abs=2e-3)
