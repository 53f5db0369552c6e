import pytest
import torch
from torch import nn
from toys import TINY, snapshot, tiny

import rdfml_ext as rx
from rdfml_ext.inversion import RecoveredTask
from rdfml_ext.methods.memory import MemoryBank
from rdfml_ext.methods.plateau import Plateau
from rdfml_ext.methods.teapot.guidance import Guidance
from rdfml_ext.nn.augment import crop_and_flip


@pytest.mark.parametrize(
    ("learner", "steps", "gain"), [("protonet", 60, 10), ("anil", 100, 10), ("maml", 100, 10)]
)
def test_every_learner_beats_its_untrained_start(learner, steps, gain, pool, data):
    changes = {
        "validate_every": steps,
        "encoder.width": 16,
        "opening_tasks": 4,
        "task_budget": 4,
        "recovery.images.steps": 15,
        "recovery.per_class": 10,
        "recovery.flip": False,
    }
    config = rx.Teapot.preset("fast", learner=learner).replace(
        TINY["teapot"] | changes, steps=steps
    )
    method = rx.Teapot(pool, config=config, device="cpu")
    untrained = rx.evaluate(method.encoder, data.test, episodes=20).mean
    assert rx.evaluate(method.fit(), data.test, episodes=20).mean > untrained + gain


def steps_that_recover(method):
    counts = [0] + [method.step()["tasks_recovered"] for _ in range(method.total_steps)]
    return [step for step in range(method.total_steps) if counts[step + 1] > counts[step]]


def test_new_tasks_come_when_validation_stalls(pool, data):
    method, scores = tiny("teapot", pool, data, {"patience": 2}), iter([1, 2, 3, 3, 3, 4, 4, 5, 6])
    method.val_accuracy = lambda: next(scores)
    assert steps_that_recover(method) == [0, 5]


@pytest.mark.parametrize(("restarts", "expected"), [(False, [0, 3, 5, 7]), (True, [0, 3])])
def test_a_gain_counts_from_the_latest_new_tasks_or_from_the_start(restarts, expected, pool, data):
    method = tiny("teapot", pool, data, {"patience": 2, "plateau_restarts": restarts})
    method.val_accuracy = iter([9, 1, 1, 2, 3, 4, 5, 6, 7]).__next__
    assert steps_that_recover(method) == expected


@pytest.mark.parametrize("learner", ["anil", "maml"])
def test_the_head_is_meta_learned_and_serves_any_number_of_ways(learner, pool, data, tmp_path):
    config = rx.Teapot.preset("fast", learner=learner).replace(TINY["teapot"], steps=2)
    method = rx.Teapot(pool, config=config.replace({"encoder.task_ways": 3}), device="cpu")
    before = method.encoder.task_head.weight.clone()
    method.fit(tmp_path)
    encoder = rx.load_encoder(tmp_path)
    assert not torch.equal(encoder.task_head.weight, before)
    encoder.task_head.bias.data[1] = 1e4
    for ways in 2, 6:
        images = torch.rand(2 * ways, 3, 16, 16)
        classifier = rx.FewShotClassifier(encoder, learner).fit(
            images, torch.arange(2 * ways) % ways
        )
        assert set(classifier.predict(images)) == {1}
        assert rx.evaluate(encoder, data.test, ways=ways, episodes=2).mean == pytest.approx(
            100 / ways
        )


def test_without_validation_they_come_at_a_fixed_interval(pool, data):
    assert steps_that_recover(tiny("teapot", pool, data, {"patience": 3}, val=None)) == [0, 3, 6]


def test_the_paper_preset_runs(pool, data):
    small = {
        "steps": 2,
        "recovery.images.steps": 1,
        "recovery.images.width": 4,
        "encoder.input_size": 16,
    }
    method = rx.Teapot(pool, config=rx.Teapot.preset("paper").replace(small), device="cpu")
    assert steps_that_recover(method) == [0]
    assert method.memory.capacity == 20


def task(teacher):
    """Each pixel holds ten times the teacher plus the output."""
    values = 10 * teacher + torch.arange(3, dtype=torch.uint8)
    return RecoveredTask(teacher, torch.arange(3), values.view(3, 1, 1, 1, 1).expand(3, 4, 3, 2, 2))


def test_replay_draws_distinct_classes_across_the_latest_tasks():
    memory = MemoryBank(capacity=3)
    memory.add([task(0), task(1), task(2), task(2)])
    values = (
        255 * memory.interpolated(20, 5, 2, torch.Generator().manual_seed(0)).images[..., 0, 0, 0]
    ).round()
    assert torch.equal(values[..., 0], values[..., 1])
    assert all(len(row.unique()) == 5 for row in values)
    assert values.unique().tolist() == [10, 11, 12, 20, 21, 22]


