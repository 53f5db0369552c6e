import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rdfml_ext as rx
from rdfml_ext.evaluation.screening import thresholds_by_size, trust_threshold


@given(
    good=st.integers(10, 60),
    bad=st.integers(0, 90),
    chance=st.floats(20, 60),
    gain=st.floats(8, 35),
)
def test_the_threshold_assumes_no_share_of_poison_and_no_scale(good, bad, chance, gain):
    benign = (chance + gain * torch.linspace(0.7, 1.3, good)).tolist()
    poison = (chance + gain * torch.linspace(-0.3, 0.25, bad)).tolist()
    threshold = trust_threshold(benign + poison, [chance - 0.5, chance, chance + 0.5])
    assert max(poison, default=0) < threshold < min(benign)


def test_large_models_do_not_shut_out_small_ones_but_small_ones_shut_out_poor_large_ones():
    scores, sizes = [85, 90, 52, 53, 54, 42, 43, 44], [400, 700, 1, 1, 1, 1, 1, 400]
    thresholds = thresholds_by_size(scores, sizes, [39.5, 40, 40.5])
    trusted = [score for score, bar in zip(scores, thresholds, strict=True) if score > bar]
    assert trusted == [85, 90, 52, 53, 54]


def test_a_pool_of_nothing_but_poison_gets_no_trust():
    assert trust_threshold([39, 40, 41, 42], [39, 40, 41]) > 42


@pytest.mark.parametrize(
    "poor", [{"steps": 0}, {"steps": 20, "shuffle_labels": True, "width": 4}], ids=str
)
def test_poor_models_are_rejected_and_never_picked(poor, pool, data, tmp_path):
    config = rx.PretrainConfig(2, **{"width": 16, "input_size": 16, **poor})
    mixed = pool + rx.pretrain_pool(data.train, tmp_path, config)
    assert {v.index for v in rx.audit(mixed, data.val) if v.trusted} == {0, 1, 2, 3}
    assert set(rx.Rosy.screened(mixed, data.val).select(50)) == {0, 1, 2, 3}


def test_real_poison_is_caught(real_data):
    pools = [
        rx.ModelPool.from_folder(real_data / "pools" / name) for name in ("cifar-fs", "off-domain")
    ]
    val = rx.load_dataset(real_data / "cifar100.npz", "cifar-fs").val
    verdicts = rx.audit(rx.mix_pools(*pools, 0.8), val)
    assert sum(v.trusted == ("off-domain" not in v.model) for v in verdicts) >= 0.97 * len(verdicts)
