"""What `test_pretend_device.py` runs, each in a process of its own."""

import copy
import functools

import torch
from pretend_device import counting, pretend_device
from torch import nn
from toys import KINDS, shapes, tiny

import rdfml_ext as rx


def _inputs(pool_folder):
    torch.set_num_threads(1)
    pool = rx.ModelPool(list(rx.ModelPool.from_folder(pool_folder))[:2])
    return pool, rx.load_dataset(shapes(20, 8), "auto")


def trains_and_resumes(name, pool_folder, out):
    pool, data = _inputs(pool_folder)
    changes = {} if name in ("frozen", "average", "random") else {"steps": 2}
    val = data.val if name in ("frozen", "distill") else None

    with pretend_device() as device:
        first = tiny(name, pool, data, changes, device=device, val=val)
        first.fit(out)
        again = tiny(name, pool, data, changes, device=device, val=val)
        encoder, images = again.fit(out, resume=True), torch.rand(2, 3, 16, 16)
        if changes:
            again.step()
            encoder = first.encoder
        found = encoder(images.to(device)).cpu()
        if name == "teapot":  # A student that is on the device must not split the encoder.
            student = rx.nn.Conv4(8, input_size=16).to(device)
            assert all(
                t.is_cpu for t in rx.load_encoder(out, student=student).state_dict().values()
            )
    torch.testing.assert_close(found, rx.load_encoder(out)(images), rtol=1e-3, atol=1e-3)


def runs_without_float64(pool_folder):
    pool, data = _inputs(pool_folder)
    task = {"ways": 2, "shots": 2, "queries": 2, "episodes": 1, "allow_seen": True}
    with pretend_device(like_mps=True) as device:
        for name in KINDS:
            changes = {} if name in ("frozen", "average", "random") else {"steps": 1}
            method = tiny(name, pool, data, changes, device=device, val=None)
            encoder = method.fit()
        encoder = tiny("teapot", pool, data, {"steps": 1}, device=device, select=None).fit()
        for head in "logistic", "auto":
            rx.evaluate_robustness(encoder, data.test, head=head, **task)
            assert rx.FewShotClassifier(encoder, head).fit(data.test).review().accuracy > 0


def steps_wait_once(pool_folder):
    pool, data = _inputs(pool_folder)
    quiet = [
        ("distill", {"rounds": 1, "robust_weight": 1}),
        ("teapot", {"task_budget": 2}),
        ("resistance", {"attack": "n-fgsm"}),
        ("resistance", {"attack": "pgd", "attack_steps": 2}),
    ]
    with pretend_device() as device:
        for name, changes in quiet:
            method = tiny(name, pool, data, changes, device=device, val=None)
            for _ in range(3):
                method.step()
            with counting() as counts:
                method.step()
            assert counts.syncs.total() == 1, (name, counts.syncs)


def _count(work):
    for _ in range(3):
        with counting() as counts:
            work()
    return counts


def keeps_to_the_launch_budgets():
    torch.set_num_threads(1)
    pool = rx.ModelPool(rx.Teacher(rx.nn.Conv4(4, 5), input_size=32) for _ in range(16))
    brief = {"anchors": 66, "images_per_round": 8, "labellers": 2, "batch": 4}
    config = rx.PoolDistillation.preset().replace(brief)
    with pretend_device() as device:
        jobs = [(teacher, teacher) for teacher in range(16)]
        inversion = rx.inversion.Recovery(per_class=1).prepare(pool, jobs, 32, device, "auto")
        distillation = rx.PoolDistillation(pool, images="shapes", config=config, device=device)
        for work, launches, waits in (inversion.step, 250, 0), (distillation.step, 150, 1):
            counts = _count(work)
            assert counts.launches.total() <= launches, counts.launches
            assert counts.syncs.total() == waits, counts.syncs

        layers = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        plain = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        x, grad = (
            torch.rand(2, 8, n, n).to(device, memory_format=torch.channels_last) for n in (8, 4)
        )

        def run(block, training, backward):
            block.train(training).requires_grad_(training).zero_grad()
            y = block(x.detach().requires_grad_(backward))
            if backward:
                y.backward(grad)

        for mode in (True, True), (False, True), (False, False):
            ours, theirs = (
                _count(functools.partial(run, block, *mode)).launches
                for block in (rx.nn.fuse(plain), plain)
            )
            assert "rdfml::norm_act" in ours
            assert ours.total() <= theirs.total(), (ours, theirs)


def scores_classifies_and_attacks(pool_folder, out):
    pool, data = _inputs(pool_folder)
    encoder = rx.nn.Encoder(rx.EncoderSpec(width=4, input_size=16)).eval()
    images, labels = data.test.load(torch.arange(16)), data.test.targets[:16]
    task = {"ways": 2, "shots": 2, "queries": 2, "episodes": 2}

    def results(encoder, device):
        found = [rx.evaluate(encoder, data.test, **task).mean]
        found.append(
            rx.evaluate_robustness(
                encoder, data.test, attacks={"pgd": rx.attacks.PGD(steps=2)}, **task
            ).worst.mean
        )
        found.append(rx.audit(pool, data.val, device=device)[0].score)
        for head in "nearest-mean", rx.learners.Maml(0.1, 1, 1):
            classifier = rx.FewShotClassifier(encoder, head).fit(images[2:], labels[2:])
            classifier.add(images[:2], labels[:2]).save(out)
            loaded = rx.load_classifier(out).to(device)
            found.append([t.cpu() for t in loaded.assess(images, reject=0.2)])
        return found, classifier

    with pretend_device() as device:
        found, classifier = results(copy.deepcopy(encoder).to(device), device)
        images, labels, attack = images.to(device), labels.to(device), rx.attacks.PGD(steps=2)
        rx.ops.pgd_step(images, images + 0, images, step_size=0.1, eps=0.1)
        with counting() as counts:
            attack.perturb(classifier, images, labels, seed=0)
            rx.ops.pgd_step(images, images + 0, images, step_size=0.1, eps=0.1)
    assert not counts.syncs
    images, labels = data.test.load(torch.arange(16)), data.test.targets[:16]
    expected, _ = results(encoder, "cpu")  # Last, since autograd must first meet the device.
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
