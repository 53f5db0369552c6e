"""The manual's shell commands run, at small budgets and on stand-ins for what they name."""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from toys import clusters, flags, shapes, tiny, write_class_folders, write_photos

import rdfml_ext as rx
from rdfml_ext.cli import main

ROOT = Path(__file__).parents[1]
BIRDS = [f"{bird}/{i}.jpg" for bird in ("robin", "wren") for i in range(12)]
BUDGETS = {
    "pretrain": ["--models=2", "--steps=2"],
    "train distill": flags("distill"),
    "train ./mine.py:Mine": flags("teapot"),
    "evaluate": ["--episodes=4", "--attack-episodes=1"],
    "report": ["--episodes=1"],
}


def commands(page, *programs):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    lines = re.sub(r"(hf|timm):\S+", "toy:8", blocks).splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [own for own in words if not programs or own[0] in programs]


def budget(arguments):
    line = " ".join(arguments)
    return [flag for start, own in BUDGETS.items() if line.startswith(start) for flag in own]


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
JOBS = runpy.run_path(str(ROOT / "bench/jobs.py"))["JOBS"]
BENCHMARKS = [words[1:] for page in PAGES for words in commands(page, "python")]
BENCHMARKS += [shlex.split(f"bench/{job.command}") for job in JOBS.values()]


@pytest.fixture(scope="module")
def stand_ins(pool_folder, pool, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("reader")
    for name in "models", "pools/cifar-fs", "pools/off-domain":
        shutil.copytree(pool_folder, root / name)
    write_class_folders(root / "images", shapes())
    for seed, name in enumerate(("birds", "inbox"), 1):
        write_photos(root / name, clusters([12] * 2, seed, 0.2)[0], BIRDS)
    (root / "mine.py").write_text("import rdfml_ext as rx\nclass Mine(rx.Teapot): pass\n")
    tiny("distill", pool, data).fit(root / "runs/a")
    return root


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page, "rdfml")], ids=lambda page: page.name
)
def test_each_pages_commands_run_in_order(page, stand_ins, monkeypatch, capsys):
    monkeypatch.chdir(stand_ins)
    for program, *arguments in commands(page, "rdfml", "torchrun"):
        if program == "rdfml":
            assert main([*arguments, *budget(arguments)]) == 0, capsys.readouterr().err
            continue
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
        own = arguments[arguments.index("-m") :]
        subprocess.run([*launcher, *own, *budget(own[2:]), "--device=cpu"], check=True)


def test_every_other_command_installs_or_is_a_target_of_make():
    """`.ci/run` itself installs, and makes the targets."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for words in (words for page in PAGES for words in commands(page)):
        if "make" in words:
            assert words[words.index("make") + 1] in targets
        else:
            assert words[0] in ("rdfml", "torchrun", "python") or words[:2] == ["pip", "install"]


def run_script(arguments, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


@pytest.mark.parametrize("arguments", BENCHMARKS, ids=" ".join)
def test_each_benchmark_takes_its_flags(arguments, monkeypatch):
    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda own: sys.exit(parse(own)))
    with pytest.raises(SystemExit) as stop:
        run_script(arguments, monkeypatch)
    assert isinstance(stop.value.code, argparse.Namespace)


@pytest.mark.parametrize(
    ("suite", "row", "figure"),
    [
        ("long", "V", "VARIATION, transductive"),
        ("paper-to-fast", "replay guided by the teachers", "validation"),
        ("poison", "ROSY under our rules", "RSR, %"),
    ],
)
def test_a_suite_runs_and_is_not_run_again(suite, row, figure, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(stand_ins)
    arguments = ["bench/accuracy.py", suite, "--data=images", "--split=auto", "--pools=pools"]
    arguments += [f"--only=^{row}$", "--seeds=1", f"--out={tmp_path}", "--set=steps=2"]
    arguments += ["--set=recovery.images.steps=1", "--set=encoder.input_size=16"]
    run_script(arguments, monkeypatch)
    first = json.loads((tmp_path / f"{suite}.json").read_text())["results"]
    assert figure in first[row][0]["figures"]
    monkeypatch.setattr("rdfml_ext.compare", None)
    run_script(arguments, monkeypatch)
    assert json.loads((tmp_path / f"{suite}.json").read_text())["results"] == first


def test_full_supervision_scores_images_that_it_did_not_train_on(data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    score = runpy.run_path(str(ROOT / "bench/full_supervision.py"))["score"]
    task, trained_on = data.train.subset(range(2), 18), []
    monkeypatch.setattr(
        rx.Resistance, "_image_sets", lambda own: trained_on.append(own.train) or []
    )
    found = score(task, steps=2)
    assert len(trained_on[0]) == 30
    assert found["AutoMargin"] <= found["clean"]
