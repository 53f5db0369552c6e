"""From your own classifiers to predictions on new classes, with curves for TensorBoard."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import rdfml_ext as rx

torch.manual_seed(0)


def new_classes(count, per_class):
    """Stands in for your images: coarse grey patterns under distracting colours."""
    labels = torch.arange(count).repeat_interleave(per_class)
    tints = 2.5 * torch.randn(len(labels), 3, 4, 4)
    coarse = torch.randn(count, 1, 4, 4)[labels] + tints - tints.mean(1, keepdim=True)
    return F.interpolate(coarse, 16, mode="bilinear").sigmoid(), labels


def trained_classifier():
    """Stands in for your models."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(128, 5),
    )
    (images, labels), optimizer = new_classes(5, 30), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


pool = rx.ModelPool([rx.Teacher(trained_classifier(), input_size=16) for _ in range(4)])
# A few seconds' worth. Leave `config` out for a real pool.
config = rx.PoolDistillation.preset().replace(
    {"encoder.input_size": 16, "recovery.flip": False, "fade": 0.0},
    steps=150,
    validate_every=50,
    least_tasks=4,
    anchors=256,
    rounds=2,
)
method = rx.PoolDistillation(pool, val=new_classes(8, 20), config=config, seed=0, device="cpu")
test = new_classes(10, 20)
before = 100 - rx.evaluate(method.encoder, test).mean

with tempfile.TemporaryDirectory() as folder, SummaryWriter(f"{folder}/tensorboard") as writer:

    def log(record):
        writer.add_scalar("accuracy/validation", record["val_accuracy"], record["step"])

    method.fit(f"{folder}/run", callback=log)
    encoder = rx.load_encoder(f"{folder}/run")

images, _ = new_classes(2, 6)
classifier = rx.FewShotClassifier(encoder).fit(images[1:-1], ["cat"] * 5 + ["dog"] * 5)
print("a cat and a dog are taken for:", classifier.predict(images[[0, -1]]))
print(f"5-shot error on new classes: {before:.1f} -> {100 - rx.evaluate(encoder, test).mean:.1f}")
