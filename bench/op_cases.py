"""Each op's shapes, and the other ways to compute it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import rdfml_ext as rx
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm, Tail

Function = Callable[..., Tensor]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
STEP, EPS = 2 / 255, 8 / 255
_ENDINGS: dict[str, tuple[Tail, Function]] = {
    "ReLU": (Tail(slope=0.0), F.relu_),
    "ReLU and pooling": (Tail(slope=0.0, window=2), lambda x: F.relu_(F.max_pool2d(x, 2))),
}


@dataclass
class Traffic:
    """The bytes that an op must move each way.

    `move(backward)` moves them between buffers that exist.
    """

    forward: int
    backward: int
    move: Callable[[bool], object]

    def floor(self, backward: bool, device: torch.device) -> Callable[[], object]:
        """On a GPU it is one copy that reads and writes as much, so that it takes one launch."""
        if device.type != "cuda":
            return functools.partial(self.move, backward)
        size = (self.forward + backward * self.backward) // 2
        source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
        return functools.partial(torch.empty_like(source).copy_, source)


@dataclass
class Case:
    op: str
    label: str
    inputs: list[Tensor]
    ours: Function
    eager: dict[str, Function]
    to_compile: list[str]
    traffic: Traffic
    differentiable: bool = True


def _read(x: Tensor) -> Tensor:
    """One pass over the bytes, as float32, which torch sums at the speed of memory."""
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.float32).sum()


def _traffic(*inputs: Tensor, rereads: int) -> Traffic:
    """Read the inputs. Backward, write their gradients, reading the first `rereads` again."""
    gradients = [torch.zeros_like(x) for x in inputs]

    def move(backward: bool) -> None:
        for x in inputs:
            _read(x)
        for i, (x, gradient) in enumerate(zip(inputs, gradients, strict=True) if backward else ()):
            _ = gradient.copy_(x.detach()) if i < rereads else gradient.zero_()

    sizes = [x.nbytes for x in inputs]
    return Traffic(sum(sizes), sum(sizes) + sum(sizes[:rereads]), move)


def _bn_case(
    shape: tuple[int, ...], layout: str, device: torch.device, dtype: torch.dtype, kind: str = "l2"
) -> Case:
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])
    running_mean, running_var = torch.rand(2, shape[1], device=device)

    def distance(var: Tensor, mean: Tensor) -> Tensor:
        if kind == "squared":
            return (mean - running_mean).square().sum() + (var - running_var).square().sum()
        return (mean - running_mean).norm() + (var - running_var).norm()

    def hook(x: Tensor) -> Tensor:
        by_channel = x.transpose(0, 1).contiguous().view(shape[1], -1)
        return distance(by_channel.var(1, correction=0), x.mean((0, 2, 3)))

    def two_passes(x: Tensor) -> Tensor:
        mean = x.mean((0, 2, 3))
        return distance((x - mean[:, None, None]).square().mean((0, 2, 3)), mean)

    eager: dict[str, Function] = {
        "DeepInversion hook": hook,
        "var_mean": lambda x: distance(*torch.var_mean(x, (0, 2, 3), correction=0)),
        "two passes": two_passes,
    }
    ours = functools.partial(
        rx.ops.bn_stat_loss, running_mean=running_mean, running_var=running_var, distance=kind
    )
    to_compile = ["two passes", "var_mean"]
    return Case(
        "BN loss" if kind == "l2" else "BN loss, squared",
        f"{'x'.join(map(str, shape))} {layout}",
        [x],
        ours,
        eager,
        to_compile,
        _traffic(x, rereads=1),
    )


def _block_case(
    shape: tuple[int, ...], ending: str, training: bool, device: torch.device, dtype: torch.dtype
) -> Case:
    """What follows a convolution. On a GPU the eager BatchNorm is cuDNN's where torch picks it."""
    tail, finish = _ENDINGS[ending]
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight, bias, mean, var = torch.rand(4, shape[1], device=device)
    norm = BatchNorm(weight, bias, mean, var, training)
    return Case(
        "BatchNorm block",
        f"{'x'.join(map(str, shape))} {ending}, {'training' if training else 'frozen'}",
        [x],
        lambda x: norm_act(x, norm, tail=tail)[0],
        {"layers": lambda x: finish(F.batch_norm(x, mean, var, weight, bias, training))},
        ["layers"],
        _block_traffic(x, finish(x.clone()), training),
    )


