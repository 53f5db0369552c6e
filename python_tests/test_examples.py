import dataclasses
import difflib
import doctest
import inspect
import runpy
from pathlib import Path

import pytest
import torch

import rdfml_ext as rx

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("port", sorted(ROOT.glob("examples/ports/*.py")), ids=lambda p: p.stem)
def test_a_port_changes_five_lines_at_most_and_follows_its_originals_losses(port):
    plain = port.parent / "plain" / port.name
    changes = difflib.ndiff(plain.read_text().splitlines(), port.read_text().splitlines())
    assert 0 < sum(line.startswith("+") and line.strip() != "+" for line in changes) <= 5
    expected, found = (runpy.run_path(str(path))["losses"] for path in (plain, port))
    assert found == pytest.approx(expected, rel=5e-3)
    assert found[-1] < found[0]


def test_the_example_of_a_pool_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(ROOT / "examples/from_a_pool.py")
    assert found["after"].mean > found["before"].mean + 15
    assert found["frozen_score"].mean > found["before"].mean + 15
    assert found["answers"] == ["cat", "dog"]


def test_adversarial_querying_learns_to_withstand_its_attack(data):
    kind = runpy.run_path(ROOT / "bench/adversarial_querying.py")["AdversarialQuerying"]
    small = {"encoder": rx.EncoderSpec(width=16, input_size=16), "ways": 5, "attack_steps": 2}
    method = kind(data.train, config=kind.preset(steps=100, **small))
    method.prepare()
    before = rx.evaluate_robustness(method.encoder, data.test, attacks="pgd", episodes=3)
    after = rx.evaluate_robustness(method.fit(), data.test, attacks="pgd", episodes=3)
    assert after.worst.mean > before.worst.mean + 15


PUBLIC_CLASSES = {
    name: getattr(module, name)
    for module in (rx, rx.ops, rx.attacks, rx.inversion, rx.learners, rx.nn)
    for name in module.__all__
    if inspect.isclass(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_each_public_class_has_an_example_that_runs(name, pool, data):
    names = {"dataclasses": dataclasses, "torch": torch, "nn": torch.nn, "rx": rx}
    text = vars(PUBLIC_CLASSES[name])["__doc__"]
    names |= {"pool": pool, "data": data, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)


def test_every_public_name_is_described_for_the_api_reference():
    modules = rx, rx.ops, rx.attacks, rx.inversion, rx.learners, rx.nn
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert [name for name, value in public.items() if not value.__doc__] == []
