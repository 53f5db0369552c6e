"""DeepInversion (Yin et al., 2020): images from a ResNet's BatchNorm statistics."""

import torch
import torch.nn.functional as F
import torchvision

torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).eval().requires_grad_(False)  # your classifier
images, targets = torch.randn(10, 3, 32, 32, requires_grad=True), torch.arange(10)
optimizer, losses = torch.optim.Adam([images], 0.05, betas=(0.5, 0.9)), []
terms = {}


def compare_statistics(layer, inputs):
    var, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
    terms[layer] = (mean - layer.running_mean).norm() + (var - layer.running_var).norm()


for layer in model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.register_forward_pre_hook(compare_statistics)

for _ in range(8):
    shifted = images.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
    logits = model(shifted)
    bn_loss = sum(terms.values()) + 9 * terms[model.bn1]  # The first layer weighs ten.
    variation = shifted.diff(dim=2).norm() + shifted.diff(dim=3).norm()
    loss = (
        F.cross_entropy(logits, targets) + 0.1 * bn_loss + 1e-4 * variation + 1e-5 * images.norm()
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
