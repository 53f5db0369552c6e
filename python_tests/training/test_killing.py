import signal

import pytest
from processes import exit_codes, train
from toys import same_weights, tiny

import rdfml_ext as rx
from rdfml_ext.training import Run

INVERTING = "rdfml_ext.inversion.inverter:Inverter.step"
UPDATING = "rdfml_ext.training.optimisation:Updater.__call__"
WRITING = "pathlib:Path.replace"


@pytest.mark.parametrize(
    ("name", "function", "call"),
    [
        ("teapot", INVERTING, 1),
        ("teapot", INVERTING, 4),
        ("distill", INVERTING, 6),
        ("distill", "rdfml_ext.methods.distillation.feature_space:FeatureSpace.locate", 2),
        *((name, UPDATING, 4) for name in ("teapot", "distill", "resistance", "purer", "dro")),
        *(("teapot", WRITING, call) for call in (1, 2, 9, 10, 11, 12)),
    ],
)
def test_a_killed_run_resumes_to_the_same_bits(
    name, function, call, pool, pool_folder, data, tmp_path
):
    assert exit_codes(train, name, pool_folder, tmp_path / "broken", function, call) == [
        -signal.SIGKILL
    ]
    tiny(name, pool, data).fit(tmp_path / "broken", resume=True)
    tiny(name, pool, data).fit(tmp_path / "whole")
    for which in ("last", "best"):
        assert same_weights(
            *(rx.load_encoder(tmp_path / run, which) for run in ("broken", "whole"))
        )
    assert Run(tmp_path / "broken").records() == Run(tmp_path / "whole").records()
