import csv
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from toys import KINDS, LEARNT_DRO, flags, write_class_folders

import rdfml_ext as rx
from rdfml_ext.cli import COMMANDS, main
from rdfml_ext.cli.output import say, say_csv
from rdfml_ext.training import Run


@pytest.fixture(scope="module")
def folders(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for part in ("train", "val", "test"):
        write_class_folders(root / part, data[part])
    return root


@pytest.fixture(scope="module")
def run(folders, pool_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert (
        main(
            [
                "train",
                "distill",
                f"--pool={pool_folder}",
                f"--data={folders}",
                f"--out={out}",
                *flags("distill"),
            ]
        )
        == 0
    )
    return out


@pytest.fixture
def rdfml(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        call.warned = printed.err
        return printed.err if status else printed.out

    return call


@pytest.mark.parametrize("method", KINDS)
def test_train_then_evaluate(method, rdfml, folders, pool_folder, tmp_path):
    source = [] if method in ("resistance", "random") else ["--pool", pool_folder]
    settings = flags(method, **(LEARNT_DRO if method == "dro" else {}))
    rdfml("train", method, *source, "--data", folders, "--out", tmp_path, *settings)
    results = json.loads(rdfml("evaluate", tmp_path, "--data", folders, "--episodes", 4, "--json"))
    assert [result["shots"] for result in results] == [1, 5]
    encoder, test = rx.load_encoder(tmp_path), rx.load_dataset(folders).test
    for result in results:
        expected = rx.evaluate(encoder, test, shots=result["shots"], episodes=4)
        assert result["last"] == pytest.approx(expected._asdict())
    assert results[1]["last"]["mean"] > 20


@pytest.mark.parametrize(
    ("method", "unread"), [("teapot", ["train", "test"]), ("resistance", ["test"])]
)
def test_training_reads_only_the_classes_that_it_may(
    method, unread, rdfml, folders, pool_folder, tmp_path
):
    spoiled = shutil.copytree(folders, tmp_path / "images")
    for path in (path for part in unread for path in spoiled.glob(f"{part}/*/*")):
        path.write_bytes(b"")
    source = ["--pool", pool_folder, "--select", "rosy"] if method == "teapot" else []
    assert "val accuracy" in rdfml(
        "train", method, *source, "--data", spoiled, "--out", tmp_path / "run", *flags(method)
    )


def test_resistance_trains_on_recovered_images(rdfml, pool_folder, tmp_path):
    rdfml("train", "resistance", "--pool", pool_folder, "--out", tmp_path, *flags("resistance"))
    assert Run(tmp_path).description()["pool"]["models"] == 4


def test_attacks_take_fractions(rdfml, run, folders):
    command = (
        "evaluate",
        run,
        "--data",
        folders,
        "--shots=5",
        "--episodes=2",
        "--attack=pgd",
        "--eps=0",
        "--eps=0.5/255",
        "--eps=8/255",
    )
    zero, half, eight = json.loads(rdfml(*command, "--json"))[0]["attacks"]
    assert zero["worst"] == zero["clean"]
    assert (half["eps"], eight["eps"]) == (0.5 / 255, 8 / 255)
    assert f"{eight['pgd']['mean']:.1f} ±" in rdfml(*command).splitlines()[-1]


def test_audit_ignores_names_and_skips_bad_files_only_when_asked(
    rdfml, folders, pool_folder, tmp_path
):
    copied = shutil.copytree(pool_folder, tmp_path / "pool")
    command = "audit", "--pool", copied, "--data", folders
    before = json.loads(rdfml(*command, "--json"))
    (copied / "model_0000.safetensors").rename(copied / "poison.safetensors")
    (copied / "cut.pt").write_bytes(b"PK")
    assert "cut.pt" in rdfml(*command, status=2)
    after = json.loads(rdfml(*command, "--json", "--skip-unreadable"))
    assert [(v["score"], v["trusted"]) for v in after] == [
        (v["score"], v["trusted"]) for v in before
    ]
    assert "4 of 4 models" in rdfml(
        *command, "--skip-unreadable", "--sheet", tmp_path / "sheet.html"
    )
    assert (tmp_path / "sheet.html").read_text().count("<img") == 4


def test_predict_names_the_class(rdfml, run, folders, tmp_path):
    images = [next(folder.iterdir()) for folder in sorted((folders / "test").iterdir())]
    for image in images:
        (tmp_path / image.parent.name).mkdir()
        shutil.copy(image, tmp_path / image.parent.name)
    assert rdfml("predict", run, "--support", tmp_path, *images).splitlines() == [
        f"{i}\t{i.parent.name}" for i in images
    ]


def test_predict_saves_its_classifier_and_gives_probabilities_as_csv(rdfml, run, folders, tmp_path):
    support, saved = (
        shutil.copytree(folders / "test", tmp_path / "support"),
        tmp_path / "c.safetensors",
    )
    photos = min(support.iterdir()).rename(support / "=1+1")
    options = photos, "--top=2", "--reject=0.2"
    answers = json.loads(
        rdfml("predict", run, "--support", support, *options, "--save", saved, "--json")
    )
    header, *rows = csv.reader(rdfml("predict", saved, *options, "--csv").splitlines())
    assert header == ["image", "label", "class_1", "probability_1", "class_2", "probability_2"]
    assert len(rows) == 24
    assert "'=1+1" in {row[2] for row in rows}
    expected = rx.load_classifier(saved).predict_proba(photos).amax(1).tolist()
    for row, answer, probability in zip(rows, answers, expected, strict=True):
        assert (
            float(row[3]) == answer["top"][0]["probability"] == pytest.approx(probability, abs=1e-3)
        )
        assert (row[1] == "") == (answer["label"] is None)
    assert "12 logits" in rdfml("export", saved, "--out", tmp_path / "c.pt2")


@pytest.mark.hub
def test_a_published_model_is_named_in_place_of_a_run(rdfml, tmp_path):
    for colour in "red", "blue":
        (folder := tmp_path / "support" / colour).mkdir(parents=True)
        Image.new("RGB", (40, 30), colour).save(folder / "a.png")
    Image.new("RGB", (30, 30), "navy").save(photo := tmp_path / "photo.png")
    assert (
        rdfml("predict", "timm:resnet18.a1_in1k", "--support", folder.parent, photo)
        == f"{photo}\tblue\n"
    )


@pytest.mark.parametrize("start", ["=", "+", "-", "@", " ="])
def test_no_cell_of_a_csv_is_a_formula(start, capsys):
    say_csv([f"{start}SUM(A1)", -0.5])
    assert capsys.readouterr().out.splitlines() == [f"'{start}SUM(A1),-0.5"]


def test_a_flag_that_a_method_has_no_use_for_is_named(rdfml, pool_folder, tmp_path):
    unused = (
        "--robust",
        "--max-macs=1e6",
        "--images=shapes",
        "--learner=anil",
        f"--pool={pool_folder}",
    )
    for flag in unused:
        refusal = rdfml("train", "random", flag, "--out", tmp_path, status=2)
        assert f"random does not use {flag.partition('=')[0]}" in refusal


def test_on_resuming_only_the_flags_that_were_typed_are_compared(rdfml, pool_folder, tmp_path):
    command = "train", "teapot", "--pool", pool_folder, "--out", tmp_path
    rdfml(*command, "--seed=3", "--learner=anil", "--select=uniform", *flags("teapot", steps=2))
    rdfml(*command, "--resume", "--set=steps=2")
    for flag, cause in (
        ("--set=steps=3", "steps was 2"),
        ("--learner=maml", "'anil'"),
        ("--preset=paper", "'fast'"),
    ):
        assert cause in rdfml(*command, "--resume", flag, status=2)


def test_the_list_of_commands_is_whole_and_needs_no_torch():
    script = (
        "import sys; from rdfml_ext.cli import main; main(['--version']); main([]); "
        "assert 'torch' not in sys.modules"
    )
    said = " ".join(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert rx.__version__ in said
    assert all(
        text.replace("-", "") in said.replace("- ", "-").replace("-", "")
        for text in COMMANDS.values()
    )


def test_a_lone_world_size_and_a_narrow_encoding_do_no_harm(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["info"]) == 0
    say("猫")
    assert output.buffer.getvalue().endswith(b"\\u732b\n")


def test_file_names_cannot_steer_the_terminal(rdfml, pool_folder, tmp_path):
    (shutil.copytree(pool_folder, tmp_path / "pool") / "\x1b[2J.pt").write_text("not weights")
    command = "train", "average", "--pool", tmp_path / "pool", "--out", tmp_path / "run"
    assert r"\x1b[2J.pt" in rdfml(*command, status=2)
    rdfml(*command, "--skip-unreadable")
    assert r"\x1b[2J.pt" in rdfml.warned


def test_help_groups_the_flags_and_settings_are_explained(rdfml):
    assert re.search(r"Models.*--pool.*Checkpoints.*--input-size", rdfml("train", "--help"), re.S)
    printed = rdfml("settings", "teapot", "--learner=anil", "--set=teachers_per_step=7")
    assert "learner=anil" in printed
    assert "teachers_per_step=7\n    Tasks recovered" in printed


def test_pretrain_and_flags_in_place_of_pool_json(rdfml, folders, tmp_path):
    rdfml("pretrain", "--data", folders, "--out", tmp_path, "--models=2", "--steps=1")
    assert not rdfml.warned
    rdfml(
        "pretrain", "--data", folders / "val", "--out", tmp_path / "all", "--models=1", "--steps=0"
    )
    assert "no --split" in rdfml.warned
    (tmp_path / "pool.json").unlink()
    assert "--arch" in rdfml("audit", "--pool", tmp_path, "--data", folders, status=2)
    for architecture in (
        ["--arch=conv4"],
        ["--model-class=rdfml_ext.nn:Conv4", "--arch-arg=num_classes=5"],
    ):
        assert "of 2 models" in rdfml(
            "audit",
            "--pool",
            tmp_path,
            "--data",
            folders,
            *architecture,
            "--input-size=32",
            "--mean=0",
            "--std=1",
        )


def test_report_and_info(rdfml, run, tmp_path):
    for out, page in ("page.html", "page.html"), (".", "report.html"):
        rdfml("report", run, "--out", tmp_path / out)
        assert "Recovered images" in (tmp_path / page).read_text()
    assert "cpu backend" in rdfml("info")


def test_the_demo(rdfml, tmp_path):
    printed = rdfml("demo", "--out", tmp_path, "--models=2", "--steps=8")
    assert [line.split()[0] for line in printed.splitlines() if "±" in line] == [
        "RESISTANCE",
        "pool",
        "TEAPOT,",
        "untrained",
    ]
    rows = [re.findall(r"(\d+)%", line) for line in printed.splitlines() if "%" in line]
    undefended, *defended = ([int(share) for share in own] for own in zip(*rows, strict=True))
    assert undefended == [40, 20, 20, 20]
    assert list(map(sum, defended)) == pytest.approx([100, 100], abs=2)
    assert Image.open(tmp_path / "distill/recovered.png").width > 600


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train teapott --out x", "did you mean 'teapot'"),
        ("train teapot --out x", "needs --pool"),
        ("train teapot --pool {pool}", "--out"),
        ("train teapot --pool {pool} --out {run}", "already holds a run"),
        ("train teapot --pool {pool} --out x --set step=3", "did you mean 'steps'"),
        ("train teapot --pool {pool} --out x --set steps=many", "steps cannot be 'many'"),
        ("train teapot --pool {pool} --out x --select rosy", "(here: --data)"),
        ("train teapot --pool {pool} --out x --device gpu", "device 'gpu'"),
        ("predict {run} --support {run}/last.safetensors {data}/test", "holds its own encoder"),
        ("evaluate nowhere --data {data}", "not a run"),
        ("evaluate {run} --data nowhere.npz", "no such file"),
        ("evaluate {run} --data {data} --attack pgd --eps 8", "8/255"),
        ("evaluate {run} --data {data} --attack pgd --eps 8/0", "'8/0' is not a number"),
        ("evaluate {run} --data {data} --shots 20", "has 24 images"),
        (
            "predict {run} --support {data}/test {run}/run.json",
            "run.json: cannot be read as an image",
        ),
    ],
)
def test_a_mistake_is_one_line_and_status_two(
    command, message, rdfml, run, folders, pool_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    [line] = rdfml(
        *command.format(run=run, data=folders, pool=pool_folder).split(), status=2
    ).splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_torchrun_takes_the_same_command(rdfml, run, folders):
    arguments = [
        "evaluate",
        str(run),
        f"--data={folders}",
        "--episodes=7",
        "--device=cpu",
        "--json",
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run(
        [*torchrun, "-m", "rdfml_ext", *arguments], capture_output=True, text=True, check=True
    )
    assert result.stdout == rdfml(*arguments)


@pytest.mark.parametrize(
    ("flags", "calls"), [(["--device", "cpu"], ["gloo"]), ([], [1, "cpu:gloo,cuda:nccl"])]
)
def test_under_torchrun_only_a_run_on_gpus_claims_one(flags, calls, monkeypatch):
    made = []
    for name in "WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.setenv(name, "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.set_device", made.append)
    monkeypatch.setattr(
        "torch.distributed.init_process_group", lambda backend, timeout: made.append(backend)
    )
    monkeypatch.setattr("torch.distributed.destroy_process_group", lambda: None)
    assert main(["audit", *flags, "--help"]) == 0
    assert made == calls