def _block_traffic(x: Tensor, y: Tensor, training: bool) -> Traffic:
    """Each way reads one map and writes the other. Training first reads for its sums."""
    gradient = torch.empty_like(x)
    there, back = ([x, x], [y, x, y, x]) if training else ([x], [y])

    def move(backward: bool) -> None:
        for source in there:
            _read(source)
        y.zero_()
        if backward:
            for source in back:
                _read(source)
            gradient.zero_()

    return Traffic(sum(t.nbytes for t in (*there, y)), sum(t.nbytes for t in (*back, x)), move)


def _proto_case(
    tasks: int, ways: int, features: int, device: torch.device, dtype: torch.dtype
) -> Case:
    support, query = (
        torch.randn(tasks, ways * n, features, device=device, dtype=dtype) for n in (5, 15)
    )
    labels = torch.arange(ways, device=device).repeat(tasks, 5)

    def prototypes(support: Tensor) -> Tensor:
        members = F.one_hot(labels, ways).mT.to(dtype)
        return members / members.sum(-1, keepdim=True) @ support

    def expansion(support: Tensor, query: Tensor) -> Tensor:
        centres = prototypes(support)
        squares = query.square().sum(-1)[:, :, None] + centres.square().sum(-1)[:, None]
        return torch.baddbmm(squares, query, centres.mT, beta=-1, alpha=2)

    eager: dict[str, Function] = {
        "cdist": lambda s, q: -torch.cdist(q.float(), prototypes(s).float()).square(),
        "differences": lambda s, q: -(q[:, :, None] - prototypes(s)[:, None]).square().sum(-1),
        "expansion": expansion,
    }
    return Case(
        "prototypes",
        f"{tasks} tasks, {ways}-way, {features} features",
        [support, query],
        lambda s, q: rx.ops.proto_logits(s, labels, q, ways, check_labels=False),
        eager,
        ["differences", "expansion"],
        _traffic(query, support, rereads=1),
    )


