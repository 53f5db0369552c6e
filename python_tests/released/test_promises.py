"""What a release stored keeps opening, gives the answers that it gave, and resumes as it began."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rdfml_ext as rx
from rdfml_ext.cli import main
from rdfml_ext.pool.black_box import BlackBox
from rdfml_ext.training import METHODS, Run

HERE = Path(__file__).parent
COMMANDS = {
    f"{file.parts[-3]} {name}": (file.parent, name, command)
    for file in sorted(HERE.glob("format-*/methods/commands.json"))
    for name, command in json.loads(file.read_text()).items()
}


def without_settings(command):
    """A run needs none to resume, and format 1 had other names for some."""
    return [word for word in command.split() if not word.startswith("--set=")]


@pytest.mark.filterwarnings(
    "ignore:DRO rewards", "ignore:ROSY is rewarded", "ignore:the images that RESISTANCE"
)
@pytest.mark.parametrize("case", COMMANDS)
def test_each_methods_stored_run_opens_and_resumes_under_its_own_settings(
    case, tmp_path, monkeypatch
):
    folder, name, command = COMMANDS[case]
    monkeypatch.chdir(folder)
    expected, run = safetensors.torch.load_file("expected.safetensors"), Run(tmp_path / "run")
    if name in expected:
        scale = expected[name].abs().max().clamp(min=1)  # Rounding goes by a sum's largest terms.
        found = rx.load_encoder(name)(expected["images"])
        torch.testing.assert_close(found / scale, expected[name] / scale)
    shutil.copytree(name, run.folder)
    before, kind = run.records(), METHODS[run.description()["method"]]
    other = {"max_members": 1} if kind is rx.FrozenFeatures else {"precision": "bfloat16"}
    changed = {key: config.replace(other) for key, config in kind.presets.items()}
    monkeypatch.setattr(kind, "presets", changed)
    monkeypatch.setattr(
        kind, "fit", lambda self, *a, fit=kind.fit, **k: used.append((fit(self, *a, **k), self))
    )
    used = []
    assert main([*without_settings(command), f"--out={run.folder}", "--resume"]) == 0
    [(encoder, method)] = used
    assert method.config.replace(other) != method.config
    audited = (
        "--select=rosy" in command and "--no-screening" not in command and "format-1" not in case
    )
    stored = json.loads((folder / name / "run.json").read_text())
    limits = None if "resistance" in name else stored.get("detail_limits")
    assert encoder.detail_limits == (limits and (*limits, 0.0))
    if "screening" in stored:
        audited = any(verdict["trigger"] for verdict in stored["screening"])
    if hasattr(method, "pool"):
        opened = [teacher for teacher in method.pool if not teacher.answers_only]
        assert any(teacher.load().guard for teacher in opened) == audited
    if hasattr(method.config, "recovery") and stored["format"] < 3:
        assert method.config.recovery.patches is None
    if hasattr(method.config, "rosy"):
        assert (method.config.rosy.smooth, method.config.rosy.lr) == (False, None)
    assert run.records()[: len(before)] == before
    assert run.records()[-1]["step"] == getattr(method, "total_steps", 1)
    assert torch.equal(rx.load_encoder(run.folder)(expected["images"]), encoder(expected["images"]))
    # Training amplifies rounding, so only what is chosen or averaged must end as the release did.
    if name.startswith(("frozen", "average", "random")) and f"{name}, resumed" in expected:
        torch.testing.assert_close(encoder(expected["images"]), expected[f"{name}, resumed"])


@pytest.mark.filterwarnings("ignore:finetune cannot tune")
@pytest.mark.parametrize(
    "file", sorted(HERE.glob("format-*/classifiers/*")), ids=lambda path: path.stem
)
def test_a_stored_classifier_gives_the_answers_that_it_gave(file, tmp_path):
    expected = safetensors.torch.load_file(file.parents[1] / "answers.safetensors")
    images, classifier = expected["images"], rx.load_classifier(file)
    classifier.save(tmp_path / "again.safetensors")
    for opened in classifier, rx.load_classifier(tmp_path / "again.safetensors"):
        found = opened(images), *opened.assess(images, reject=0.3)
        wanted = [expected[f"{file.stem}: {key}"] for key in ("logits", "probabilities", "unknown")]
        torch.testing.assert_close(list(found), wanted, rtol=1e-3, atol=1e-4)
        if (key := f"{file.stem}: logits of files") in expected:
            torch.testing.assert_close(
                opened(file.parents[1] / "photos"), expected[key], rtol=1e-3, atol=1e-4
            )
    assert classifier.add(images[:1], "new").classes == [7, "cat", "dog", "new"]


@pytest.mark.parametrize(
    "stored", [HERE / "format-1", HERE / "format-2"], ids=lambda path: path.name
)
def test_a_stored_pool_and_run_open_and_the_run_resumes(stored, tmp_path):
    expected = safetensors.torch.load_file(stored / "expected.safetensors")
    images = expected["images"]
    torch.testing.assert_close(
        rx.ModelPool.from_folder(stored / "pool")[0].load()(images), expected["logits"]
    )
    torch.testing.assert_close(rx.load_encoder(stored / "run")(images), expected["embeddings"])
    run = shutil.copytree(stored / "run", tmp_path / "run")
    arguments = without_settings((stored / "arguments.txt").read_text())
    assert main([*arguments, f"--pool={stored / 'pool'}", f"--out={run}", "--resume"]) == 0
    assert [
        json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()
    ] == [3, 6]


def test_answers_that_format_4_paid_for_are_not_bought_again(tmp_path, monkeypatch):
    """The run was stopped between its teacher's eight answers and its next checkpoint."""
    folder, name, command = COMMANDS["format-4 distill-asking"]
    monkeypatch.chdir(folder)
    shown, forward = [], BlackBox.forward
    monkeypatch.setattr(BlackBox, "forward", lambda box, x: shown.extend(x) or forward(box, x))

    def queries(run):
        shown.clear()
        assert main([*without_settings(command), f"--out={run}", "--resume"]) == 0
        return len(shown)

    paid, unpaid = (shutil.copytree(name, tmp_path / own) for own in ("paid", "unpaid"))
    shutil.copy("distill-asked/answers.sqlite", paid)
    assert queries(unpaid) - queries(paid) == 8
    with sqlite3.connect(paid / "answers.sqlite") as database:
        assert database.execute("SELECT COUNT(*) FROM replies").fetchone() == (8,)
