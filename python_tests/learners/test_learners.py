import pytest
import sklearn.linear_model
import torch
import torch.nn.functional as F
from torch import nn
from toys import snapshot

import rdfml_ext as rx
from rdfml_ext.learners import Anil, LogisticRegression, Maml


@pytest.mark.parametrize(("features", "scale"), [(4, 1), (64, 0.1), (64, 10)])
def test_logistic_regression_matches_scikit_learn(features, scale):
    support, query = (scale * torch.randn(3, n, features, dtype=torch.float64) + 1 for n in (20, 7))
    labels = (torch.arange(20) % 4).expand(3, -1)
    ours = LogisticRegression().fit(support, labels, 4)(query).softmax(-1)
    for task in range(3):
        theirs = sklearn.linear_model.LogisticRegression(tol=1e-10, max_iter=5000).fit(
            support[task], labels[task]
        )
        torch.testing.assert_close(
            ours[task], torch.tensor(theirs.predict_proba(query[task])), rtol=0, atol=5e-3
        )


def test_anil_is_gradient_descent_on_a_linear_head():
    support, query, labels = torch.randn(6, 5), torch.randn(4, 5), torch.arange(6) % 3
    head = nn.Linear(5, 3)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(head.parameters(), 0.3)
    for _ in range(10):
        optimizer.zero_grad()
        F.cross_entropy(head(support), labels).backward()
        optimizer.step()
    torch.testing.assert_close(
        Anil(0.3).fit(support[None], labels[None], 3)(query[None])[0], head(query)
    )


def test_the_maml_gradient_goes_through_the_inner_steps():
    encoder, labels = rx.nn.Conv4(3, input_size=16).double(), torch.tensor([[0, 1, 0, 1]])
    support, query = torch.randn(2, 1, 4, 3, 16, 16, dtype=torch.float64)
    weight = encoder.features[0].conv.weight
    direction = torch.randn_like(weight)

    def loss(first_order=False):
        logits = Maml(0.1, train_steps=3, first_order=first_order).meta_logits(
            encoder, support, labels, query, 2
        )
        return F.cross_entropy(logits[0], labels[0])

    exact, rough = (
        (torch.autograd.grad(loss(first), weight)[0] * direction).sum().item()
        for first in (False, True)
    )
    before = loss().item()
    weight.data += 1e-7 * direction
    assert exact == pytest.approx((loss().item() - before) / 1e-7, rel=1e-3)
    assert rough != pytest.approx(exact, rel=1e-2)


@pytest.mark.parametrize("head", [Maml(0.1), "finetune"], ids=str)
def test_tuning_predicts_with_the_support_statistics(head):
    encoder = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Flatten())
    support, query = torch.rand(2, 6, 3, 2, 2)

    def logits(images):
        return rx.FewShotClassifier(encoder, head).fit(support, [0, 1, 2] * 2)(images)

    before = logits(query)
    encoder[1].running_mean += 5
    torch.testing.assert_close(logits(query[:1]), before[:1])


def test_tied_weights_stay_tied_under_maml():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    encoder[3].weight, seen = encoder[1].weight, []
    encoder.register_forward_hook(
        lambda m, *_: seen.append((m[1].weight.clone(), m[3].weight.clone()))
    )
    Maml(1.0).adapt(encoder, torch.rand(4, 3, 1, 1), torch.arange(4) % 2, 2)
    assert torch.equal(*seen[-1])
    assert not torch.equal(seen[0][0], seen[-1][0])


@pytest.mark.parametrize(
    "head", ["nearest-mean", "logistic", Anil(1.0), Maml(0.1), "finetune"], ids=str
)
def test_a_classifier_is_differentiable_and_gives_labels_back(head):
    encoder = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Flatten())
    images, before = torch.eye(3).repeat(2, 1)[..., None, None], snapshot(encoder)
    with torch.inference_mode():
        classifier = rx.FewShotClassifier(encoder, head).fit(images, ["red", 70, "blue"] * 2)
    assert classifier.predict(images[:3]) == ["red", 70, "blue"]
    assert torch.autograd.grad(classifier(images.requires_grad_())[:, 0].sum(), images)[0].any()
    assert snapshot(encoder) == before