def _proto_form_case(
    form: str, tasks: int, ways: int, features: int, device: torch.device, dtype: torch.dtype
) -> Case:
    """Tasks that are padded, or have soft labels, or share their labels under the dot product."""
    support, query = (
        torch.randn(tasks, ways * n, features, device=device, dtype=dtype) for n in (5, 15)
    )
    labels = torch.arange(ways, device=device).repeat(5)
    own_ways = torch.randint(ways // 2 + 1, ways + 1, (tasks, 1), device=device)
    mask = (labels < own_ways) & (torch.rand(tasks, 5 * ways, device=device) < 0.8)
    soft = torch.randn(tasks, 5 * ways, ways, device=device).softmax(-1).to(dtype)

    def logits(
        support: Tensor, query: Tensor, shares: Tensor | None = None, *, expand: bool
    ) -> Tensor:
        members = F.one_hot(labels, ways).to(dtype) if shares is None else shares
        if form == "padded":
            members, support = members * mask[..., None], support.where(mask[..., None], 0)
        sizes = members.sum(-2, keepdim=True)
        centres = (members / sizes.clamp_min(1e-6)).mT @ support
        if form == "dot":
            return query @ centres.mT if expand else (query[:, :, None] * centres[:, None]).sum(-1)
        if expand:
            squares = query.square().sum(-1)[:, :, None] + centres.square().sum(-1)[:, None]
            found = torch.baddbmm(squares, query, centres.mT, beta=-1, alpha=2)
        else:
            found = -(query[:, :, None] - centres[:, None]).square().sum(-1)
        return found.masked_fill(sizes == 0, -torch.inf) if form == "padded" else found

    def ours(support: Tensor, query: Tensor, labels: Tensor = labels) -> Tensor:
        metric, own = "dot" if form == "dot" else "sqeuclidean", mask if form == "padded" else None
        return rx.ops.proto_logits(
            support, labels, query, ways, metric, check_labels=False, mask=own
        )

    eager: dict[str, Function] = {
        "differences": lambda *inputs: logits(*inputs, expand=False),
        "expansion": lambda *inputs: logits(*inputs, expand=True),
    }
    return Case(
        "prototypes, other forms",
        f"{form}, {tasks} tasks, {ways}-way, {features} features",
        [support, query, *[soft] * (form == "soft")],
        ours,
        eager,
        list(eager),
        _traffic(query, support, rereads=1 + (form == "soft")),
    )


def _step_traffic(inputs: list[Tensor]) -> Traffic:
    tensors = *inputs, torch.zeros_like(inputs[0])
    words = [t.as_strided((t.numel(),), (1,)).view(torch.float32) for t in tensors]
    return Traffic(4 * inputs[0].nbytes, 0, lambda _: torch.addcmul(*words[:3], out=words[3]))


def _pgd_tensor_case(
    shape: tuple[int, ...], layout: str, norm: str, device: torch.device, dtype: torch.dtype
) -> Case:
    """Normalised images: bounds by channel, and a radius by channel (linf) or by sample (l2)."""
    inputs = [
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])
        for _ in range(3)
    ]
    std = 0.2 + 0.1 * torch.rand(3, 1, 1, device=device, dtype=dtype)
    low, high = -0.5 / std, 0.5 / std
    eps = EPS / std if norm == "linf" else torch.rand(shape[0], 1, 1, 1, device=device, dtype=dtype)
    step = eps / 4

    def linf(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
        offset = adv.addcmul(grad.sign(), step).sub_(clean).clamp_(-eps, eps)
        return offset.add_(clean).clamp_(low, high)

    def l2(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
        length = functools.partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True)
        offset = (adv - clean).addcmul_(grad, step / length(grad))
        return offset.mul_((eps / length(offset)).clamp_max(1)).add_(clean).clamp_(low, high)

    return Case(
        "PGD step, tensors",
        f"{'x'.join(map(str, shape))} {layout} {norm}",
        inputs,
        functools.partial(rx.ops.pgd_step, step_size=step, eps=eps, norm=norm, bounds=(low, high)),
        {"in place": linf if norm == "linf" else l2},
        ["in place"],
        _step_traffic(inputs),
        False,
    )


def _pgd_case(
    shape: tuple[int, ...], layout: str, norm: str, device: torch.device, dtype: torch.dtype
) -> Case:
    inputs = [
        torch.rand(shape, device=device, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])
        for _ in range(3)
    ]

    def linf(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
        return (
            adv.add(grad.sign(), alpha=STEP).sub_(clean).clamp_(-EPS, EPS).add_(clean).clamp_(0, 1)
        )

    def l2(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
        length = functools.partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True)
        offset = (adv - clean).addcmul_(grad, STEP / length(grad))
        return offset.mul_((EPS / length(offset)).clamp_max(1)).add_(clean).clamp_(0, 1)

    eager: dict[str, Function] = {"in place": linf if norm == "linf" else l2, **_foolbox_step(norm)}
    ours = functools.partial(rx.ops.pgd_step, step_size=STEP, eps=EPS, norm=norm)
    label = f"{'x'.join(map(str, shape))} {layout} {norm}"
    return Case(
        "PGD step",
        label,
        inputs,
        ours,
        eager,
        ["in place"],
        _step_traffic(inputs),
        False,
    )


def _foolbox_step(norm: str) -> dict[str, Function]:
    try:
        import eagerpy
        import foolbox
    except ImportError:
        return {}
    attack = foolbox.attacks.LinfPGD() if norm == "linf" else foolbox.attacks.L2PGD()

    def step(*tensors: Tensor) -> Tensor:
        adv, clean, grad = map(eagerpy.astensor, tensors)
        moved = adv + STEP * attack.normalize(grad, x=adv, bounds=(0, 1))
        return attack.project(moved, clean, EPS).clip(0, 1).raw

    return {"Foolbox": step}


def cases(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    """Conv4 at 32 pixels, and ResNet-50 at 224, whose batch is larger on a GPU."""
    batch = 32 if device.type == "cpu" else 256
    maps = (100, 32, 32, 32), (100, 32, 8, 8), (batch, 64, 112, 112), (batch, 2048, 7, 7)
    for shape, layout in itertools.product(maps, LAYOUTS):
        yield _bn_case(shape, layout, device, dtype)
    for shape, layout in zip(maps, itertools.cycle(LAYOUTS), strict=False):
        yield _bn_case(shape, layout, device, dtype, "squared")
    for shape, ending, training in itertools.product(maps[::2], _ENDINGS, (False, True)):
        yield _block_case(shape, ending, training, device, dtype)
    for sizes in (4, 5, 128), (4, 5, 1600), (600, 5, 640), (4, 20, 2048):
        yield _proto_case(*sizes, device, dtype)
    for form, sizes in itertools.product(("padded", "soft", "dot"), ((4, 5, 1600), (600, 5, 640))):
        yield _proto_form_case(form, *sizes, device, dtype)
    images = (75, 3, 32, 32), (75, 3, 84, 84), (batch, 3, 224, 224)
    for shape, layout, norm in itertools.product(images, LAYOUTS, ("linf", "l2")):
        yield _pgd_case(shape, layout, norm, device, dtype)
        yield _pgd_tensor_case(shape, layout, norm, device, dtype)
