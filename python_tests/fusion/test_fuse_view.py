"""What the fused view forwards to its model, and what may change between the two passes."""

import copy

import pytest
import torch
from torch import nn

import rdfml_ext as rx
from rdfml_ext.fusion import plan

pytestmark = pytest.mark.usefixtures("native")


def network(activation=nn.ReLU, kind=nn.Sequential):
    def block(channels):
        return nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), activation()

    return kind(*block(3), *block(32)).eval()


@pytest.fixture
def plans_run(monkeypatch):
    runs, run = [], plan.Plan.run
    monkeypatch.setattr(plan.Plan, "run", lambda *a: runs.append(a) or run(*a))
    return runs


@pytest.mark.parametrize(
    "name", ["eval", "parameters", "zero_grad", "requires_grad_", "float", "extra_repr"]
)
def test_a_models_own_version_of_any_method_runs(name):
    model = network(
        kind=type("Own", (nn.Sequential,), {name: lambda self: "mine"})
        if name != "eval"
        else nn.Sequential
    )
    if name == "eval":
        model.eval = lambda: "mine"
    assert getattr(rx.nn.fuse(model), name)() == "mine"


def test_load_hooks_and_apply_reach_the_model_itself():
    model, seen = network(), []
    model.register_load_state_dict_post_hook(lambda *_: seen.append("loaded"))
    fast = rx.nn.fuse(model)
    for outer in fast, nn.Sequential(fast):
        outer.load_state_dict(outer.state_dict())
    assert seen == ["loaded"] * 2
    assert fast.apply(seen.append) is fast
    assert seen[-1] is model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("mode", ["frozen", "eval", "train"])
def test_an_edit_between_the_passes_gives_the_plain_models_gradient(mode, activation):
    images, start = torch.rand(2, 3, 8, 8), network(activation).train(mode == "train")
    start.requires_grad_(mode != "frozen")

    def gradients(wrap, name):
        model, x = copy.deepcopy(start), images.clone().requires_grad_()
        loss = wrap(model)(x).square().sum()
        tensor = model.state_dict()[name]
        (tensor if name == "1.bias" else tensor.data).mul_(1.5).add_(0.1)
        return torch.autograd.grad(loss, [x, *(p for p in model.parameters() if p.requires_grad)])

    for name in "1.bias", "1.weight", "1.running_var", "4.running_mean", "3.weight":
        found, expected = (gradients(wrap, name) for wrap in (rx.nn.fuse, lambda model: model))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-2)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_in_training_takes_the_same_steps(norm):
    model, images = network().train(), torch.rand(2, 3, 8, 8)
    norm(model[0]), norm(model[3])
    plain, fast = copy.deepcopy(model), rx.nn.fuse(model)
    for _ in range(3):
        torch.testing.assert_close(fast(images), plain(images), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_explain_takes_the_path_of_a_call_and_always_gives_a_reason(monkeypatch):
    from rdfml_ext.fusion import regions

    runs, run = [], regions.run_layers
    monkeypatch.setattr(regions, "run_layers", lambda *a: runs.append(a) or run(*a))
    found = rx.nn.fuse(network().requires_grad_(False)).explain(torch.rand(2, 3, 8, 8))
    assert len(runs) == 1
    assert {"1", "4"} <= dict(found.fused).keys()
    assert "since it has no 2-D convolution" in str(
        rx.nn.fuse(nn.Linear(2, 2)).explain(torch.rand(2))
    )


def test_a_model_is_fused_inside_data_parallel_and_inside_the_bn_loss(plans_run):
    model, images = network(), torch.rand(2, 3, 8, 8)
    wrapped = nn.DataParallel(model)
    wrapped.device_ids = []
    torch.testing.assert_close(
        rx.nn.fuse(wrapped)(images), model.cpu()(images), rtol=1e-3, atol=1e-4
    )
    with rx.BNStatLoss(wrapped, weights={"1": 2.0}) as stats:
        wrapped(images)
        assert stats.loss() == 2 * stats.terms()["module.1"] + stats.terms()["module.4"]
    wrapped(images)
    assert len(plans_run) == 2


def test_the_compiler_leaves_the_kernels_to_run_unless_it_needs_one_graph(plans_run):
    fast, images = rx.nn.fuse(network()), torch.rand(2, 3, 8, 8)
    for fullgraph in False, True:
        torch.compiler.reset()
        compiled = torch.compile(fast, backend="eager", fullgraph=fullgraph)
        torch.testing.assert_close(compiled(images), fast._model(images), rtol=1e-3, atol=1e-4)
    assert len(plans_run) == 1


@pytest.mark.parametrize("wrap", [rx.nn.fuse, lambda model: model], ids=["fused", "as it is"])
def test_the_loss_of_each_image_is_the_mean_of_those_of_batches_of_one(wrap):
    model, images = wrap(network()), torch.rand(3, 3, 8, 8, requires_grad=True)

    def loss(batch, **options):
        with rx.BNStatLoss(model, **options) as stats:
            model(batch)
            assert stats.moments()["1"][0].shape == ((3, 32) if options else (32,))
            return stats.loss()

    found, expected = loss(images, per_sample=True), sum(map(loss, images.split(1))) / 3
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, images) for one in (found, expected)), rtol=1e-3, atol=1e-5
    )
