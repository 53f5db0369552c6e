"""From a few trained classifiers to a small encoder, on made-up images. It takes seconds."""

import torch
import torch.nn.functional as F
from torch import nn

import rdfml_ext as rx

torch.manual_seed(0)


def new_classes(count, per_class):
    """Each class is a coarse grey pattern under distracting colours."""
    labels = torch.arange(count).repeat_interleave(per_class)
    tints = 2.5 * torch.randn(len(labels), 3, 4, 4)
    coarse = torch.randn(count, 1, 4, 4)[labels] + tints - tints.mean(1, keepdim=True)
    return F.interpolate(coarse, 16, mode="bilinear").sigmoid(), labels


def trained_classifier():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(4)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 5))
    images, labels = new_classes(5, 30)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


pool = rx.ModelPool([rx.Teacher(trained_classifier(), input_size=16) for _ in range(4)])
val = new_classes(8, 20)  # These guide choices, and are never trained on.
test = new_classes(10, 20)

# The quickest encoder is the teachers' own features, side by side.
frozen_score = rx.evaluate(rx.FrozenFeatures(pool, val).fit(out="runs/frozen"), test, shots=5)

# Distillation needs none of the teachers' data. Leave `config` out for a real pool.
config = rx.PoolDistillation.preset().replace(
    {"encoder.input_size": 16, "recovery.flip": False, "fade": 0.0},  # Mirroring changes a class.
    steps=150,
    validate_every=50,
    min_tasks=4,
    anchors=256,
    rounds=2,
    images_per_round=1024,
)
method = rx.PoolDistillation(pool, val=val, config=config)
before = rx.evaluate(method.encoder, test)
method.fit(out="runs/student", callback=print)
encoder = rx.load_encoder("runs/student")
after = rx.evaluate(encoder, test)
print(f"frozen features: {frozen_score}; student: {before} before training, {after} after")

images, _ = new_classes(2, 21)
classifier = rx.FewShotClassifier(encoder).fit(images[1:-1], ["cat"] * 20 + ["dog"] * 20)
answers = classifier.predict(images[[0, -1]])
print(answers)
