import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from parity import (
    assert_differentiable_twice,
    assert_near,
    assert_parity,
    every_dtype,
    every_layout,
    laid_out,
)

from rdfml_ext import InputError, ops

pytestmark = pytest.mark.usefixtures("backend")
every_metric = pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "dot"])
# tasks, support images, queries, features, ways
SHAPES = [(1, 2, 1, 3, 2), (3, 13, 7, 37, 5), (2, 25, 9, 640, 5), (1, 40, 5, 64, 19)]


def definition(support, query, labels, ways, metric):
    members = (
        (labels if labels.is_floating_point() else F.one_hot(labels, ways)).to(support.dtype).mT
    )
    prototypes = (members @ support / members.sum(-1, keepdim=True))[:, None]
    if metric == "dot":
        return (query[:, :, None] * prototypes).sum(-1)
    if metric == "cosine":
        return F.cosine_similarity(query[:, :, None], prototypes, -1) - 1
    distances = (query[:, :, None] - prototypes).norm(dim=-1)
    return -distances if metric == "euclidean" else -distances.square()


def task(tasks, known, queries, features, ways, device, dtype=torch.float32):
    labels = torch.cat(
        [torch.arange(ways).expand(tasks, -1), torch.randint(ways, (tasks, known - ways))], 1
    )
    support, query = (
        torch.randn(tasks, count, features).to(device, dtype) for count in (known, queries)
    )
    return support, labels[:, torch.randperm(known)].to(device), query


def check(support, labels, query, ways, metric, layout="contiguous"):
    assert_parity(
        lambda s, q: ops.proto_logits(s, laid_out(labels, layout), q, ways, metric),
        functools.partial(definition, labels=labels, ways=ways, metric=metric),
        [support, query],
        layout,
    )


@pytest.mark.parity
@every_dtype
@every_metric
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_parity(shape, metric, dtype, device):
    check(*task(*shape, device, dtype), shape[-1], metric)


@pytest.mark.parity
def test_thousands_of_queries(device):
    """On a GPU, a warp then takes several, and warps share blocks."""
    check(*task(82, 11, 100, 12, 3, device), 3, "cosine")


@pytest.mark.parity
@every_layout
@every_metric
def test_layouts(metric, layout, device):
    check(*task(2, 9, 6, 32, 4, device), 4, metric, layout)


@every_metric
@given(
    sizes=st.tuples(
        *(st.integers(low, high) for low, high in [(1, 3), (0, 9), (1, 11), (2, 70), (1, 12)])
    )
)
def test_any_shape(sizes, metric, device):
    tasks, extra, queries, features, ways = sizes
    check(*task(tasks, ways + extra, queries, features, ways, device, torch.float64), ways, metric)


@every_metric
def test_derivatives(metric, device):
    support, labels, query = task(2, 4, 2, 3, 3, device)
    assert_differentiable_twice(
        lambda s, q: ops.proto_logits(s, labels, q, 3, metric), support, query
    )


def test_the_batch_is_optional_and_dtypes_may_differ(device):
    support, labels, query = task(1, 6, 4, 8, 3, device)
    logits = ops.proto_logits(support[0].half(), labels[0], query[0], 3)
    assert logits.dtype == torch.float32
    assert_near(
        logits, definition(support.half().double(), query.double(), labels, 3, "sqeuclidean")[0]
    )


@pytest.mark.parity
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_far_from_the_origin(metric, device):
    support, labels, query = task(2, 5, 6, 64, 5, device)
    check(support + 1e4, labels, query + 1e4, 5, metric)


@pytest.mark.parity
@every_metric
def test_zero_distances_and_zero_vectors_have_finite_gradients(metric, device):
    support = torch.tensor([[0.0, 0], [1, 2]], device=device, requires_grad=True)
    logits = ops.proto_logits(support, torch.arange(2, device=device), support, 2, metric)
    assert logits.diagonal().tolist() == pytest.approx(
        {"cosine": [-1, 0], "dot": [0, 5]}.get(metric, [0, 0]), abs=1e-6
    )
    assert torch.autograd.grad(logits.sum(), support)[0].isfinite().all()


@pytest.mark.parity
@every_metric
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_spoils_only_its_own_query_or_class(poison, metric, device):
    support, labels, query = task(1, 6, 4, 8, 3, device)
    support[0, 0, 1] = query[0, 2, 5] = poison
    spoiled = torch.zeros(4, 3, dtype=torch.bool, device=device)
    spoiled[2] = spoiled[:, labels[0, 0]] = True
    logits = ops.proto_logits(support, labels, query, 3, metric)
    assert torch.equal(~logits[0].isfinite(), spoiled)
    assert_near(logits, ops.reference.proto_logits(support, labels, query, 3, metric))


@pytest.mark.parity
@pytest.mark.parametrize(("tasks", "queries"), [(0, 3), (2, 0)])
def test_empty_batches(tasks, queries, device):
    support, labels, query = task(tasks, 4, queries, 8, 2, device)
    logits = ops.proto_logits(support.requires_grad_(), labels, query, 2)
    assert logits.shape == (tasks, queries, 2)
    assert not torch.autograd.grad(logits.sum(), support)[0].any()


@pytest.mark.parity
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 3, 2], "labels holds 3"),
        ([0, -1, 1, 2], "labels holds -1"),
        ([0, 0, 2, 2], "no support for class 1"),
    ],
)
def test_bad_labels_are_named(labels, message, device):
    support, _, query = task(1, 4, 2, 8, 3, device)
    with pytest.raises(ValueError, match=message):
        ops.proto_logits(support, torch.tensor([labels], device=device), query, 3)


