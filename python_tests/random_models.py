"""Random models, written as people write research code, and a record of all that they show."""

import random
import textwrap

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

# In a statement, x is the current map and y an earlier one of the same shape. CONV, NORM, ACT and
# BLOCK each become a layer of their own.
TRACEABLE = [
    "x = CONV(x)",
    "x = NORM(x)",
    "x = ACT(NORM(CONV(x)))",
    "x = ACT(NORM(CONV(x)))",
    "x = ACT(NORM(CONV(x)) + y)",
    "x = NORM(CONV(x)); x += y; x = ACT(x)",
    "y = CONV(x); y += NORM(CONV(x)); x = F.relu(y)",
    "y = x = F.max_pool2d(ACT(NORM(x)), 3, 2, 1)",
    "y = x = ACT(F.max_pool2d(NORM(CONV(x)), 2)) if x.size(2) > 3 and x.size(3) > 3 else x",
    "y = x = F.avg_pool2d(ACT(NORM(x)), 2) if min(x.shape[2:]) > 3 else x",
    "y = x = F.interpolate(x, scale_factor=2) if x.shape[-1] < 5 else x",
    "y = x",
    "x, y = y, x",
    "x = BLOCK(x)",
    "x = BLOCK(x) + y",
    "x = x * torch.sigmoid(CONV(F.adaptive_avg_pool2d(x, 1)))",
    "x = torch.sigmoid(x.mean((2, 3), keepdim=True)) * x",
    "x = torch.cat([x, y], 1)[:, ::2]",
    "x = torch.cat(x.chunk(2, 1)[::-1], 1)",
    "x = x.transpose(2, 3).contiguous().transpose(2, 3)",
    "x = x.contiguous(memory_format=torch.channels_last)",
    "x = x.flatten(1).view_as(x)",
    "x = x.reshape(x.size(0), -1).mul(0.9).view(x.shape)",
    "x = CONV(x); x.flatten(1).mul_(0.5)",
    "x = CONV(x); y = x.contiguous(); x.mul_(1.5)",
    "x = CONV(x); y = x[:]; x += NORM(CONV(y * 1))",
    "x = F.dropout(x, 0.3, self.training)",
    "x = F.dropout(CONV(x), 0.3)",
    "x = x * self.gain",
    "x = x * SETTINGS['gain']",
    "x = x * self.vector.view(1, -1, 1, 1)",
    "x = NORM(x) if self.flag else CONV(x)",
    "x = F.pad(x, (1, 0, 0, 1))[..., :-1, 1:]",
    "x = self.shared(x) + self.shared(CONV(x))",
    "x = self.helper(x)",
]
UNTRACEABLE = [
    "x = CONV(x); x.flatten(1)[:, ::2] = 0",
    "x = CONV(x) if random.random() < 0.5 else NORM(x)",
    "x = NORM(x) if x.abs().mean() > 0.61 else CONV(x)",
    "self.calls += 1; x = x * (1 + self.calls % 2)",
    "x = NORM(CONV(x)); self.kept.append(x); x = F.relu(x)",
    "SETTINGS['log'].append(x.stride())",
    "x = Scaled.apply(ACT(NORM(x)))",
    "x = x + Recomputed.apply(CONV(x), BLOCK)",
    "x = checkpoint(BLOCK, x, use_reentrant=False)",
    "x = x + 0.01 * torch.randn_like(x)",
    "x = x if x is y else CONV(x)",
    "with torch.no_grad(): y = NORM(CONV(x))",
]
ENDINGS = ["x", "x", "x, y", "x.flatten(1), y", "{'map': x, 'pooled': y.mean((2, 3))}"]


