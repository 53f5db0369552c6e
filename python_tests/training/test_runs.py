import dataclasses
import errno
import json
import os
import signal

import pytest
import torch
from toys import KINDS, same_weights, tiny

import rdfml_ext as rx
from rdfml_ext._support import ranks
from rdfml_ext._support.storage import load_state, save_state
from rdfml_ext.training import Run, pretrain
from rdfml_ext.training.muon import orthogonalise


@pytest.mark.parametrize("name", [name for name in KINDS if name != "frozen"])
def test_state_is_complete_at_every_step(name, pool, data, tmp_path):
    def make():
        return tiny(
            name,
            pool,
            data,
            **({} if name in ("resistance", "random") else {"select": rx.Rosy(len(pool))}),
        )

    expected, method = make().fit(), make()
    while not method.finished:
        method.step()
        save_state(tmp_path / "state", method.state_dict())
        method = make()
        method.load_state_dict(load_state(tmp_path / "state"))
    assert same_weights(method.encoder, expected)


@pytest.mark.parametrize("name", KINDS)
def test_the_seed_alone_decides(name, pool, data):
    state = torch.get_rng_state()
    first = tiny(name, pool, data).fit()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    assert same_weights(first, tiny(name, pool, data).fit())
    assert same_weights(first, tiny(name, pool, data, seed=1).fit()) == (name == "average")


@pytest.mark.parametrize("name", KINDS)
def test_every_method_runs_on_every_device(name, pool, data, device, tmp_path):
    trained, images = tiny(name, pool, data, device=device).fit(tmp_path), torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(
        rx.load_encoder(tmp_path)(images), trained(images.to(device)).cpu(), rtol=1e-3, atol=1e-3
    )


