"""Recover images from a classifier in your own loop. `BNStatLoss` replaces the usual hooks."""

import torch
import torch.nn.functional as F
import torchvision

import rdfml_ext as rx

torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).eval().requires_grad_(False)  # your classifier
images, targets = torch.rand(10, 3, 32, 32, requires_grad=True), torch.arange(10)
optimizer = torch.optim.Adam([images], 0.05)

losses = []
with rx.BNStatLoss(model) as stats:
    for _ in range(10):
        loss = F.cross_entropy(model(images), targets) + stats.loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"loss: {losses[0]:.1f} -> {losses[-1]:.1f}")
