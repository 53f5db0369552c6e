import contextlib
import copy
import types

import pytest
import torch
import torch.nn.functional as F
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


@pytest.mark.parametrize("kind", [PGD, CW])
def test_a_targeted_attack_reaches_its_target(kind):
    model, images, labels = linear_problem(5)
    target = (labels + 2) % 5
    for eps, least, most in (0.02, 0.01, 0.6), (0.3, 1, 1):
        adversarial, success = kind(eps)(model, images, labels, target=target)
        assert torch.equal(model(adversarial).argmax(1) == target, success)
        assert least <= success.float().mean() <= most
    assert (model(kind(0.3).perturb(model, images, labels, target=3)).argmax(1) == 3).all()


@pytest.mark.usefixtures("no_square_attack")
@pytest.mark.parametrize(("kind", "norm"), [(PGD, "linf"), (PGD, "l2"), (AutoAttack, "linf")])
def test_an_attack_in_normalised_space_breaks_the_same_images(kind, norm):
    model, images, labels = linear_problem(4, 12 if kind is AutoAttack else 200)
    mean, std = 0.2 + torch.rand(2, 3, 1, 1)
    eps = 0.008 if norm == "linf" else 0.045
    attack = kind(eps / std, norm, bounds=(-mean / std, (1 - mean) / std))
    found = attack(lambda x: model(x * std + mean), (images - mean) / std, labels)
    assert torch.equal(found.success, kind(eps, norm)(model, images, labels).success)
    assert 0 < found.success.sum() < len(images)
    assert (found.adversarial * std + mean - images).abs().max() <= eps * 1.001


def test_bounds_and_a_radius_for_each_image():
    model, images, labels = linear_problem(3)
    eps = 80.0 * (torch.arange(200) % 2).view(-1, 1, 1, 1)
    for bounds in (0, 255), None:
        success = PGD(eps, bounds=bounds)(lambda x: model(x / 255), 255 * images, labels).success
        assert success.tolist() == [False, True] * 100
    with pytest.raises(rx.InputError, match=r"must lie in \[-1, 1\]"):
        PGD(bounds=(-1, 1))(model, 4 * images, labels)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pack",
    [
        lambda features, logits: (features, logits),
        lambda features, logits: [logits, features],
        lambda features, logits: {"embedding": features, "logits": logits},
        lambda features, logits: types.SimpleNamespace(logits=logits),
    ],
)
def test_logits_are_found_in_any_output(pack):
    model, images, labels = linear_problem(5)
    expected = PGD(0.01)(model, images, labels).success
    model.forward = lambda x: pack(features := model[0](x), model[1](features))
    assert torch.equal(PGD(0.01)(model, images, labels).success, expected)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)], ids=str)
def test_one_logit_is_two_classes(shape):
    model, images, labels = linear_problem(2)
    found = PGD(0.015)(lambda x: model(x).diff().view(shape), images, labels).success
    assert torch.equal(found, PGD(0.015)(model, images, labels).success)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("linf", 5 / 255), ("l2", 0.06)])
def test_16_bit_attacks_stay_within_eps_and_are_nearly_as_strong(norm, eps, dtype):
    model, images, _ = linear_problem(2, 400)
    model, images = model.to(dtype), images.to(dtype)
    labels, attack = model(images).argmax(1), PGD(eps, norm)
    adversarial, success = attack(model, images, labels)
    for found in adversarial, attack.perturb(model, images, labels):
        assert found.dtype == dtype
        offsets = (found.double() - images.double()).flatten(1)
        assert offsets.norm(2 if norm == "l2" else torch.inf, 1).max() <= eps * 1.00001
    assert success.sum() >= 0.85 * attack(model.float(), images.float(), labels).success.sum() > 20


def test_perturb_takes_every_step_in_the_models_own_mode_and_leaves_it_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), *linear_problem(3)[0])
    images, modes = torch.rand(6, 3, 4, 4), []
    logits, plain = model(images), copy.deepcopy(model)
    model.register_forward_pre_hook(lambda m, inputs: modes.append((m.training, len(inputs[0]))))
    before, start = snapshot(model), images + 0.01 * torch.randn(images.shape)

    def kl(attacked, clean):
        return F.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)

    found = PGD(0.1, steps=3, step_size=0.04, loss_fn=kl).perturb(
        model, images, logits, start=start
    )
    for _ in range(3):
        [grad] = torch.autograd.grad(kl(plain(start.requires_grad_()), logits).sum(), start)
        start = (start + 0.04 * grad.sign()).clamp(images - 0.1, images + 0.1).clamp(0, 1).detach()
    torch.testing.assert_close(found, start)
    assert modes == [(True, 6)] * 3
    assert snapshot(model) == before
    assert not found.requires_grad
    logits.sum().backward()  # The caller's graph is intact.


def test_perturb_starts_afresh_each_time_unless_it_is_seeded():
    problem, attack = linear_problem(3), PGD(0.1, steps=1, step_size=0.01)
    assert not torch.equal(attack.perturb(*problem), attack.perturb(*problem))
    assert torch.equal(attack.perturb(*problem, seed=1), attack.perturb(*problem, seed=1))
