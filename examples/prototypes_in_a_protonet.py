"""A ProtoNet training loop. `proto_logits` replaces the class means and the distances."""

import torch
import torch.nn.functional as F
from torch import nn

import rdfml_ext as rx

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))  # your encoder
optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
labels = torch.arange(5).repeat(8, 3)  # 8 tasks, 5 ways, 3 examples a class


def tasks():
    """Support and query sets in which only the first four features tell the classes apart."""
    centres = F.pad(3 * torch.randn(8, 5, 4), (0, 28)).repeat(1, 3, 1)
    return centres + torch.randn(2, 8, 15, 32)


losses = []
for _ in range(200):
    support, query = encoder(tasks())
    logits = rx.ops.proto_logits(support, labels, query, n_way=5)  # (8, 15, 5)
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
