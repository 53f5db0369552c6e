"""Random models, fused and plain, must show the same. RDFML_FUZZ=5000 tries that many."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_models import Subject

import rdfml_ext as rx

pytestmark = pytest.mark.usefixtures("native")

MODELS, GROUPS, CALLS = int(os.environ.get("RDFML_FUZZ", 240)), 4, 4


def history(seed, wrap, inference):
    """What each call showed, up to the first that raised."""
    subject, found = Subject(seed, wrap, inference), []
    try:
        for _ in range(CALLS):
            found.append(subject.observe())
            subject.change()
    except (RuntimeError, ValueError) as error:
        return subject, found, error
    return subject, found, None


def assert_close(kind, actual, expected, dtype):
    # In float32, rounding puts a few values on the other side of a ReLU's corner.
    tolerance = 1e-7 if dtype == torch.float64 else 5e-2 if kind == "gradients" else 2e-3
    scale = max((float(tensor.detach().double().norm()) for tensor in expected), default=0)
    for ours, theirs in zip(actual, expected, strict=True):
        gap = float((ours - theirs).detach().double().norm())
        assert gap <= tolerance * (float(theirs.detach().double().norm()) + 0.02 * scale + 0.01), (
            kind
        )


def compare(seed, inference=False):
    """How many calls were compared. Where the plain model raises, there is nothing to match."""
    subject, expected, _ = history(seed, lambda model: model, inference)
    _, actual, error = history(seed, rx.nn.fuse, inference)
    try:
        assert len(actual) >= len(expected), f"raised {error}"
        for (facts, tensors), (true_facts, true_tensors) in zip(actual, expected, strict=False):
            for kind, truth in true_facts.items():
                assert facts[kind] == truth, kind
            for kind, truth in true_tensors.items():
                assert_close(kind, tensors[kind], truth, subject.dtype)
    except AssertionError as failure:
        failure.add_note(f"seed {seed}\n{subject.sources()}")
        raise
    return len(expected)


@pytest.mark.parametrize("seed", [663, 1256, 2044, 2146])
def test_outputs_under_two_names_and_maps_of_one_pixel(seed):
    assert compare(seed)


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_call_shows_a_difference(group):
    seeds = range(group, MODELS, GROUPS)
    assert sum(map(compare, seeds)) > 0.8 * CALLS * len(seeds)


def test_no_call_shows_a_difference_where_convolutions_take_on_batchnorm():
    seeds = range(MODELS // 3)
    assert sum(compare(seed, inference=True) for seed in seeds) > 0.8 * CALLS * len(seeds)


def test_most_of_the_models_do_get_fused():
    subjects = [Subject(seed, rx.nn.fuse) for seed in range(40)]
    fused = [
        bool(s.call.explain(torch.randn(3, s.channels, 8, 8).to(s.dtype)).fused) for s in subjects
    ]
    assert sum(fused) >= 20


def test_two_threads_may_call_a_model_fused_and_plainly_at_once():
    compared = 0
    for seed in range(MODELS // 4):
        subject = Subject(seed, rx.nn.fuse)
        if any(word in subject.sources() for word in ("random", "randn", "0.3)", "calls")):
            continue
        subject.model.eval()
        x = subject.images()

        def first_output(call, x=x):
            with torch.no_grad():
                output = call(x.clone())
            return output["map"] if isinstance(output, dict) else output[0]

        expected = first_output(subject.model)
        calls = [subject.call, subject.call, subject.model] * 3
        with ThreadPoolExecutor(2) as threads:
            for call, actual in zip(calls, threads.map(first_output, calls), strict=True):
                assert actual.stride() == expected.stride()
                assert_close("values", [actual], [expected], subject.dtype)
                assert call is subject.call or torch.equal(actual, expected)
        compared += 1
    assert compared > MODELS // 10
