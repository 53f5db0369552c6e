import pytest
import torch
from toys import tiny

import rdfml_ext as rx
from rdfml_ext.methods.feature_space import FeatureSpace

LONGER = {
    "steps": 120,
    "encoder.width": 16,
    "encoder.projection": 32,
    "recovery.images.steps": 15,
    "recovery.per_class": 10,
    "recovery.flip": False,
    "anchors": 200,
    "images_a_round": 300,
    "batch": 32,
}


def test_the_space_is_the_pca_of_all_responses_side_by_side():
    responses = [
        torch.randn(50, 4) @ torch.randn(4, width) * scale + 3
        for width, scale in ((6, 1), (9, 100), (2, 0.1))
    ]
    space = FeatureSpace(3, 0.0, torch.device("cpu"))
    space.fit(range(3), lambda teacher: [responses[teacher]], [1.0])
    points = space.locate(range(3), lambda teacher: [responses[teacher]])
    joined = torch.cat([(r - r.mean(0)) / r.var(0).sum().sqrt() for r in responses], 1)
    left, spread, _ = torch.linalg.svd(joined, full_matrices=False)
    expected = (left * spread)[:, :3]
    torch.testing.assert_close(
        points.abs(), (expected / expected.square().mean().sqrt()).abs(), rtol=0, atol=1e-3
    )


def test_distillation_learns_and_robust_distillation_resists(pool, data):
    natural, robust = (
        tiny("distill", pool, data, {**LONGER, "robust_weight": w}, val=None) for w in (0, 8)
    )
    untrained = rx.evaluate(natural.encoder, data.test).mean
    assert rx.evaluate(natural.fit(), data.test).mean > untrained + 15
    attacked = [
        rx.evaluate_robustness(e, data.test, attacks="cw", episodes=8).worst.mean
        for e in (natural.encoder, robust.fit())
    ]
    assert attacked[1] > attacked[0] + 3


def test_labelling_costs_the_same_for_a_larger_pool(pool, data):
    calls = []
    for copies in (1, 5):
        method = tiny(
            "distill", rx.ModelPool(list(pool) * copies), data, {"labellers": 4}, val=None
        )
        asked, respond = [], method._respond
        method._respond = lambda *a, asked=asked, respond=respond: asked.append(a) or respond(*a)
        method.fit()
        calls.append(len(asked))
        assert method.memory.added == 4 * copies
    assert calls == [2 * 4 + 2 * 3] * 2


@pytest.mark.parametrize("robust", [False, True])
def test_the_default_student_has_under_50000_parameters(robust, pool):
    assert (
        sum(p.numel() for p in rx.PoolDistillation(pool, robust=robust).encoder.parameters())
        < 50_000
    )
