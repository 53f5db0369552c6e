"""Adversarial training. `pgd_step` replaces the sign, the step, the projection and the clipping."""

import torch
import torch.nn.functional as F
from torch import nn

import rdfml_ext as rx

torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4))  # your model, on images in [0, 1]
optimizer = torch.optim.Adam(model.parameters(), 0.01)
labels = torch.arange(64) % 4
images = 0.5 * torch.rand(4, 3, 8, 8)[labels] + 0.5 * torch.rand(64, 3, 8, 8)


def broken():
    return rx.attacks.PGD(eps=8 / 255)(model, images, labels).success.float().mean()


before = broken()
for _ in range(40):
    adv = images.clone()
    for _ in range(7):
        [grad] = torch.autograd.grad(F.cross_entropy(model(adv.requires_grad_()), labels), adv)
        adv = rx.ops.pgd_step(adv.detach(), images, grad, step_size=2 / 255, eps=8 / 255)
    optimizer.zero_grad()
    F.cross_entropy(model(adv), labels).backward()
    optimizer.step()
print(f"share of images that PGD-20 breaks: {before:.2f} -> {broken():.2f}")
