"""What a release promises: its names keep working, and its files keep opening.

After adding to the public surface, write the pin again with `python test_promises.py`.
"""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer

import rdfml_ext as rx
from rdfml_ext.cli import app, main
from rdfml_ext.training import METHODS, Run

HERE = Path(__file__).parent


def parameters(function):
    found = inspect.signature(function).parameters.values()
    plain = (p.replace(annotation=p.empty) for p in found)
    return str(inspect.Signature(list(plain)))


def surface():
    for module in (rx, rx.ops, rx.ops.reference, rx.attacks, rx.inversion, rx.learners, rx.nn):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield path + parameters(value)
            elif inspect.isclass(value):
                yield path
                for member, function in inspect.getmembers(value, inspect.isroutine):
                    own = getattr(function, "__module__", None) or ""
                    if own.startswith("rdfml_ext") and (
                        member[0] != "_" or member in ("__init__", "__call__")
                    ):
                        yield f"{path}.{member}{parameters(function)}"
    for name in sorted(
        name for name in METHODS if METHODS[name].__module__.startswith("rdfml_ext")
    ):
        config = METHODS[name].preset()
        keys = [field.name for field in dataclasses.fields(config)] + list(config.former_names)
        yield f"settings of {name}: " + " ".join(keys)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rdfml {name} " + " ".join(
            flag for p in command.params for flag in p.opts + p.secondary_opts
        )


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()


# These say only how a GPU does the same work.
NEW_DEFAULTS = {
    ("rdfml_ext.inversion.Recovery.__init__", "stack=16"): "stack=None",
    ("rdfml_ext.inversion.Recovery.__init__", "cuda_graph=False"): "cuda_graph=True",
}


def parsed(line):
    """A line's name; its positional parameters, with their defaults; and the rest of its words."""
    if match := re.fullmatch(r"([\w.]+)\((.*)\)", line):
        words = re.split(r", (?![^(]*\))", match[2]) if match[2] else []
        star = next((i for i, word in enumerate(words) if word[0] == "*"), len(words))
        return match[1], words[:star], set(words[star:]) - {"*"}
    name, words = re.fullmatch(r"(settings of \w+:|rdfml \w+|\S+)(.*)", line).groups()
    return name, [], set(words.split())


@pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def test_every_call_that_a_release_took_is_still_taken(stored):
    now = {name: rest for name, *rest in map(parsed, surface())}
    for name, positional, named in map(parsed, (stored / "surface.txt").read_text().splitlines()):
        own, own_named = now[name]
        for old, new in zip(positional, own[: len(positional)], strict=True):
            assert new == NEW_DEFAULTS.get((name, old), old) or new.startswith(f"{old}="), name
        assert all("=" in added for added in own[len(positional) :]), name
        assert named <= own_named | set(own), name


COMMANDS = {
    f"{file.parts[-3]} {name}": (file.parent, name, command)
    for file in sorted(HERE.glob("format-*/methods/commands.json"))
    for name, command in json.loads(file.read_text()).items()
}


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
    changed = {key: config.replace(precision="bfloat16") for key, config in kind.presets.items()}
    monkeypatch.setattr(kind, "presets", changed)
    monkeypatch.setattr(
        kind, "fit", lambda self, *a, fit=kind.fit, **k: used.append((fit(self, *a, **k), self))
    )
    used = []
    assert main([*command.split(), f"--out={run.folder}", "--resume"]) == 0
    [(encoder, method)] = used
    assert method.config.precision == "auto" or name.startswith("frozen")  # which ignores it
    assert not hasattr(method.config, "recovery") or method.config.recovery.patches is None
    assert run.records()[: len(before)] == before
    assert run.records()[-1]["step"] == method.total_steps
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
    assert classifier.add(images[:1], "new").classes == [7, "cat", "dog", "new"]


@pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_pool_and_run_open_and_the_run_resumes(stored, tmp_path):
    expected = safetensors.torch.load_file(stored / "expected.safetensors")
    images = expected["images"]
    torch.testing.assert_close(
        rx.ModelPool.from_folder(stored / "pool")[0].load()(images), expected["logits"]
    )
    torch.testing.assert_close(rx.load_encoder(stored / "run")(images), expected["embeddings"])
    run = shutil.copytree(stored / "run", tmp_path / "run")
    arguments = (stored / "arguments.txt").read_text().split()
    assert main([*arguments, f"--pool={stored / 'pool'}", f"--out={run}", "--resume"]) == 0
    assert [
        json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()
    ] == [3, 6]


if __name__ == "__main__":
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in surface()))
