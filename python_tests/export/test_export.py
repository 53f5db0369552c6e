import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from toys import tiny

import rdfml_ext as rx
from rdfml_ext.learners import Anil, FineTune

RUN_ELSEWHERE = """
import json, pathlib, sys
import numpy as np, onnxruntime, torch
images, found = np.load("images.npy"), {}
for path in pathlib.Path().glob("*.onnx"):
    session = onnxruntime.InferenceSession(path)
    classes = session.get_modelmeta().custom_metadata_map.get("classes", "null")
    found[path.name] = session.run(None, {"images": images})[0].tolist(), json.loads(classes)
for path in pathlib.Path().glob("*.pt2"):
    extra = {"classes": "null"}
    program = torch.export.load(path, extra_files=extra).module()
    found[path.name] = program(torch.from_numpy(images)).tolist(), json.loads(extra["classes"])
assert "rdfml_ext" not in sys.modules
print(json.dumps(found))
"""


def fitted(encoder, head=None):
    return rx.FewShotClassifier(encoder, head).fit(torch.rand(6, 3, 16, 16), ["b", "a", "c"] * 2)


def test_exported_files_run_without_this_library(pool, data, tmp_path):
    frozen = tiny("frozen", rx.ModelPool([pool[0]]), data).fit()
    ensemble = tiny(
        "resistance", pool, data, {"unify": "prediction-ensemble", "steps": 1}, val=None
    )
    centred = tiny("teapot", pool, data, {"steps": 1}, val=None).fit()
    models = {
        "frozen.onnx": fitted(frozen),
        "ensemble.onnx": fitted(ensemble.fit()),
        "encoder.onnx": centred,
        "frozen.pt2": frozen,
        "tuned.pt2": fitted(centred, FineTune(steps=1)),
        "anil.pt2": fitted(centred, Anil()),
    }
    for name, model in models.items():
        assert rx.export_model(model, tmp_path / name).error < 1e-4
    np.save(tmp_path / "images.npy", (images := torch.rand(7, 3, 16, 16)).numpy())
    done = subprocess.run([sys.executable, "-c", RUN_ELSEWHERE], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout)
    for name, model in models.items():
        torch.testing.assert_close(
            torch.tensor(found[name][0]), model(images), rtol=1e-3, atol=1e-4
        )
        assert found[name][1] == getattr(model, "classes", None)


@pytest.mark.parametrize("head", ["logistic", rx.learners.ProtoNet("cosine")], ids=str)
def test_plain_torch_export_takes_a_classifier(head):
    classifier = fitted(rx.nn.Encoder(rx.EncoderSpec(width=4, input_size=16)), head)
    images, batch = torch.rand(5, 3, 16, 16), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(classifier, (images[:2],), dynamic_shapes=batch)
    torch.testing.assert_close(program.module()(images), classifier(images))
    assert not any("rdfml" in str(node.target) for node in program.graph.nodes)


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_classifier_also_goes_through_strict_export_and_tracing(pool):
    classifier = fitted(rx.FrozenFeatures(rx.ModelPool([pool[0]])).fit())
    images = torch.rand(3, 3, 16, 16)
    strict = torch.export.export(classifier, (images,), strict=True).module()
    for converted in strict, torch.jit.trace(classifier, images):
        torch.testing.assert_close(converted(images), classifier(images))


def test_a_file_that_fails_its_check_replaces_nothing(tmp_path):
    class Differs(torch.nn.Flatten):
        def forward(self, x):
            return super().forward(x) + torch.compiler.is_exporting()

    (path := tmp_path / "a.pt2").write_text("earlier")
    with pytest.raises(rx.InputError, match="was not written: its outputs would be off"):
        rx.export_model(rx.nn.Encoder(rx.EncoderSpec("custom", input_size=4), Differs()), path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ["earlier"]
