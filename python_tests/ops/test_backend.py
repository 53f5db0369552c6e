import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import rdfml_ext as rx
from rdfml_ext.cli import main
from rdfml_ext.ops import _backend
from rdfml_ext.ops._backend import extension


def python(code, *options, **environment):
    command = [sys.executable, *options, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_choosing_a_backend_ends_with_the_block(native):
    with pytest.raises(KeyError), rx.use_backend("reference"):  # noqa: PT012
        assert rx.ops.backend("cpu") == "reference"
        raise KeyError
    assert rx.ops.backend("cpu") == "native"


def test_native_raises_where_it_is_absent(native):
    with pytest.raises(RuntimeError, match="absent on mps"):
        rx.ops.backend("mps")


@pytest.mark.parametrize("name", rx.ops.reference.__all__)
def test_the_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(rx.ops, name)) == inspect.signature(
        getattr(rx.ops.reference, name)
    )


def test_importing_is_light_leaves_cuda_alone_and_obeys_the_environment():
    heavy = "{'torchvision', 'matplotlib', 'typer', 'click', 'jinja2', 'timm', 'transformers'}"
    code = f"""if True:
        import sys, torch
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
        import rdfml_ext as rx
        print(rx.ops.backend(), {heavy} & set(sys.modules))
    """
    assert python(code, RDFML_BACKEND="reference").stdout == "reference set()\n"


def test_a_binary_that_does_not_load_gives_one_warning_and_the_reference(native, tmp_path):
    package = shutil.copytree(Path(rx.__file__).parent, tmp_path / "rdfml_ext")
    shutil.copytree(Path(extension.__file__).parent, package, dirs_exist_ok=True)
    next(package.glob("librdfml_cpu.*")).write_bytes(b"built for another torch")
    code = """if True:
        import torch, rdfml_ext as rx, rdfml_ext.cli
        print(rx.ops.channel_moments(torch.tensor([[1.0], [5.0]]))[1].item())
        rx.cli.main(["info"])
    """
    path = os.pathsep.join([str(tmp_path), *(p for p in sys.path if "site-packages" in p)])
    result = python(code, "-S", "-P", PYTHONPATH=path, RDFML_BACKEND="auto")
    assert result.stderr.count("slower PyTorch fallbacks") == 1
    assert result.stdout.startswith("4.0\n")
    assert "reference (the compiled kernels did not load" in result.stdout


def test_a_card_that_the_binary_has_no_code_for_is_tried_once(native, monkeypatch, capsys):
    launch = mock.Mock(side_effect=RuntimeError("no kernel image is available"))
    cuda = mock.Mock(device_count=lambda: 1, get_device_capability=lambda _: (6, 1))
    card = mock.Mock(cuda=cuda, device=torch.device, **{"ops.rdfml.moments": launch})
    monkeypatch.setattr(_backend, "torch", card)
    monkeypatch.setattr(_backend, "_library", lambda *_: Path(__file__))
    monkeypatch.setattr(_backend, "absent_because", {"cpu": None})
    monkeypatch.setattr(torch, "cuda", cuda)
    with rx.use_backend("auto"), pytest.warns(UserWarning, match="fallbacks") as caught:
        found = [rx.ops.backend("cuda:0"), rx.ops.backend("cuda:0"), main(["info"])]
    assert found == ["reference", "reference", 0]
    assert launch.call_count == len(caught) == 1
    assert "TORCH_CUDA_ARCH_LIST=6.1" in capsys.readouterr().out