def test_ctrl_c_saves_and_the_run_goes_on(pool, data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny("teapot", pool, data).fit(
            tmp_path, callback=lambda _: signal.raise_signal(signal.SIGINT)
        )
    seen = []
    assert same_weights(
        tiny("teapot", pool, data).fit(tmp_path, resume=True, callback=seen.append),
        tiny("teapot", pool, data).fit(),
    )
    assert [record["step"] for record in seen] == [6, 9]
    assert Run(tmp_path).records()[1:] == seen


def test_a_full_disk_leaves_the_last_checkpoint_whole(pool, data, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space.*checkpoint"):
        tiny("teapot", pool, data).fit(
            tmp_path, save_every=0, callback=lambda _: monkeypatch.setattr(os, "fsync", full)
        )
    monkeypatch.undo()
    assert load_state(Run(tmp_path).checkpoint)["method"]["steps_done"] == 2
    assert not list(tmp_path.glob(".*.partial"))


def test_best_is_the_checkpoint_that_validated_best(pool, data, tmp_path):
    method, scores = tiny("teapot", pool, data), iter([1, 3, 2])
    method.validate = lambda: {"val_accuracy": next(scores)}
    method.fit(tmp_path)
    shorter = tiny("teapot", pool, data)
    for _ in range(6):
        shorter.step()
    assert same_weights(rx.load_encoder(tmp_path, "best"), shorter.encoder)
    assert same_weights(rx.load_encoder(tmp_path), method.encoder)


def test_a_run_is_never_replaced_unasked(pool, data, tmp_path):
    first = tiny("teapot", pool, data).fit(tmp_path)
    for method, options, message in [
        (tiny("teapot", pool, data), {}, "already holds a run"),
        (
            tiny("teapot", pool, data, {"optimisation.lr": 0.5}),
            {"resume": True},
            r"config\.optimisation\.lr was .*now 0\.5",
        ),
        (tiny("teapot", pool + pool, data), {"resume": True}, r"pool\.models was 4"),
    ]:
        with pytest.raises(rx.InputError, match=message):
            method.fit(tmp_path, **options)
    assert same_weights(rx.load_encoder(tmp_path), first)
    assert not same_weights(tiny("teapot", pool, data, seed=1).fit(tmp_path, overwrite=True), first)


def test_two_writers_cannot_share_a_run(pool, data, tmp_path):
    with pytest.raises(rx.InputError, match="another process"):
        tiny("teapot", pool, data).fit(
            tmp_path, callback=lambda _: tiny("teapot", pool, data).fit(tmp_path, resume=True)
        )


def test_a_diverged_loss_stops_the_run_with_its_cause(pool, data):
    with pytest.raises(rx.DivergenceError, match=r"at step \d, at a learning rate"):
        tiny("resistance", pool, data, {"optimisation.lr": 1e30, "attack": "none"}, val=None).fit()


def test_a_newer_format_is_refused(pool, data, tmp_path):
    tiny("random", pool, data).fit(tmp_path)
    run = Run(tmp_path)
    run.manifest.write_text(json.dumps(run.description() | {"format": 99}))
    with pytest.raises(rx.InputError, match="has format 99"):
        rx.load_encoder(tmp_path)


def test_a_trained_encoder_exports_to_plain_torch_ops(pool, data):
    encoder, images = tiny("distill", pool, data).fit(), torch.rand(5, 3, 16, 16)
    program = torch.export.export(
        encoder, (images[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.testing.assert_close(program.module()(images), encoder(images))
    assert not any("rdfml" in str(node.target) for node in program.graph.nodes)


def test_pretraining_resumes_with_the_models_that_are_missing(data, tmp_path):
    config = rx.PretrainConfig(models=3, steps=2, width=4, input_size=16)
    whole = rx.pretrain_pool(data.train, tmp_path, config, device="cpu").describe()
    (tmp_path / "model_0001.safetensors").unlink()
    with pytest.raises(rx.InputError, match="not empty"):
        rx.pretrain_pool(data.train, tmp_path, config)
    assert (
        rx.pretrain_pool(data.train, tmp_path, config, resume=True, device="cpu").describe()
        == whole
    )


def test_a_pool_begun_at_the_rate_of_the_papers_text_goes_on_at_it(data, tmp_path):
    small = {"models": 2, "epochs": 1, "width": 2, "input_size": 16}
    begun = rx.PretrainConfig(lr=1e-3, schedule="constant", **small)
    whole = rx.pretrain_pool(data.train, tmp_path, begun, device="cpu").describe()
    (tmp_path / "model_0001.safetensors").unlink()
    now = dataclasses.replace(rx.PretrainConfig.preset("paper"), **small)
    with pytest.raises(rx.InputError, match="lr was"):
        rx.pretrain_pool(data.train, tmp_path, dataclasses.replace(now, lr=0.5), resume=True)
    resumed = rx.pretrain_pool(data.train, tmp_path, now, resume=True, device="cpu")
    assert resumed.describe() == whole


def test_the_papers_pretraining_is_60_shuffled_epochs_at_a_constant_rate(tmp_path, monkeypatch):
    images, rates, seen = torch.arange(10).view(10, 1, 1, 1).expand(-1, 3, 16, 16).byte(), [], []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda o: rates.append(o.param_groups[0]["lr"]))
    monkeypatch.setattr(pretrain, "shift_and_flip", lambda x, *_: seen.append(x[:, 0, 0, 0]) or x)
    small = {"models": 1, "batch": 5, "width": 1, "input_size": 16}
    config = dataclasses.replace(rx.PretrainConfig.preset("paper"), **small)
    rx.pretrain_pool((images, torch.arange(10) % 5), tmp_path, config, device="cpu")
    assert rates == [0.01] * 120
    assert {len(epoch.unique()) for epoch in torch.cat(seen).view(60, 10)} == {10}


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)], ids=str)
def test_muon_evens_out_singular_values(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    [alone], [padded, _] = orthogonalise([matrix]), orthogonalise([matrix, torch.randn(12, 40)])
    values = torch.linalg.svdvals(alone)
    assert 0.6 < values.min() <= values.max() < 1.25
    torch.testing.assert_close(padded, alone, atol=1e-4, rtol=0)


def test_the_vote_to_stop_is_on_the_gpu_where_the_group_has_no_cpu_backend(monkeypatch):
    devices = []
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: True)
    monkeypatch.setattr(ranks.dist, "all_reduce", lambda votes: devices.append(votes.device.type))
    for backends in "cuda:nccl", "cpu:gloo,cuda:nccl":
        monkeypatch.setattr(ranks.dist, "get_backend_config", lambda found=backends: found)
        ranks.any_rank(False)
    assert devices == ["meta", "cpu"]
