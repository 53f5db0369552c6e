"""The library on a stand-in for a GPU, which refuses mixed devices and counts the waits."""

import on_pretend_device as on
import pytest
from processes import exit_codes
from toys import KINDS


@pytest.mark.parametrize("name", KINDS)
def test_every_method_trains_and_resumes(name, pool_folder, tmp_path):
    assert exit_codes(on.trains_and_resumes, name, pool_folder, tmp_path) == [0]


def test_every_method_runs_on_a_device_without_float64(pool_folder):
    assert exit_codes(on.runs_without_float64, pool_folder) == [0]


def test_a_training_step_waits_for_the_device_once(pool_folder):
    assert exit_codes(on.steps_wait_once, pool_folder) == [0]


def test_scoring_classifying_and_attacking_match_the_cpu(pool_folder, tmp_path):
    assert exit_codes(on.scores_classifies_and_attacks, pool_folder, tmp_path / "saved") == [0]


def test_steps_and_fused_blocks_keep_to_their_budgets_of_launches():
    assert exit_codes(on.keeps_to_the_launch_budgets) == [0]
