import contextlib
import json
import os
import shutil

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import json_values, snapshot, tiny

import rdfml_ext as rx
from rdfml_ext.pool import pool as pool_module

CPU = torch.device("cpu")
SETTINGS = {"arch": "conv4", "arch_args": {"width": 4}, "input_size": 16, "mean": 0, "std": 1}


@pytest.fixture
def model():
    return rx.nn.Conv4(4, 3, input_size=16).half().float().eval()


def prefixed(prefix):
    return lambda weights: {prefix + key: tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"state_dict": weights, "epoch": 3},
        lambda weights: {"model": prefixed("module.")(weights), "optimizer": {"lr": 0.1}},
        prefixed("_orig_mod.module."),
        lambda weights: {key: tensor.half() for key, tensor in weights.items()},
    ],
    ids=["state_dict", "model", "prefixes", "half"],
)
def test_checkpoints_as_people_save_them(wrap, model, tmp_path):
    torch.save(wrap(model.state_dict()), tmp_path / "a.pth")
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(
        rx.ModelPool.from_folder(tmp_path, **SETTINGS).load(0, CPU)(images), model(images)
    )


def test_a_checkpoint_saved_on_a_gpu(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        torch.save(model.state_dict(), tmp_path / "a.pt")
    assert b"cuda:7" in (tmp_path / "a.pt").read_bytes()
    assert rx.ModelPool.from_folder(tmp_path, **SETTINGS)[0].facts.num_classes == 3


def test_a_pickle_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(rx.InputError, match=r"trap\.pt.*could run code"):
        rx.ModelPool.from_folder(tmp_path, **SETTINGS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "cannot be read"), ("nan", "NaN"), ("shape", "has shape")]
)
def test_a_bad_file_is_named_or_skipped(fault, cause, model, tmp_path):
    weights = model.state_dict()
    safetensors.torch.save_file(weights, tmp_path / "good.safetensors")
    weights["features.1.bn.bias"] = torch.full((5 if fault == "shape" else 4,), torch.nan)
    (tmp_path / "bad.safetensors").write_bytes(
        safetensors.torch.save(weights)[: -9 if fault == "cut" else None]
    )
    with pytest.raises(rx.InputError, match=rf"bad\.safetensors.*{cause}"):
        rx.ModelPool.from_folder(tmp_path, **SETTINGS)
    with pytest.warns(UserWarning, match="skipped"):
        assert len(rx.ModelPool.from_folder(tmp_path, skip_unreadable=True, **SETTINGS)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pool_json_as_windows_saves_it(encoding, pool, pool_folder, tmp_path):
    manifest = shutil.copytree(pool_folder, tmp_path / "pool") / "pool.json"
    manifest.write_bytes(
        manifest.read_text().replace(": 16", ": 16.0").replace("\n", "\r\n").encode(encoding)
    )
    assert rx.ModelPool.from_folder(manifest.parent).describe() == pool.describe()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_sise": 16}, "did you mean 'input_size'"),
        ({"arch": "os:system"}, "unknown model library 'os'"),
        (
            {"arch": "timm:resnet18", "arch_args": {"pretrained": True}},
            "unknown arch_args key 'pretrained'",
        ),
        ({"arch_args": {"width": 10**9}}, "width must be between"),
        (
            {"arch_args": {"width": 1024, "num_classes": 10**5}, "input_size": 1024},
            "over the limit",
        ),
        ({"std": [0]}, "std must be positive"),
    ],
)
def test_pool_json_is_untrusted(changes, message, model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "a.pt")
    (tmp_path / "pool.json").write_text(
        json.dumps({"defaults": SETTINGS, "models": {"a.pt": changes}})
    )
    with pytest.raises(rx.InputError, match=message):
        rx.ModelPool.from_folder(tmp_path)


