"""What a release promises: its names keep working, and its files keep opening.

After adding to the public surface, write the pin again with `python test_promises.py`.
"""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer

import rdfml_ext as rx
from rdfml_ext.cli import app, main
from rdfml_ext.cli.train import METHODS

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
    for name, kind in METHODS.items():
        yield f"settings of {name}: " + " ".join(vars(kind.presets["fast"]))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rdfml {name} " + " ".join(
            flag for p in command.params for flag in p.opts + p.secondary_opts
        )


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()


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
