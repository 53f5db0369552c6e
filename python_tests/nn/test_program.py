"""A stored network is untrusted input. RDFML_FUZZ=20000 tries that many mutations."""

import os
import time

import pytest
import torch
from fuzzing import SIZE, call_operators, networks, open_and_run, read_mutations, stored
from processes import exit_codes
from torch import nn

import rdfml_ext as rx
from rdfml_ext.cli import main

IMAGES = torch.rand(3, 3, SIZE, SIZE)
INT64 = [["dtype", {"constant": "int64"}]]


@pytest.mark.parametrize("name", networks())
def test_the_layers_of_torch_nn_open_without_trust(name):
    network = networks()[name]
    found = open_and_run(*stored(network), IMAGES)
    torch.testing.assert_close(
        found, nn.functional.normalize(network(IMAGES)), rtol=1e-3, atol=1e-5
    )


@pytest.fixture(scope="module")
def small():
    return stored(nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten()))


def value(index):
    return {"value": index}


# The input is value 0, and the first of these calls makes value 5.
HOSTILE = {
    "check its bounds": [["segment_reduce.default", [value(0), "sum"], []]],
    "remainder.int": [["remainder.int", [2, 0], []]],
    "prim_dtype": [["to.prim_dtype", [value(0), None, False, True], []]],
    "not a MemoryFormat": [["to.dtype", [value(0), {"constant": "float32"}, True, False, -1], []]],
    "37.3 GB": [["ones.default", [[10**10]], []]],
    "2.0 GB": [
        *[["ones.default", [[2**27]], []]] * 2,
        ["cat.default", [[value(5), value(6)]], []],
    ],
    "GB of memory": [["pad.default", [value(0), [10**5] * 4], []]],
    "multiply-adds": [
        ["ones.default", [[5000, 5000]], []],
        ["mm.default", [value(5), value(5)], []],
    ],
    "too many parts": [["ones.default", [[10**7]], []], ["unbind.int", [value(5)], []]],
    "other than sizes": [["mul", [[1], 10**10], []]],
    "names a device": [["ones.default", [[1]], [["device", "cuda"]]]],
    "truncates": [
        ["full.default", [[1], -(2**63)], INT64],
        ["div.Tensor_mode", [value(5), -1], [["rounding_mode", "trunc"]]],
    ],
    "do not match its channels": [
        ["ones.default", [[1]], []],
        ["_native_batch_norm_legit_no_training.default", [value(0), *[value(5)] * 4, 0.1, 1], []],
    ],
    "fails: index": [
        ["full.default", [[1], 10**11], INT64],
        ["index.Tensor", [value(0), [value(5)]], []],
    ],
    "index of a value": [["relu.default", [value(5)], []]],
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_hostile_network_is_refused_quickly_and_by_its_cause(cause, small):
    [member], state = small
    network = member["network"] | {"calls": member["network"]["calls"] + HOSTILE[cause]}
    start = time.process_time()
    with pytest.raises(rx.InputError, match=cause):
        open_and_run([member | {"network": network}], state, IMAGES)
    assert time.process_time() - start < 20  # Running any of the large ones would take longer.


def test_a_network_that_is_small_only_for_one_image_is_refused_for_more(small):
    [member], state = small
    grows = [
        ["sym_size.int", [value(0), 0], []],
        ["sub", [value(5), 1], []],
        ["ones.default", [[value(6), 10**5, value(6), 10**2, value(6), value(6)]], []],
    ]
    layout = [
        member | {"network": member["network"] | {"calls": member["network"]["calls"] + grows}}
    ]
    assert len(open_and_run(layout, state, IMAGES[:1])) == 1
    with pytest.raises(rx.InputError, match=r"refused on 9 images.*GB"):
        open_and_run(layout, state, IMAGES.repeat(3, 1, 1, 1))


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft2(x).abs().flatten(1)


def test_an_unusual_network_warns_when_saved_and_opens_only_if_trusted(tmp_path, capsys):
    teacher = rx.Teacher(nn.Sequential(nn.Conv2d(3, 2, 3), Spectrum()), input_size=16, logits=False)
    method, run = rx.FrozenFeatures(rx.ModelPool([teacher]), device="cpu"), tmp_path / "run"
    with pytest.warns(UserWarning, match="validation data|open only with trusted=True") as heard:
        encoder = method.fit(run)
    assert "fft_rfft2" in str(heard[-1].message)
    with pytest.warns(UserWarning, match="open only with trusted=True"):
        rx.FewShotClassifier(encoder).fit(IMAGES, [0, 1, 1]).save(tmp_path / "k.safetensors")
    for load, path in (rx.load_encoder, run), (rx.load_classifier, tmp_path / "k.safetensors"):
        with pytest.raises(rx.InputError, match="trusted=True"):
            load(path)
        assert load(path, trusted=True)(IMAGES).isfinite().all()
    assert torch.equal(rx.load_encoder(run, trusted=True)(IMAGES), encoder(IMAGES))
    command = ["predict", str(tmp_path / "k.safetensors"), f"--save={tmp_path / 'copy'}"]
    assert (main(command), main([*command, "--trusted"])) == (2, 0)


def test_mutated_programs_of_one_call_on_odd_tensors_never_crash(tmp_path):
    count, log = 10 * int(os.environ.get("RDFML_FUZZ", 250)), tmp_path / "log"
    codes = exit_codes(call_operators, range(count), log, seconds=None)
    last = log.read_text().splitlines()[-1]
    assert codes == [0], last
    assert int(last) > count / 10


def test_mutated_programs_never_crash_or_hang(tmp_path):
    count, log = int(os.environ.get("RDFML_FUZZ", 250)), tmp_path / "log"
    assert exit_codes(read_mutations, range(count), log, seconds=None) == [0], log.read_text()
    assert int(log.read_text()) > count / 10  # Some must get as far as the kernels.
