"""Code that once told a fused model from a plain one, and what fusion does when it cannot help."""

import copy
import gc
import inspect
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from parity import assert_near
from processes import exit_codes, sharded_model_is_the_same
from random_models import Recomputed
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rdfml_ext as rx
from rdfml_ext.fusion import cache
from rdfml_ext.nn.cost import counting_macs

pytestmark = pytest.mark.usefixtures("native")

COUNTER = 0


class Net(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.body, self.log = body or Net.rest, []
        self.eval()

    def rest(self, x):
        return self.norm(self.conv(x)).relu()

    def features(self, images):
        return self.first(images)

    def forward(self, images):
        return self.body(self, self.first(images))


@pytest.fixture
def x():
    return torch.rand(2, 3, 6, 6)


def operators(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events()]


def input_gradient(call, x):
    x = x.clone().requires_grad_()
    call(x).square().sum().backward()
    return x.grad


def counts_globally(net, x):
    global COUNTER
    COUNTER += 1
    return x


def swallows_errors(net, x):
    try:
        return x * float(x.mean())
    except Exception:
        return x


def closure_counter():
    calls = 0

    def body(net, x):
        nonlocal calls
        calls += 1
        return x * calls

    return body


UNTRACEABLE = {
    "changes a global": lambda: counts_globally,
    "changes a nonlocal": closure_counter,
    "`try` block": lambda: swallows_errors,
    "changes a list": lambda: lambda net, x: (net.log.append(1), x * len(net.log))[1],
    "by identity": lambda: lambda net, x: -x if x.contiguous() is x else x,
    "branches on a value": lambda: lambda net, x: -x if x.sum() else x,
    "calls print": lambda: lambda net, x: (print(end=""), x)[1],
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_code_that_cannot_be_traced_runs_once_as_written_and_its_layers_are_fused(reason, x):
    def calls(wrap):
        torch.manual_seed(0)
        call, before = wrap(Net(UNTRACEABLE[reason]())), COUNTER
        return [call(x), call(x), torch.tensor(COUNTER - before)]

    torch.testing.assert_close(calls(rx.nn.fuse), calls(lambda model: model))
    found = rx.nn.fuse(Net(UNTRACEABLE[reason]())).explain(x)
    assert reason in found.reasons[""]
    assert reason in str(found)
    assert ("first.1", "BatchNorm + ReLU") in found.fused


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: 0.1 * x + Recomputed.apply(x, net.rest),
        lambda net, x: checkpoint(lambda y: F.dropout(net.conv(y)), x, use_reentrant=True),
        lambda net, x: net.conv(x).view_as(torch.empty(2, 288)),
        lambda net, x: net.conv(x).add_(0.5, x[:, :1]),
    ],
)
@pytest.mark.filterwarnings("ignore:This overload of add_")
def test_gradients_through_unusual_code(body, x):
    model = Net(body)
    found = []
    for call in rx.nn.fuse(model), model:
        torch.manual_seed(0)
        found.append(input_gradient(call, x))
    assert_near(*found)


def test_a_vectorised_jacobian(x):
    model = nn.Sequential(Net(), nn.MaxPool2d(2))
    found, expected = (
        torch.autograd.functional.jacobian(call, x, vectorize=True)
        for call in (rx.nn.fuse(model), model)
    )
    assert_near(found, expected)


@pytest.mark.parametrize("watch_forward", [False, True])
def test_a_flop_counter_counts_what_it_counts_on_the_plain_model(watch_forward, x):
    def flops(call):
        loss = None if watch_forward else call(x).sum()
        with FlopCounterMode(display=False) as counter:
            (call(x).sum() if watch_forward else loss).backward()
        return counter.get_total_flops()

    model = Net()
    assert flops(rx.nn.fuse(model)) == flops(model) > 0


def test_threads_that_count_costs_at_once_leave_the_backend_as_it_was():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        with counting_macs(), rx.use_backend("reference"):
            first_in.set(), second_in.wait()
        first_out.set()

    thread = threading.Thread(target=first)
    thread.start(), first_in.wait()
    with counting_macs(), rx.use_backend("reference"):
        second_in.set(), first_out.wait()
    thread.join()
    assert rx.ops.backend() == "native"


def test_a_strided_pointwise_stem_trains():
    model = nn.Sequential(nn.Conv2d(3, 48, 1, stride=2), nn.BatchNorm2d(48), nn.ReLU()).eval()
    for images in torch.rand(2, 3, 64, 64), torch.rand(16, 3, 32, 32):
        found, expected = (
            torch.autograd.grad(call(images).square().mean(), model[0].weight)[0]
            for call in (rx.nn.fuse(model), model)
        )
        assert_near(found, expected, leeway=5)