def test_other_mistakes_are_named(device):
    support, labels, query = task(2, 4, 2, 8, 3, device)
    for arguments, message in [
        ((support, labels, query[..., :7], 3), "query must have shape"),
        ((support, labels.int(), query, 3), "labels must be an int64"),
        ((support, labels.to("meta"), query, 3), "labels is on meta"),
        ((support, labels, query, 10**12), "n_way is"),
        ((support, labels, query, 3, "cosin"), "did you mean 'cosine'"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.proto_logits(*arguments)


@pytest.mark.parity
@every_dtype
@every_metric
@pytest.mark.parametrize("shape", [(2, 3, 2, 5, 4), (3, 13, 7, 37, 5), (1, 9, 5, 160, 12)], ids=str)
def test_soft_labels_and_their_gradient(shape, metric, dtype, device):
    tasks, known, queries, features, ways = shape
    support, query = (torch.randn(tasks, n, features).to(device, dtype) for n in (known, queries))
    labels = (torch.rand(tasks, known, ways) + 0.1).to(device, dtype)
    labels[:, 0, ::2] = 0
    assert_parity(
        lambda s, y, q: ops.proto_logits(s, y, q, ways, metric),
        lambda s, y, q: definition(s, q, y, ways, metric),
        [support, labels, query],
        leeway=2,
    )


@pytest.mark.parity
@every_metric
@pytest.mark.parametrize("soft", [False, True])
def test_padded_tasks_give_what_each_gives_alone(soft, metric, device):
    sizes, ways = [(7, 3), (2, 2), (11, 7)], 13
    support, query = (
        torch.full((3, 11, 24), torch.nan, device=device),
        torch.randn(3, 4, 24, device=device),
    )
    labels = torch.full((3, 11, ways), torch.nan) if soft else torch.full((3, 11), -(2**40))
    mask = torch.zeros(3, 11, dtype=torch.bool)
    for i, (known, own) in enumerate(sizes):
        rows, hard = torch.randperm(11)[:known], torch.arange(known) % own
        mask[i, rows], support[i, rows] = True, torch.randn(known, 24, device=device)
        labels[i, rows] = F.pad(torch.rand(known, own), (0, ways - own)) if soft else hard
    labels, mask = labels.to(device).requires_grad_(soft), mask.to(device)
    inputs = [support.requires_grad_(), query.requires_grad_(), *[labels] * soft]
    logits = ops.proto_logits(support, labels, query, ways, metric, mask=mask)
    loss = 0
    for i, (_, own) in enumerate(sizes):
        kept = labels[i, mask[i]][..., :own] if soft else labels[i, mask[i]]
        alone = definition(support[i, mask[i]][None], query[i][None], kept[None], own, metric)[0]
        assert_near(logits[i, :, :own], alone)
        assert (logits[i, :, own:] == -torch.inf).all()
        loss = loss + alone.logsumexp(1).sum()
    for pair in zip(
        *(torch.autograd.grad(x, inputs) for x in (logits.logsumexp(2).sum(), loss)), strict=True
    ):
        assert_near(*pair, leeway=3)


@pytest.mark.parity
@pytest.mark.parametrize("soft", [False, True])
def test_tasks_may_share_their_labels_and_mask(soft, device):
    support, labels, query = task(3, 8, 4, 6, 2, device)
    labels, mask = (
        torch.rand(8, 2, device=device) if soft else labels[0],
        torch.arange(8, device=device) != 5,
    )
    each = [t.expand(3, *t.shape).contiguous() for t in (labels, mask)]
    expected = ops.proto_logits(support, each[0], query, 2, mask=each[1])
    assert torch.equal(ops.proto_logits(support, labels, query, 2, mask=mask), expected)
    assert_near(ops.proto_logits(support[1], labels, query[1], 2, mask=mask), expected[1])


@every_metric
def test_soft_and_padded_labels_have_second_derivatives(metric, device):
    support, _, query = task(1, 4, 2, 3, 2, device)
    mask = torch.tensor([True, False, True, True], device=device)
    assert_differentiable_twice(
        lambda s, y, q: ops.proto_logits(s, y, q, 2, metric, mask=mask),
        support,
        torch.rand(1, 4, 2, device=device) + 0.1,
        query,
    )


@pytest.mark.parity
def test_soft_labels_stay_accurate_far_from_zero(device):
    support, _, query = task(1, 6, 3, 16, 2, device)
    assert_parity(
        lambda s, y, q: ops.proto_logits(s, y, q, 2),
        lambda s, y, q: definition(s, q, y, 2, "sqeuclidean"),
        [support + 100, torch.rand(1, 6, 2, device=device), query + 100],
    )


def test_mistakes_in_soft_labels_and_masks_are_named(device):
    support, labels, query = task(2, 4, 3, 5, 2, device)
    for changes, message in [
        ({"labels": torch.rand(2, 4, 3, device=device)}, "soft labels must have shape"),
        ({"labels": F.one_hot(0 * labels, 2).float()}, "no support for class 1"),
        ({"mask": labels}, "mask must be a bool"),
        ({"mask": labels[:, :3] > 0}, "mask must have shape"),
        ({"mask": labels >= 0, "labels": labels + 1}, "labels holds 2"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.proto_logits(
                **{"support": support, "labels": labels, "query": query, "n_way": 2} | changes
            )
