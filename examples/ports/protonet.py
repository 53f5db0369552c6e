"""ProtoNet (Snell et al., 2017) on tasks of unequal ways and shots, as in Meta-Dataset."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import rdfml_ext as rx

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))  # your encoder
optimizer, losses = torch.optim.Adam(encoder.parameters(), 3e-3), []


def draw_task():
    """Only the first four features tell its classes apart."""
    ways = int(torch.randint(2, 9, ()))
    centres = F.pad(3 * torch.randn(ways, 4), (0, 28))
    labels = torch.arange(ways).repeat_interleave(torch.randint(1, 6, (ways,)))
    answers = torch.randint(ways, (10,))
    support, query = (centres[y] + torch.randn(len(y), 32) for y in (labels, answers))
    return support, labels, query, answers


for _ in range(60):
    columns = zip(*(draw_task() for _ in range(8)), strict=True)
    support, labels, query, answers = (pad_sequence(list(c), True, -1) for c in columns)
    support, query = encoder(support), encoder(query)
    logits = rx.ops.proto_logits(support, labels, query, n_way=8, mask=labels >= 0)
    loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
