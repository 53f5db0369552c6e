import pytest
import scipy.stats
import torch
from torch import nn

import rdfml_ext as rx
from rdfml_ext.attacks.smoothing import lower_bound


@pytest.mark.parametrize(("successes", "trials"), [(1, 10), (700, 1000), (5000, 5000)])
def test_the_bound_is_clopper_and_pearsons(successes, trials):
    expected = scipy.stats.beta.ppf(0.001, successes, trials - successes + 1)
    assert lower_bound(successes, trials, 0.999) == pytest.approx(expected, rel=1e-6)


def test_a_linear_classifiers_radius_is_just_under_the_distance_to_its_boundary(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 1, bias=False)).to(device)
    normal = model[1].weight.detach().view(1, 3, 8, 8) / model[1].weight.detach().norm()
    distances = torch.tensor([0.6, -0.3, 0.15, 0.0], device=device)
    images = distances.view(-1, 1, 1, 1) * normal
    classes, radii = rx.attacks.certify(model, images, sigma=0.25, samples=20_000)
    assert classes.tolist() == [1, 0, 1, -1]
    assert (radii <= distances.abs()).all()
    assert (radii >= distances.abs() - 0.04).all()


def test_a_model_that_gives_nan_is_never_certified():
    found = rx.attacks.certify(
        lambda x: x.flatten(1) * torch.nan, torch.rand(1, 3, 2, 2), samples=99
    )
    assert (found.classes.item(), found.radii.item()) == (-1, 0)
    with pytest.raises(rx.InputError, match="sigma"):
        rx.attacks.certify(nn.Flatten(), torch.rand(1, 3, 2, 2), sigma=0)
