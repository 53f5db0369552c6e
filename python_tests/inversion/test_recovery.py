import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import rdfml_ext as rx
from rdfml_ext.inversion import GeneratorImages, PyramidImages, Recovery, critics, graphs
from rdfml_ext.inversion.inverter import KeptInverters


@pytest.mark.parametrize(
    "images", [PyramidImages(), GeneratorImages(60, 0.01, width=8)], ids=["pyramid", "generator"]
)
def test_the_teacher_recognises_what_is_recovered(images, pool, device):
    [task] = Recovery(images, per_class=4, flip=False)(pool, [1], 16, 0, device)
    predicted = pool.load(1, device)(task.images.flatten(0, 1).to(device) / 255).argmax(1).cpu()
    assert (predicted == task.outputs.repeat_interleave(4)).float().mean() >= 0.9


def test_huge_statistics_do_not_drown_out_the_class(pool, device):
    recovery = Recovery(PyramidImages(steps=120), per_class=4, flip=False)
    inverter = recovery.prepare(pool, [(1, 0)], 16, device, "float32")
    critic = inverter.critic
    inverter.critic = lambda images: (critic(images)[0], 1000 * critic(images)[1])
    [logits], _ = critic(inverter.run())
    assert (logits.argmax(1) == inverter.targets[0]).float().mean() >= 0.8


def test_the_images_of_the_lowest_loss_are_kept(pool, device):
    inverter = Recovery(PyramidImages(steps=3), per_class=2).prepare(
        pool, [(0, 0)], 16, device, "float32"
    )
    inverter.step()
    first, loss = inverter.best.clone(), inverter.best_loss.clone()
    inverter.bn_weight = 1000
    inverter.step()
    assert torch.equal(inverter.best, first)
    inverter.bn_weight = 0
    inverter.step()
    assert inverter.best_loss < loss
    assert not torch.equal(inverter.best, first)