def test_replayed_classes_come_in_groups_from_one_teacher():
    memory = MemoryBank(capacity=9)
    memory.add([task(teacher) for teacher in (4, 0, 7, 2)])
    drawn = memory.interpolated(30, 6, 1, torch.Generator().manual_seed(0), together=3)
    values = (255 * drawn.images[..., 0, 0, 0, 0]).round().view(30, 2, 3)
    assert (values // 10 == values[..., :1] // 10).all()
    assert all(len(row.unique()) == 6 for row in values)
    assert len(values[:, 0, 0].unique()) > 8


@pytest.mark.parametrize("whole", [False, True])
def test_support_images_stay_apart_in_replay(whole):
    places = torch.arange(6, dtype=torch.uint8).view(1, 6, 1, 1, 1).expand(3, 6, 3, 2, 2)
    memory, rng = MemoryBank(capacity=9, support=2), torch.Generator().manual_seed(0)
    memory.add([RecoveredTask(0, torch.arange(3), places + 10 * again) for again in range(3)])
    drawn = memory.whole(20, 5, rng) if whole else memory.interpolated(20, 3, 5, rng)
    values = (255 * drawn.images[..., 0, 0, 0]).round()
    assert (values[..., :2] % 10 < 2).all()
    assert (values[..., 2:] % 10 >= 2).all()
    assert (values // 10).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("whole", [False, True])
def test_a_replay_names_the_teacher_and_the_output_of_each_class(whole):
    memory, rng = MemoryBank(capacity=9), torch.Generator().manual_seed(0)
    memory.add([task(teacher) for teacher in (4, 0, 7)])
    drawn = memory.whole(5, 2, rng) if whole else memory.interpolated(5, 4, 2, rng, together=2)
    teachers, outputs = drawn.classes.unbind(2)
    assert torch.equal((255 * drawn.images[..., 0, 0, 0, 0]).round(), 10.0 * teachers + outputs)


def test_guidance_compares_each_teacher_among_its_own_classes(pool, data, monkeypatch):
    cpu, queries = torch.device("cpu"), torch.rand(6, 3, 16, 16)
    classes = [(2, 4), (0, 1), (2, 0), (1, 3), (0, 2)]  # Teacher 1 has nothing to compare.
    guidance, method = Guidance(pool, cpu), tiny("teapot", pool, data, {"guidance": 1.0})
    logits = torch.stack([pool.load(t, cpu)(queries)[:, o] + 7 * t for t, o in classes], 1)
    lessons = guidance(torch.tensor(classes), queries)

    def losses():
        episodes = (rx.Episode(logits, torch.zeros(6).long(), None, True, [x]) for x in lessons)
        return [method.episode_loss(episode).item() for episode in episodes]

    assert losses() == pytest.approx([0, 0], abs=1e-4)
    logits[:, 0] = logits[:, 0].flip(0)
    unchanged, changed = losses()
    assert unchanged < 1e-4 < 1e-2 < changed
    monkeypatch.setattr("rdfml_ext.methods.teapot.guidance.SMALL_MACS", 1000)
    assert guidance(torch.tensor(classes), queries) == []


def test_support_images_can_come_from_a_run_of_their_own(pool):
    def recovered(**more):
        recovery = rx.inversion.Recovery(rx.inversion.PyramidImages(steps=2), ways=3, **more)
        return recovery(pool, [0], 16, seed=0, device=torch.device("cpu"))[0]

    both, queries = recovered(per_class=4, support=2), recovered(per_class=2)
    assert torch.equal(both.outputs, queries.outputs)
    assert torch.equal(both.images[:, 2:], queries.images)
    assert not torch.equal(both.images[:, :2], queries.images)


@pytest.mark.parametrize("learner", ["protonet", "anil", "maml"])
@pytest.mark.parametrize("setting", ["soft_support", "crop_new", "support_apart", "shift_replayed"])
def test_each_of_the_authors_choices_changes_what_is_learned(learner, setting, pool):
    def losses(value):
        config = rx.Teapot.preset("fast", learner=learner).replace(
            TINY["teapot"], patience=9, **{setting: value}
        )
        method = rx.Teapot(pool, config=config, device="cpu")
        return [method.step()["loss"] for _ in range(2)]

    assert losses(True) != losses(False)


def test_a_crop_uncovers_black():
    moved = crop_and_flip(torch.ones(200, 1, 16, 16), torch.Generator().manual_seed(0))
    assert moved.sum((1, 2, 3)).unique().tolist() == [196, 210, 224, 225, 240, 256]


def test_rosy_follows_the_authors_rules(pool, data, monkeypatch):
    rules = {"rosy": rx.Teapot.preset("paper").rosy, "steps": 12}
    method = tiny("teapot", pool, data, rules, select="rosy", screening=False)
    method.prepare()
    assert sorted(method.select(len(pool))) == list(range(len(pool)))
    rewards = iter([0.1, 0.2, 0.6])
    monkeypatch.setattr("rdfml_ext.methods.pool_method.measure_reward", lambda *_: next(rewards))
    method.fit()
    assert method.selector.baseline == pytest.approx(0.3)


def test_a_plateau_counts_misses_in_a_row():
    plateau, reached = Plateau(), []
    for score in [1, 0, 2, 2, 1, 1]:
        plateau.observe(score)
        reached.append(plateau.reached(2))
    assert reached == [False, False, False, False, True, False]


@pytest.mark.parametrize("name", ["teapot", "distill", "resistance"])
def test_the_student_can_be_any_module(name, pool, data, tmp_path):
    student = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Dropout(0.1), nn.GELU())
    before, images = snapshot(student), torch.rand(2, 3, 16, 16)
    trained = tiny(name, pool, data, student=student).fit(tmp_path)
    assert torch.equal(rx.load_encoder(tmp_path, student=student)(images), trained(images))
    assert snapshot(student) == before
    with pytest.raises(rx.InputError, match="student="):
        rx.load_encoder(tmp_path)


def test_a_head_by_name_has_the_settings_that_the_encoder_was_trained_for(pool, data):
    encoder = tiny("teapot", pool, data, {"learner": rx.learners.Anil(450.0), "steps": 1}).fit()
    assert rx.FewShotClassifier(encoder, "anil").learner.inner_lr == 450
