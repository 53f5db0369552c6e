"""The manual's code runs, on stand-ins for what it names, and its links lead somewhere."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import TINY, clusters, same_weights, shapes, write_class_folders, write_photos

import rdfml_ext as rx
from rdfml_ext._support.settings import explain

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/ports/README.md"])
BIRDS = [f"{bird}/{i}.jpg" for bird in ("robin", "wren") for i in range(12)]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def run(blocks, **names):
    code = re.sub(r'"(hf|timm|torchvision):.*?"', '"toy:8"', "\n".join(blocks))
    exec(code, found := {"__name__": "__main__", "rx": rx, "F": torch.nn.functional} | names)
    return SimpleNamespace(**found)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short_runs(monkeypatch):
    short = rx.PoolDistillation.presets["fast"].replace(TINY["distill"])
    monkeypatch.setitem(rx.PoolDistillation.presets, "fast", short)


@pytest.fixture
def loop():
    """What a reader's own training loop holds."""
    layers = {"conv1": torch.nn.Conv2d(3, 8, 3), "bn1": torch.nn.BatchNorm2d(8)}
    layers |= {"relu": torch.nn.ReLU(), "flat": torch.nn.Flatten(), "fc": torch.nn.Linear(288, 4)}
    model, images = torch.nn.Sequential(), torch.rand(6, 3, 8, 8)
    for name, layer in layers.items():
        model.add_module(name, layer)
    return {"model": model.eval(), "images": images, "labels": model(images).argmax(1)}


def test_the_readme(loop, pool_folder, short_runs):
    shutil.copytree(pool_folder, "models")
    write_photos(Path("my_classes"), clusters([12] * 2, 1, 0.2)[0], BIRDS)
    write_photos(Path("photos"), clusters([1], 2, 0.2)[0], ["new.jpg"])
    tasks = {"support": torch.randn(2, 5, 4), "query": torch.randn(2, 3, 4)}
    found = run(python_blocks("README.md"), **loop, **tasks, support_labels=torch.arange(5))
    assert found.logits.shape == (2, 3, 5)
    assert torch.equal(found.broken, found.fast(found.adv).argmax(1) != found.labels)
    assert found.classifier.predict("photos") == ["robin"]


def test_the_way_in_to_the_kernels(loop, native):
    found = run(python_blocks("docs/kernels.md")[:2], **loop, torch=torch)
    assert found.made.grad.any()
    assert (found.attacked - found.images).abs().max() == pytest.approx(8 / 255, rel=1e-3)
    assert found.broken.shape == found.labels.shape


def test_the_pages_on_ops_attacks_and_fusion(loop, native):
    mean, std = torch.full((3, 1, 1), 0.5), torch.full((3, 1, 1), 0.25)
    clean, classes = (loop["images"] - mean) / std, (loop["labels"] + 1) % 4
    step = {"mean": mean, "std": std, "clean": clean, "adv": clean, "grad": torch.randn_like(clean)}
    pages = (python_blocks(f"docs/{page}.md") for page in ("ops", "attacks", "fuse"))
    blocks = [block.replace("10_000", "20") for own in pages for block in own]
    blocks += python_blocks("docs/kernels.md")[2:]
    found = run(blocks, **loop, **step, targets=loop["labels"], classes=classes)
    assert ((found.adv - clean) * std).abs().max() == pytest.approx(2 / 255, rel=1e-3)
    assert (found.adversarial - found.images).abs().max() == pytest.approx(8 / 255, rel=1e-3)
    assert len(found.radii) == len(found.images)
    torch.testing.assert_close(found.logits, found.model(found.images))


def test_the_page_on_runs(pool_folder, short_runs):
    shutil.copytree(pool_folder, "models")
    write_class_folders(Path("images"), shapes())
    found = run([block.replace("20_000", "3") for block in python_blocks("docs/runs.md")])
    assert (found.method.finished, found.method.encoder.spec.width) == (True, 64)
    assert same_weights(rx.load_encoder("runs/a"), found.encoder)


def test_the_page_on_pools(pool_folder, short_runs):
    shutil.copytree(pool_folder, "models")
    asked = []
    service = SimpleNamespace(classify=lambda image: asked.append(1) or image.mean((1, 2)))
    model = rx.nn.Conv4(8, 3, input_size=64)
    given = {"model": model, "mean": 0.5, "std": 0.25, "my_backbone": None, "service": service}
    found = run(python_blocks("docs/pools-and-data.md"), **given)
    assert len(found.pool) == 4 + 6
    assert 0 < len(asked) <= 6000
    assert rx.load_encoder("runs/asked").dim == found.encoder.dim


def test_the_page_on_photos_does_what_it_says():
    write_photos(Path("birds"), clusters([12] * 2, 1, 0.2)[0], BIRDS)
    write_photos(Path("inbox"), clusters([12] * 2, 2, 0.2)[0], BIRDS)
    found = run(python_blocks("docs/photos.md"))
    assert sum(a == b.split("/")[0] for a, b in zip(found.answers, BIRDS, strict=True)) >= 20
    assert found.review.accuracy == 1
    assert found.answer == "robin"


def test_the_tutorial_on_teapot():
    shorter = {"models=10": "models=3", "steps=100": "steps=30", "steps=300": "steps=8"}
    shorter |= {"seeds=3": "seeds=2, episodes=20", '"fade": 0.0': '"recovery.images.steps": 2'}
    code = "\n".join(python_blocks("docs/building-on-teapot.md"))
    table = run([re.sub("|".join(shorter), lambda found: shorter[found[0]], code)]).table
    assert [row["method"] for row in table.rows] == ["TEAPOT"] * 2 + ["mine"] * 2
    assert table.rows[0]["scores"] != table.rows[2]["scores"]


def test_the_tests_that_the_manual_names_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/papers.md").read_text()))
    source = "".join(file.read_text() for file in ROOT.glob("python_tests/**/*.py"))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", source))


def test_the_config_in_the_guide_to_extending_keeps_its_description():
    config = run(python_blocks("docs/extending.md")).MyConfig()
    assert ("margin", 0.5, "How far apart classes are pushed.") in explain(config)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