def test_stacked_teachers_judge_as_they_do_alone(pool, device):
    teachers = [pool.load(i, device) for i in range(3)]
    images = torch.rand(3, 6, 3, 16, 16, device=device, requires_grad=True)
    results = []
    for critic in (critics.Stacked(teachers), critics.one_by_one(teachers)):
        logits, losses = critic(images)
        results.append(
            (
                list(logits),
                losses,
                torch.autograd.grad(losses.sum() + sum(map(torch.sum, logits)), images),
            )
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_inner_loop_reads_no_value_from_the_device(pool, device):
    inverter = Recovery(per_class=2).prepare(pool, [(0, 0), (1, 1)], 16, device, "float32")
    inverter.optimizer.step = lambda: None  # Adam keeps its step count on the CPU there.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        inverter.step()
    called = {event.name for event in profiler.events()}
    assert "aten::where" in called
    assert not called & {"aten::item", "aten::nonzero"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:going on without", "error:.*capturable")
def test_a_cuda_graph_reaches_the_loss_of_eager_steps(pool):
    jobs, cuda = [(0, 0), (1, 1)], torch.device("cuda", 0)
    eager, graphed = (
        Recovery(PyramidImages(10)).prepare(pool, jobs, 16, cuda, "float32") for _ in range(2)
    )
    eager.run()
    graphed.run(cuda_graph=True)
    torch.testing.assert_close(graphed.best_loss, eager.best_loss, rtol=0.05, atol=0)


@pytest.mark.parametrize("images", [PyramidImages(5), GeneratorImages(5, width=4)])
def test_a_kept_inverter_does_anothers_work_as_that_would(images, pool, device):
    recovery, kept = Recovery(images, per_class=2), KeptInverters()
    first, second, fresh = (
        recovery.prepare(pool, jobs, 16, device, "float32")
        for jobs in ([(0, 0), (1, 1)], [(2, 2), (3, 3)], [(2, 2), (3, 3)])
    )
    kept.stand_in(first).run(cuda_graph=True)
    assert kept.stand_in(second) is first
    gap = (first.run(cuda_graph=True) - fresh.run()).abs().mean()
    assert gap <= (0 if device.type == "cpu" else 0.01)  # cuDNN's sums have no fixed order.
    other = recovery.prepare(pool, [(0, 0), (1, 1), (2, 2)], 16, device, "float32")
    assert kept.stand_in(other) is other


def test_tasks_inverted_together_end_as_they_do_alone(pool, device):
    recovery, jobs = Recovery(PyramidImages(steps=3), per_class=2), [(0, 5), (1, 6)]
    together, *alone = (
        recovery.prepare(pool, own, 16, device, "float32").run()
        for own in (jobs, jobs[:1], jobs[1:])
    )
    assert (together - torch.cat(alone)).abs().mean() < 1e-3


@pytest.mark.parametrize("waits", [False, True])
def test_a_graph_is_captured_on_its_warm_up_stream_or_done_without(waits, monkeypatch, recwarn):
    cuda, ran = mock.MagicMock(), []

    @contextmanager
    def graph(graph, stream, **_):
        assert cuda.stream.call_args.args == (stream,)
        yield
        ran.pop()  # A captured step does not run.
        graph.replay = lambda: ran.append("replayed")

    cuda.graph = graph
    monkeypatch.setattr(graphs, "torch", mock.Mock(cuda=cuda))

    def step():
        ran.append("eager")
        if waits and cuda.set_sync_debug_mode.call_args == mock.call("warn"):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    graphs.repeat_as_graph(step, 10, None)
    assert ran == ["eager"] * 3 + ["eager" if waits else "replayed"] * 7
    assert len(recwarn) == waits
    assert cuda.set_sync_debug_mode.call_args == mock.call(cuda.get_sync_debug_mode())


def test_without_batchnorm_recovery_warns_once(monkeypatch):
    monkeypatch.setattr(critics, "_warned", False)
    pool = rx.ModelPool(
        [rx.Teacher(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), input_size=16)] * 2
    )
    with pytest.warns(UserWarning, match="image priors") as caught:
        recovered = rx.recover_images(pool, Recovery(PyramidImages(steps=2), per_class=2), size=16)
    assert len(caught) == 1
    assert recovered.classes == ["0:0", "0:1", "0:2", "1:0", "1:1", "1:2"]


def timm_vit():
    timm = pytest.importorskip("timm")
    return timm.create_model("test_vit", img_size=160, num_classes=3)


def hugging_face_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "image_size": 160}
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=3, **sizes))


class Truncating(nn.Module):
    """It runs at any size, but its patches then get the wrong positions."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 16, 16), nn.Linear(4, 3)
        self.positions = nn.Parameter(torch.randn(100))

    def forward(self, x):
        tokens = self.stem(x).flatten(2)
        return self.head((tokens + self.positions[: tokens.shape[2]]).tanh().mean(2))


@pytest.mark.filterwarnings("ignore:a teacher has no BatchNorm")
@pytest.mark.parametrize(
    ("build", "size", "patches", "side"),
    [
        (timm_vit, 32, 8, 128),
        (timm_vit, 32, None, 160),
        (timm_vit, 40, 2, 48),
        (timm_vit, 200, 2, 160),
        (hugging_face_vit, 32, 4, 64),
        (Truncating, 32, 4, 160),
    ],
)
def test_a_transformer_is_inverted_on_fewer_patches_if_it_can_be(build, size, patches, side):
    model, seen = build(), []
    stem = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-1]))
    pool, probe = rx.ModelPool([rx.Teacher(model, input_size=160)]), torch.rand(2, 3, 32, 32)
    teacher = pool.load(0, torch.device("cpu"))
    before = teacher(probe)
    recovery = Recovery(PyramidImages(steps=2), per_class=1, patches=patches)
    rx.recover_images(pool, recovery, size=size, device="cpu")
    assert seen[-2:] == [side, side]
    assert torch.equal(teacher(probe), before)
