import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rdfml_ext as rx
from rdfml_ext.attacks import CW, PGD, AutoMargin

RADII = {"linf": 0.01, "l2": 0.08}


def linear_task(classes, count=60):
    """A linear model, whose breakable images can be worked out, and images that it gets right."""
    images = 0.25 + torch.rand(count, 3, 6, 6) / 2
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, classes)).requires_grad_(False)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    return model, images, model(images).argmax(1)


def breakable(model, images, labels, norm):
    weight, logits = model[1].weight, model(images)
    reach = (weight - weight[labels, None]).norm(1 if norm == "linf" else 2, dim=2)
    return (logits - logits.gather(1, labels[:, None]) + RADII[norm] * reach > 0).any(1)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("classes", [2, 3, 30])
def test_it_breaks_exactly_what_can_be_broken(classes, norm, device):
    model, images, labels = (part.to(device) for part in linear_task(classes))
    adversarial, success = AutoMargin(RADII[norm], norm, batch_size=7)(model, images, labels)
    assert 0 < success.sum() < len(images)
    assert torch.equal(success, breakable(model, images, labels, norm))
    assert torch.equal(success, model(adversarial).argmax(1) != labels)
    distances = (adversarial - images).flatten(1).norm(float("inf") if norm == "linf" else 2, dim=1)
    assert distances.max() <= RADII[norm] * (1 + 1e-4)


def test_the_batch_stays_full_and_hopeless_classes_are_given_up():
    model, images, labels = linear_task(30, count=64)
    sizes = []
    model.register_forward_pre_hook(
        lambda _, x: sizes.append(len(x[0])) if x[0].requires_grad else None
    )
    AutoMargin(RADII["linf"] / 4, batch_size=16)(model, images, labels)
    assert max(sizes) == 16
    assert sum(sizes) > 0.8 * 16 * len(sizes)
    assert sum(sizes) < 64 * 9 * 5


@pytest.mark.parametrize("attack", [AutoMargin, PGD, CW])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z: (1e4 * z).softmax(1),
        lambda z: (1e4 * z).sigmoid(),
        lambda z: (1e4 * z).log_softmax(1),
    ],
)
def test_a_saturated_ending_is_attacked_as_its_logits_are(attack, ending):
    model, images, labels = linear_task(3)
    expected = attack(0.01)(lambda x: 1e4 * model(x), images, labels).success
    assert torch.equal(attack(0.01)(lambda x: ending(model(x)), images, labels).success, expected)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_logits_does_not_matter(scale, norm):
    model, images, labels = linear_task(5)
    found = AutoMargin(RADII[norm], norm)(lambda x: scale * model(x), images, labels).success
    assert torch.equal(found, breakable(model, images, labels, norm))


MASKS = {
    "rounded": lambda x: (4096 * x).round() / 4096,
    "detached": torch.Tensor.detach,
    "reversed": lambda x: 2 * x.detach() - x,
}


@pytest.mark.parametrize(("mask", "norm"), [*((mask, "linf") for mask in MASKS), ("rounded", "l2")])
def test_without_useful_gradients_it_searches_and_the_others_refuse(mask, norm, capsys):
    model, images, labels = linear_task(3)

    def masked(x):
        return model(MASKS[mask](x))

    adversarial, success = AutoMargin(RADII[norm], norm, queries=1200)(masked, images, labels)
    assert success.sum() >= breakable(model, images, labels, norm).sum() - 2
    assert torch.equal(success, masked(adversarial).argmax(1) != labels)
    assert "searches without it" in capsys.readouterr().err
    for attack in PGD, CW:
        with pytest.raises(rx.InputError, match="AutoMargin"):
            attack(RADII[norm], norm)(masked, images, labels)


def test_it_takes_a_loader_and_a_target():
    model, images, labels = linear_task(4)
    loader = DataLoader(TensorDataset(images, labels), batch_size=13)
    torch.testing.assert_close(
        AutoMargin(0.01)(model, loader), AutoMargin(0.01)(model, images, labels)
    )
    adversarial, success = AutoMargin(0.03)(model, images, labels, target=2)
    assert (
        success.sum()
        >= PGD(0.03)(model, images, labels, target=2).success.sum()
        > (labels == 2).sum()
    )
    assert torch.equal(success, model(adversarial).argmax(1) == 2)


def test_a_model_that_needs_its_whole_batch_gets_it():
    model, images, _ = linear_task(3, count=20)

    def centred(x):
        assert len(x) in (1, 20)
        return model(x - x.mean(0) + 0.5)

    labels = centred(images).argmax(1)
    adversarial, success = AutoMargin(0.01)(centred, images, labels)
    assert success.any()
    assert torch.equal(success, centred(adversarial).argmax(1) != labels)


class WithDropout(nn.Sequential):
    def forward(self, images):
        return super().forward(nn.functional.dropout(images, 0.5, self.training))


@pytest.mark.parametrize("attack", [AutoMargin, PGD])
def test_a_model_in_training_mode_is_found_in_any_callable_and_a_random_one_refused(attack):
    plain, images, labels = linear_task(3)
    models, expected = [WithDropout(*plain)], attack(0.01)(plain, images, labels).success
    calls = lambda x: models[0].forward(x), functools.partial(WithDropout.forward, models[0])
    for call in calls:
        assert torch.equal(attack(0.01)(call, images, labels).success, expected)
        assert models[0].training
    with pytest.raises(rx.InputError, match="the model is random"):
        attack(0.01)(lambda x: plain(x + 0.1 * torch.randn_like(x)), images, labels)