def test_a_nan_spreads_no_further_than_in_the_plain_model():
    model, images = nn.Conv2d(32, 32, 3, padding=1), torch.rand(1, 32, 8, 8)
    images[0, 0, 3, 3] = torch.nan
    assert torch.equal(rx.nn.fuse(model)(images).isnan(), model(images).isnan())


def test_any_method_is_fused(x):
    fast = rx.nn.fuse(Net())
    assert "rdfml::norm_act" in operators(lambda: fast.features(x))
    assert_near(fast.features(x), Net.features(fast._model, x))


def test_the_inputs_gradient_alone_computes_no_weights_gradient(x):
    fast, x = rx.nn.fuse(Net()), x.requires_grad_()
    of_weights = "aten::convolution_backward"
    assert of_weights not in operators(lambda: torch.autograd.grad(fast(x).sum(), x))
    assert of_weights in operators(lambda: fast(x).sum().backward())


def test_it_keeps_the_models_signature_and_length(x):
    assert list(inspect.signature(rx.nn.fuse(Net()).forward).parameters) == ["images"]
    fast = rx.nn.fuse(Net().first)
    fast[-1] = nn.Flatten()
    assert (len(fast), len(list(fast)), fast(x).shape) == (3, 3, (2, 288))


def test_a_fused_encoder_keeps_its_head_size_and_calibration():
    encoder = rx.nn.Encoder(rx.EncoderSpec(width=4, input_size=16)).eval()
    encoder.learner, encoder.calibration = {"name": "logistic"}, [(1, 9.0)]
    images = torch.rand(4, 3, 20, 20)
    fused, plain = (
        rx.FewShotClassifier(own).fit(images, [0, 1] * 2) for own in (rx.nn.fuse(encoder), encoder)
    )
    assert (fused.learner.name, fused.input_size) == ("logistic", 16)
    assert torch.equal(fused.predict_proba(images), plain.predict_proba(images))


@pytest.mark.parametrize("broken", ["trace", "Plan"])
def test_if_preparation_fails_the_plain_model_runs_and_explain_says_why(broken, x, monkeypatch):
    monkeypatch.setattr(cache, broken, lambda *_: 1 / 0)
    model = Net()
    assert torch.equal(rx.nn.fuse(model)(x), model(x))
    assert "ZeroDivisionError" in str(rx.nn.fuse(model).explain(x))


def test_the_switch_turns_off_only_the_fusion_that_was_not_asked_for(monkeypatch):
    images, model = torch.rand(2, 3, 16, 16), rx.nn.Conv4(4, 5, input_size=16).eval()
    attack = rx.attacks.PGD(steps=1, loss_fn=lambda maps, _: maps.sum())
    unasked = [lambda: model(images), lambda: attack.perturb(Net(), images, None)]
    assert all("rdfml::norm_act" in operators(work) for work in unasked)
    monkeypatch.setenv("RDFML_AUTO_FUSE", "0")
    assert not any("rdfml::norm_act" in operators(work) for work in unasked)
    assert "rdfml::norm_act" in operators(lambda: rx.nn.fuse(model)(images))


def test_a_plan_is_made_once_and_keeps_no_model_alive(x, monkeypatch):
    traced, trace = [], cache.trace
    monkeypatch.setattr(cache, "trace", lambda call: (traced.append(1), trace(call))[1])
    model = Net(lambda net, x: x.view(x.size(0), -1))
    for count in 1, 2, 5:
        with rx.BNStatLoss(model):
            rx.nn.fuse(model)(torch.rand(count, 3, 6, 6))
    assert len(traced) == 1
    alive = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    assert alive() is None


def test_a_model_whose_settings_never_settle_is_not_traced_at_every_call(x, monkeypatch):
    traced, trace = [], cache.trace
    monkeypatch.setattr(cache, "trace", lambda call: (traced.append(1), trace(call))[1])
    model = Net(lambda net, x: x * net.gain)
    for step in range(30):
        model.gain = float(step)
        assert_near(rx.nn.fuse(model)(x), model(x))
    assert len(traced) < 15


def test_a_copy_made_during_a_call_is_an_ordinary_model(x):
    model, copies = Net(), []
    model.conv.register_forward_hook(lambda *_: copies.append(copy.deepcopy(model.first)))
    rx.nn.fuse(model)(x)
    assert vars(copies[0]).keys() == vars(nn.Sequential()).keys()


def test_a_scripted_part_and_a_sharded_model(x, tmp_path):
    model = Net()
    model.conv = torch.jit.script(model.conv)
    assert_near(input_gradient(rx.nn.fuse(model), x), input_gradient(model, x))
    assert exit_codes(sharded_model_is_the_same, ranks=tmp_path / "ranks") == [0, 0]
