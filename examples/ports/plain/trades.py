"""TRADES (Zhang et al., 2019): adversarial training on the KL divergence."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 4)
model, labels = nn.Sequential(*layers), torch.arange(64) % 4  # your model and your data
images = 0.3 * torch.rand(4, 3, 8, 8)[labels] + 0.7 * torch.rand(64, 3, 8, 8)
optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
eps, step_size = 8 / 255, 2 / 255


def kl(logits, clean_logits):
    return F.kl_div(logits.log_softmax(1), clean_logits.softmax(1), reduction="none").sum(1)


for _ in range(15):
    clean_logits = model.eval()(images).detach()
    adv = images + 0.001 * torch.randn_like(images)
    for _ in range(10):
        [grad] = torch.autograd.grad(kl(model(adv.requires_grad_()), clean_logits).sum(), adv)
        adv = (adv.detach() + step_size * grad.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    logits = model.train()(images)
    loss = F.cross_entropy(logits, labels) + 6 * kl(model(adv), logits).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
