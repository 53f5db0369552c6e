import itertools

import pytest
import torch
from torch import nn
from toys import snapshot

import rdfml_ext as rx
from rdfml_ext.evaluation import Accuracy
from rdfml_ext.evaluation.clean import draw_episodes


@pytest.fixture
def encoder():
    return nn.Sequential(nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU())


def test_the_interval_is_the_normal_one():
    assert Accuracy.of([0.4, 0.6, 0.4, 0.6]) == pytest.approx((50, 1.96 * 11.547 / 2), rel=1e-4)


def test_embedding_once_equals_a_loop_over_episodes(encoder, data):
    tasks, scores, before = draw_episodes(data.test, 20, 5, 2, 15, 7), [], snapshot(encoder)
    for support, query in zip(tasks.support, tasks.query, strict=True):
        classifier = rx.FewShotClassifier(encoder, "nearest-mean").fit(
            data.test.load(support), data.test.targets[support]
        )
        scores.append(
            (torch.tensor(classifier.predict(data.test.load(query))) == data.test.targets[query])
            .double()
            .mean()
        )
    assert rx.evaluate(encoder, data.test, shots=2, episodes=20, seed=7) == pytest.approx(
        Accuracy.of(scores)
    )
    assert rx.evaluate(
        encoder, data.test, shots=2, episodes=20, seed=7, transductive=True
    ) != Accuracy.of(scores)
    assert snapshot(encoder) == before


def test_too_little_data_is_named(encoder, data):
    with pytest.raises(
        rx.InputError, match=r"class 'class \d+' of the data has 24 images, but a task needs 25"
    ):
        rx.evaluate(encoder, data.test, shots=10)
    with pytest.raises(rx.InputError, match="has 12 classes, but 13-way"):
        rx.evaluate(encoder, data.test, ways=13)


@pytest.mark.parametrize("head", ["nearest-mean", "logistic"])
@pytest.mark.parametrize("ways", [2, 5])
def test_gradients_are_not_masked(ways, head, encoder, data):
    settings = {"episodes": 3, "head": head, "ways": ways}
    sweep = rx.sweep_eps(encoder, data.test, [0, 0.01, 0.04, 1], **settings)
    worst = [result.worst.mean for result in sweep.values()]
    assert sweep[0].worst == sweep[0].clean
    assert worst[0] == pytest.approx(rx.evaluate(encoder, data.test, **settings).mean)
    assert all(wider < narrower for narrower, wider in itertools.pairwise(worst))
    assert worst[-1] < 3
    assert all(
        r.worst.mean <= attacked.mean for r in sweep.values() for attacked in r.attacked.values()
    )
