import dataclasses
import math
import pickle

import pytest
from toys import KINDS, tiny

import rdfml_ext as rx
from rdfml_ext._support.settings import explain

NEVER_VALID = [-1, math.nan, math.inf, "nonsense", {}, 10**40]


@pytest.mark.parametrize("name", KINDS)
def test_every_setting_is_explained_and_refuses_nonsense_by_name(name):
    for preset in "fast", "paper":
        config = KINDS[name].preset(preset)
        for key, _, meaning in explain(config):
            assert meaning, key
            for value in NEVER_VALID[key == "encoder.mean" :]:
                with pytest.raises(rx.InputError, match=key.rpartition(".")[2].rstrip("s")):
                    config.replace({key: value})


def test_a_config_is_checked_however_it_is_made():
    for make in (
        lambda: rx.ResistanceConfig(unify="codistillation"),
        lambda: dataclasses.replace(rx.Resistance.preset(), unify="codistillation"),
        lambda: rx.Resistance.preset("fast", unify="codistillation"),
    ):
        with pytest.raises(rx.InputError, match="did you mean 'co-distillation'"):
            make()


def test_former_names_work_everywhere():
    config = rx.DistillationConfig()
    changed = config.replace(tasks_a_step=9), dataclasses.replace(config, tasks_a_step=9)
    for other in *changed, rx.DistillationConfig(tasks_a_step=9):
        assert other == pickle.loads(pickle.dumps(config.replace(tasks_per_step=9)))
        assert other.tasks_a_step == 9


def test_a_users_own_numbers_have_only_the_limits_that_they_declare():
    @dataclasses.dataclass(frozen=True)
    class Own(rx.Config):
        offset: int = 3

    assert Own().replace(offset=0).offset == 0
    with pytest.raises(rx.InputError, match=r"offset cannot be 0\.5"):
        Own(offset=0.5)


def test_on_resuming_stored_settings_win_over_all_that_the_caller_left_alone(pool, data, tmp_path):
    tiny("teapot", pool, data, val=None).fit(tmp_path)
    for config in "fast", rx.TeapotConfig(steps=9), rx.Teapot.preset(steps=9):
        method = rx.Teapot(pool, config=config)
        assert method.fit(tmp_path, resume=True).spec.width == 8
        assert method.config == tiny("teapot", pool, data).config
    for config, message in [
        (rx.Teapot.preset(steps=rx.TeapotConfig.steps), "steps was 9"),
        (rx.TeapotConfig(ways=3), "ways was 15"),
        (rx.Teapot.preset("paper"), "name was 'fast'"),
        (rx.Teapot.preset("fast", "anil"), "learner was 'protonet'"),
    ]:
        with pytest.raises(rx.InputError, match=message):
            rx.Teapot(pool, config=config).fit(tmp_path, resume=True)
