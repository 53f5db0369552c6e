import copy
import itertools

import pytest
import torch
from torch import nn
from toys import same_weights, tiny

import rdfml_ext as rx
from rdfml_ext.nn.backbones import PooledResNet12

KEY = "features.2.conv.weight"


def mean_weight(pool):
    return torch.stack([teacher.load().model.state_dict()[KEY] for teacher in pool]).mean(0)


def test_average_is_the_mean_of_the_weights(pool, data):
    torch.testing.assert_close(
        tiny("average", pool, data).fit().backbone.state_dict()[KEY], mean_weight(pool)
    )


def test_average_names_a_model_of_another_shape(pool, data):
    odd = rx.ModelPool(
        [rx.Teacher(rx.nn.Conv4(3, 5, input_size=16), input_size=16, name="odd one")]
    )
    with pytest.raises(rx.InputError, match="odd one differs"):
        tiny("average", pool + odd, data, select="uniform").fit()


def test_dro_learns_to_give_the_teachers_weights(pool, data):
    method = tiny("dro", pool, data, {"steps": 100}, val=None)
    losses = [method.step()["loss"] for _ in range(100)]
    assert losses[-1] < losses[0] / 10
    centre = method.network.to_weights(method.network.embeddings.mean(0))
    torch.testing.assert_close(
        method.encoder.backbone.features[0].conv.weight.flatten(), centre[: 16 * 27]
    )


def test_purer_draws_images_that_its_teachers_recognise(pool, data):
    method = tiny("purer", pool, data, {"steps": 40, "curriculum_from": 99}, val=None)
    method.fit()
    predicted = pool.load(method.seats.teachers[0], method.device)(
        method.seats.images[0].flatten(0, 1)
    ).argmax(1)
    assert (
        predicted.view(5, -1) == torch.tensor(method.seats.outputs[0])[:, None]
    ).float().mean() > 0.9


def test_purer_keeps_teachers_that_passed_screening(pool, data):
    often, never = (
        tiny("purer", pool, data, {"reseat_every": every}, select="rosy").fit() for every in (1, 99)
    )
    assert same_weights(often, never)


def test_the_curriculum_of_purer_acts_only_after_its_warm_up(pool, data):
    plain, late, early = (
        tiny("purer", pool, data, changes).fit()
        for changes in ({"hardness": 0}, {"curriculum_from": 99}, {})
    )
    assert same_weights(plain, late)
    assert not same_weights(plain, early)


@pytest.mark.parametrize("kind", [rx.nn.Conv4, rx.nn.ResNet12, PooledResNet12])
def test_average_allows_for_each_teachers_normalisation(kind, data):
    """Two teachers that compute one function, from images normalised in different ways."""
    plain = kind(4, 3, input_size=16).eval()
    other, mean, std = (
        copy.deepcopy(plain),
        torch.tensor([0.2, 0.5, 0.7]),
        torch.tensor([0.5, 2, 3]),
    )
    layers = [m for m in other.features[0].modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    for conv, bn in itertools.pairwise(layers):
        if isinstance(conv, nn.Conv2d) and conv.in_channels == 3:
            bn.running_mean -= (conv.weight.data * mean.view(3, 1, 1)).sum((1, 2, 3))
            conv.weight.data *= std.view(3, 1, 1)
    teachers = (
        rx.Teacher(plain, input_size=16),
        rx.Teacher(other, input_size=16, mean=mean, std=std),
    )
    averaged = tiny("average", rx.ModelPool(teachers), data, val=None).fit().backbone
    torch.testing.assert_close(averaged.features.state_dict(), plain.features.state_dict())
