import pytest
import torch
from toys import LEARNT_DRO, tiny

import rdfml_ext as rx
from rdfml_ext.defence.rewards import measure_reward, smooth_accuracy
from rdfml_ext.methods import Uniform


def test_uniform_picks_every_teacher_before_any_again():
    selector = Uniform(7)
    assert [sorted(selector.select(7)) for _ in range(3)] == [list(range(7))] * 3


def test_rosy_follows_the_reward_less_its_moving_average():
    rosy = rx.Rosy(3)
    rosy.update([0], 0.5)
    assert not rosy.weights.any()
    rosy.update([0], 0.4)
    assert rosy.weights[0] < 0 < rosy.weights[1]
    assert rosy.baseline == pytest.approx(0.49)


def test_rosy_finds_the_benign_teachers_in_a_loop_of_ones_own():
    rosy, rng = rx.Rosy(10), torch.Generator().manual_seed(0)
    for _ in range(200):
        chosen = rosy.select(4, rng)
        rosy.update(chosen, 0.3 + 0.05 * sum(teacher < 3 for teacher in chosen))
    assert rosy.rsr(range(3)) > 0.95


def test_our_rules_credit_a_step_with_its_own_change_and_not_with_the_trend():
    ours, published = rx.Rosy(2, rules=rx.Teapot.preset().rosy), rx.Rosy(2)
    for rosy in ours, published:
        for teacher, score in (0, 0.3), (0, 0.6), *((1, 0.59 - i / 100) for i in range(10)):
            rosy.update([teacher], score)
    assert ours.rsr([1]) < 0.5 < published.rsr([1])


def test_the_smooth_reward_leaves_each_image_out_of_its_own_class_and_ignores_scale():
    points, labels = (
        torch.tensor([[0.0], [2.0], [4.0], [5.0], [9.0]]),
        torch.tensor([0, 0, 1, 1, 1]),
    )
    margins = torch.tensor([36 - 4, 16 - 4, 9 - 9, 16 - 2.25, 64 - 20.25])
    expected = (margins / (0.3 * margins.square().mean().sqrt())).sigmoid().mean().item()
    for scale in 1e-3, 1, 1e3:
        assert smooth_accuracy(scale * points, labels) == pytest.approx(expected, abs=1e-5)
    assert smooth_accuracy(0 * points, labels) == 0.5


def test_measuring_a_reward_leaves_the_encoder_as_it_was(pool, data):
    method = tiny("teapot", pool, data)
    method.step()
    before = {key: value.clone() for key, value in method.encoder.state_dict().items()}
    assert 0 < measure_reward(method.encoder, data.val, method.config.rosy, 0, "float32") < 1
    assert method.encoder.training
    torch.testing.assert_close(method.encoder.state_dict(), before, rtol=0, atol=0)


def test_a_smooth_reward_refuses_a_number_of_tasks():
    with pytest.raises(rx.InputError, match="smooth=false"):
        rx.Teapot.preset().replace({"rosy.fresh_tasks": 4})


@pytest.mark.parametrize("name", ["teapot", "purer", "distill", "dro"])
def test_methods_reward_the_selector_and_record_it(name, pool, data):
    rosy, records = rx.Rosy(len(pool)), []
    tiny(
        name,
        pool,
        data,
        {"distill": {"rounds": 4}, "dro": LEARNT_DRO}.get(name),
        select=rosy,
    ).fit(callback=records.append)
    assert rosy.weights.any()
    assert records[-1]["teacher_probabilities"] == pytest.approx(
        rosy.probabilities.tolist(), abs=1e-6
    )


def test_teapot_rewards_every_step_and_credits_the_teachers_that_it_drew(pool, data):
    rosy, credited, drawn = rx.Rosy(len(pool)), [], []
    rosy.update = lambda chosen, reward: credited.append(set(chosen))
    changes = {"opening_tasks": 8, "opening_every": 2, "replay_tasks": 1, "ways": 5}
    method = tiny("teapot", pool, data, changes, select=rosy)

    def marked(recovery, teachers):  # Each pixel names its teacher.
        drawn.append(set(teachers))
        blank = torch.zeros(5, 4, 3, 16, 16, dtype=torch.uint8)
        return [rx.inversion.RecoveredTask(t, torch.arange(5), blank + t) for t in teachers]

    def replay(tasks, rng, loss=method._replayed_episodes):
        drawn.append(set((255 * tasks.images).round().long().unique().tolist()))
        return loss(tasks, rng)

    method.recover, method._replayed_episodes = marked, replay
    while not method.finished:
        method.step()
    assert credited == drawn
    assert len(credited) == method.total_steps


def test_rejected_teachers_stay_out_of_the_memory(pool, data):
    untrained = rx.ModelPool(
        rx.Teacher(rx.nn.Conv4(4, 5, input_size=16), input_size=16) for _ in range(8)
    )
    changes = {"opening_tasks": 18, "opening_every": 1}
    method = tiny("teapot", pool + untrained, data, changes, select="rosy")
    method.fit()
    assert {task.teacher for task in method.memory.tasks} == {0, 1, 2, 3}


def test_rosy_needs_validation_data(pool):
    with pytest.raises(rx.InputError, match="validation images"):
        rx.Teapot(pool, select="rosy")
