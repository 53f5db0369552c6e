"""Layers for a test to write a `forward` over. `body` names which of its forms to run."""

from torch import nn


class TwoBlocks(nn.Module):
    def __init__(self, body="residual"):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.relu, self.body = nn.ReLU(inplace=True), body
        for tensor in (t for layer in (self.bn, self.bn2) for t in layer.state_dict().values()):
            if tensor.dim():
                tensor.uniform_(0.5, 1.5)
