"""Models that are not a plain module from a batch to its logits."""

import pytest
import torch
from torch import nn
from toys import snapshot

import rdfml_ext as rx

ATTACK = rx.attacks.PGD(eps=0.1, steps=5)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("how", ["__call__", "perturb"])
def test_a_module_behind_a_function_is_looked_after_as_a_module_is(how):
    model, images, labels = network(), torch.rand(6, 3, 4, 4), torch.arange(6) % 3
    before, attack = snapshot(model), getattr(ATTACK, how)
    found = attack(lambda x: model(x), images, labels, seed=0)
    assert snapshot(model) == before
    torch.testing.assert_close(found, attack(model, images, labels, seed=0))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_episodes_are_attacked_as_their_images_are(nested, norm):
    model, images = network().eval(), torch.rand(6, 3, 4, 4)
    labels, attack = model(images).argmax(1), rx.attacks.PGD(eps=0.05, norm=norm, steps=3)

    def by_episode(x):
        return model(x.reshape(6, 3, 4, 4)).view(2, 3, -1)

    given = images.view(2, 3, 3, 4, 4) if nested else images
    adversarial, success = attack(by_episode, given, labels.view(2, 3))
    expected = attack(model, images, labels)
    assert (adversarial.shape, success.shape) == (given.shape, (2, 3))
    torch.testing.assert_close((adversarial.view(images.shape), success.flatten()), tuple(expected))
    trained_on = attack.perturb(by_episode, given, labels.view(2, 3), seed=0)
    torch.testing.assert_close(
        trained_on.view(images.shape), attack.perturb(model, images, labels, seed=0)
    )


@pytest.mark.parametrize(
    "head",
    [lambda logits: logits - logits.mean(0), lambda logits: logits.view(3, 4, 3).flatten(0, 1)],
)
def test_a_head_that_needs_the_whole_batch_gets_it_and_its_verdicts_hold(head):
    model, images = network().eval(), torch.rand(12, 3, 4, 4)
    labels = head(model(images)).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    adversarial, success = ATTACK(lambda x: head(model(x)), images, labels)
    assert torch.equal(success, head(model(adversarial)).argmax(1) != labels)
    assert success.sum() > 6
    assert torch.equal(adversarial[0], images[0])
    assert (adversarial - images).abs().max() <= 0.1 + 1e-6


@pytest.mark.parametrize("spoil", [lambda x: 255 * x, lambda x: 2 * x - 1])
def test_pixels_on_another_scale_are_refused_wherever_images_go(spoil, pool):
    encoder, images = rx.nn.Encoder(rx.EncoderSpec(width=4)).eval(), torch.rand(4, 3, 16, 16)
    classifier = rx.FewShotClassifier(nn.Flatten()).fit(images, [0, 1] * 2)
    calls = [encoder, classifier, pool[0].load(), pool[0].load().features]
    calls.append(lambda x: rx.attacks.certify(classifier, x, samples=5))
    for call in calls:
        call(images)
        with pytest.raises(rx.InputError, match=r"must lie in \[0, 1\]"):
            call(spoil(images))