@pytest.mark.parametrize("name", ["torchvision:resnet18", "timm:resnet10t"])
def test_named_architectures_take_their_head_from_the_file(name, tmp_path):
    build = torchvision.models.get_model if "torchvision" in name else timm.create_model
    torch.save(build(name.split(":")[1], num_classes=7).state_dict(), tmp_path / "a.pt")
    teacher = rx.ModelPool.from_folder(tmp_path, arch=name, input_size=32, mean=0, std=1).load(
        0, CPU
    )
    assert [t.shape for t in teacher.features_and_logits(torch.rand(2, 3, 16, 16))] == [
        (2, 512),
        (2, 7),
    ]


def test_features_are_the_input_of_the_classifier_unless_a_layer_is_named():
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(48, 9), nn.Linear(9, 6), nn.ReLU(), nn.Linear(6, 2)
    )
    images = torch.rand(2, 3, 4, 4)
    for name, depth in ((None, 4), ("1", 2)):
        features = rx.Teacher(model, input_size=4, features=name).load().features(images)
        torch.testing.assert_close(features, model[:depth](images))


def test_few_models_are_in_memory_at_once(model, monkeypatch):
    monkeypatch.setattr(pool_module, "CACHED_MODELS", 2)
    pool = rx.ModelPool([rx.Teacher(model, input_size=16)] * 5)
    loaded = [pool.load(i, CPU) for i in range(5)]
    assert pool.load(4, CPU) is loaded[4]
    assert pool.load(0, CPU) is not loaded[0]


@pytest.mark.filterwarnings("ignore:a teacher has no BatchNorm")
@pytest.mark.parametrize("method", ["teapot", "distill", "purer"])
def test_a_mixed_pool_trains_and_its_models_are_left_alone(method, data):
    grey = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(100, 2),
    )
    plain = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 1000))
    models = {12: grey, 8: plain, 24: rx.nn.ResNet12(4, 7, input_size=24)}
    before = list(map(snapshot, models.values()))
    pool = rx.ModelPool(
        rx.Teacher(m, input_size=size, mean=0.4, std=0.2) for size, m in models.items()
    )
    assert tiny(method, pool, data).fit()(torch.rand(2, 3, 16, 16)).isfinite().all()
    assert list(map(snapshot, models.values())) == before


@pytest.mark.parametrize(("rate", "good", "bad"), [(0, 100, 0), (0.2, 100, 25), (0.8, 17, 68)])
def test_mixing_drops_benign_models_to_reach_a_rate(rate, good, bad, model):
    pools = (
        rx.ModelPool([rx.Teacher(model, input_size=16, name=n)] * k)
        for n, k in (("good", 100), ("bad", 68))
    )
    names = [teacher.name for teacher in rx.mix_pools(*pools, rate)]
    assert (names.count("good"), names.count("bad")) == (good, bad)


@pytest.mark.hub
def test_a_published_model_brings_its_preprocessing():
    pool = rx.ModelPool([rx.Teacher.from_name("timm:resnet18.a1_in1k")])
    recovery = rx.inversion.Recovery(rx.inversion.PyramidImages(steps=20), ways=2, per_class=1)
    recovered, teacher = rx.recover_images(pool, recovery, size=64, device="cpu"), pool.load(0, CPU)
    assert (teacher.preprocess.size, teacher.preprocess.mean[0].item()) == (
        224,
        pytest.approx(0.485),
    )
    for image, label in recovered:
        assert int(label.split(":")[1]) in teacher(image[None])[0].topk(20).indices


@given(
    key=st.sampled_from(["arch", "input_size", "mean", "std", "features", "bgr", "arch_args"]),
    argument=st.sampled_from([None, "width", "num_classes", "in_channels"]),
    value=json_values,
)
def test_any_pool_json_loads_or_is_a_clear_error(key, argument, value, model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "a.pt")
    own = {key: value} if argument is None else {"arch_args": {argument: value}}
    (tmp_path / "pool.json").write_text(json.dumps({"defaults": SETTINGS, "models": {"a.pt": own}}))
    with contextlib.suppress(rx.InputError):
        teacher = rx.ModelPool.from_folder(tmp_path).load(0, CPU)
        assert teacher.features(torch.rand(1, 3, 16, 16)).isfinite().all()