class Scaled(torch.autograd.Function):
    """Its backward pass is on purpose not the derivative, and reads strides."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * (0.5 if grad.is_contiguous() else 0.25)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x * 1) * 1

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.block(x * 1)
        return torch.autograd.grad(y, x, grad, materialize_grads=True)[
            0
        ] if y.requires_grad else None, None


def convolution(rng, channels):
    kernel = rng.choice([1, 3, 3, 5])
    options = rng.choice([{}, {}, {"groups": channels}, {"dilation": 2}, {"bias": False}])
    padding = rng.choice([kernel // 2 * options.get("dilation", 1), "same"])
    return nn.Conv2d(channels, channels, kernel, padding=padding, **options)


def batch_norm(rng, channels):
    options = rng.choice([{}, {}, {}, {"affine": False}, {"momentum": None}, {"eps": 0.1}])
    layer = nn.BatchNorm2d(channels, **options)
    for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        if tensor is not None:
            tensor.data.uniform_(0.3, 1.2)
    return layer


def activation(rng, _channels):
    kind = rng.choice([nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish])
    return kind(inplace=rng.random() < 0.5)


def _helper(self, x):
    return torch.tanh(x) * self.gain


def block(rng, channels, settings, depth=0, ending="x"):
    """A module of a class of its own. Only the outermost may change the size of its maps."""
    layers, lines = {}, ["y = x"]
    makers = {
        "CONV": convolution,
        "NORM": batch_norm,
        "ACT": activation,
        "BLOCK": lambda rng, channels: block(rng, channels, settings, depth + 1),
    }
    statements = TRACEABLE + UNTRACEABLE * (rng.random() < 0.4)
    allowed = [
        line
        for line in statements
        if not (depth > 1 and "BLOCK" in line) and not (depth and line.startswith("y = x = "))
    ]
    for line in rng.choices(allowed, k=rng.randint(1, 3 if depth else 7)):
        for word, make in makers.items():
            while word in line:
                layers[name := f"{word.lower()}{len(layers)}"] = make(rng, channels)
                line = line.replace(word, f"self.{name}", 1)
        lines.append(line)
    source = "def forward(self, x):\n" + textwrap.indent(
        "\n".join([*lines, f"return {ending}"]), " "
    )
    scope = {**globals(), "SETTINGS": settings, "F": F, "checkpoint": checkpoint}
    scope["random"] = settings["random"]
    exec(source, scope)
    members = {"forward": scope["forward"], "helper": _helper, "source": source}
    module = type("Block", (nn.Module,), members)()
    for name, layer in {**layers, "shared": batch_norm(rng, channels)}.items():
        module.add_module(name, layer)
    module.vector = nn.Parameter(torch.rand(channels) + 0.5)
    module.gain, module.flag, module.calls, module.kept = 0.8, True, 0, []
    return module


class Subject:
    """One random model, and the changes and calls that a seed stands for.

    One for `inference` starts in eval mode and float32, and is called without gradients.
    """

    def __init__(self, seed, wrap, inference=False):
        self.inference = inference
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.channels = rng.choice([1, 4, 6, 6, 32])
        self.dtype = rng.choice([torch.float32, torch.float64])
        if inference:
            self.channels, self.dtype = max(6, self.channels), torch.float32
        self.settings = {"gain": 1.1, "log": [], "random": random.Random(seed)}
        self.model = block(rng, self.channels, self.settings, ending=rng.choice(ENDINGS))
        self.model.to(self.dtype).train(rng.random() < 0.3 and not inference)
        if rng.random() < 0.3:
            self.model.to(memory_format=torch.channels_last)
        self.call = wrap(self.model)
        self.hooked, self.handles = [], []
        self.shape = 3, self.channels, rng.choice([1, 6, 8]), rng.choice([1, 5, 8])

    def sources(self):
        named = self.model.named_modules()
        return "\n".join(f"# {name}\n{m.source}" for name, m in named if hasattr(m, "source"))

    def change(self):
        """One of the things that programs do to a model between calls."""
        rng, hooked = self.rng, self.hooked
        layer = rng.choice(list(self.model.modules()))
        owner = rng.choice([m for m in self.model.modules() if hasattr(m, "source")])
        name, child = rng.choice(list(owner.named_children()))

        def keep(_layer, _inputs, output):
            hooked.extend([output] if isinstance(output, torch.Tensor) else [])

        def scale(_layer, inputs):
            return inputs[0] * owner.gain

        def replace_layer():
            make = rng.choice([convolution, batch_norm, lambda *_: nn.Identity()])
            setattr(owner, name, make(rng, self.channels).to(self.dtype))

        def scale_weights():
            for weight in layer.parameters():
                weight.data.mul_(1.1)

        rng.choice(
            [
                lambda: None,
                lambda: self.model.train(rng.random() < 0.5),
                lambda: layer.train(not layer.training),
                lambda: layer.requires_grad_(rng.random() < 0.5),
                lambda: layer.to(memory_format=torch.channels_last),
                lambda: setattr(owner, "gain", rng.uniform(0.5, 1.5)),
                lambda: setattr(owner, "flag", not owner.flag),
                lambda: setattr(type(owner), "helper", lambda _, x: -x),
                lambda: setattr(child, "eps", 0.5),
                lambda: self.settings.update(gain=rng.uniform(0.5, 1.5)),
                lambda: self.handles.append(layer.register_forward_hook(keep)),
                lambda: self.handles.append(layer.register_forward_pre_hook(scale)),
                lambda: self.handles and self.handles.pop().remove(),
                lambda: setattr(self, "shape", (rng.randint(2, 4), self.channels, 7, 4)),
                replace_layer,
                scale_weights,
            ]
        )()

    def images(self):
        x = torch.randn(self.shape, dtype=self.dtype)
        layouts = [x, x, x.to(memory_format=torch.channels_last), x.mT.contiguous().mT]
        return self.rng.choice(layouts)

    def observe(self):
        """Call the model, and return the tensors and the plain facts that a program could see."""
        with_gradients = self.rng.random() < 0.8 and not self.inference
        leaf = self.images().requires_grad_()
        x = leaf.clone()
        with torch.set_grad_enabled(with_gradients):
            output = self.call(x)
        outputs = [output] if isinstance(output, torch.Tensor) else list(output)
        outputs = [output[key] for key in output] if isinstance(output, dict) else outputs
        seen = [x, *outputs, *self.hooked]
        for module in self.model.modules():
            seen += getattr(module, "kept", [])
            getattr(module, "kept", []).clear()
        self.hooked.clear()
        gradients = self._gradients(outputs, seen) if with_gradients else []
        memory = [tensor.untyped_storage().data_ptr() for tensor in seen]
        facts = {
            "strides": [tensor.stride() for tensor in seen],
            "gradients' strides": [significant_strides(grad) for grad in gradients],
            "aliases": [memory.index(address) for address in memory],
            "identities": [[a is b for b in seen] for a in seen],
            "flags": [(type(t), t.dtype, t.requires_grad, t._base is None) for t in seen],
            "side effects": [getattr(module, "calls", 0) for module in self.model.modules()],
            "attributes": [sorted(vars(module)) for module in self.model.modules()],
            "strides seen inside": list(self.settings["log"]),
            "random numbers": (self.settings["random"].random(), float(torch.rand(()))),
        }
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        return facts, {"values": seen, "gradients": gradients, "buffers": buffers}

    def _gradients(self, outputs, seen):
        def weighted(tensor):
            weights = torch.arange(tensor.numel(), dtype=self.dtype).cos().view(tensor.shape)
            return tensor.sum() if self.rng.random() < 0.2 else (tensor * weights).sin().sum()

        loss = sum(map(weighted, outputs))
        inputs = [t for t in (*seen, *self.model.parameters()) if t.requires_grad]
        if not loss.requires_grad:
            return []
        found = torch.autograd.grad(loss, inputs, allow_unused=True)
        return [grad for grad in found if grad is not None]


def significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
