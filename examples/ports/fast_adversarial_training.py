"""Fast adversarial training (Wong et al., 2020): one step from a random start, when normalised."""

import torch
import torch.nn.functional as F
from torch import nn

import rdfml_ext as rx

torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 4)
model, labels = nn.Sequential(*layers), torch.arange(64) % 4  # your model and your data
mean, std = torch.tensor([[0.49, 0.48, 0.45], [0.25, 0.24, 0.26]]).view(2, 3, 1, 1)
images = (0.3 * torch.rand(4, 3, 8, 8)[labels] + 0.7 * torch.rand(64, 3, 8, 8) - mean) / std
optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
eps, step_size, bounds = 8 / 255 / std, 10 / 255 / std, (-mean / std, (1 - mean) / std)

for _ in range(20):
    adv = (images + eps * torch.empty_like(images).uniform_(-1, 1)).clamp(*bounds)
    [grad] = torch.autograd.grad(F.cross_entropy(model(adv.requires_grad_()), labels), adv)
    adv = rx.ops.pgd_step(adv.detach(), images, grad, step_size=step_size, eps=eps, bounds=bounds)
    loss = F.cross_entropy(model(adv), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
