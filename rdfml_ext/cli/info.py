"""`rdfml info`"""

import platform
from importlib.metadata import version

import torch

from rdfml_ext._support.devices import has_bfloat16
from rdfml_ext.cli.output import say_table
from rdfml_ext.ops._backend import backend, extension, instruction_set, why_absent


def info() -> None:
    rows = [
        ("rdfml_ext", version("rdfml_ext")),
        ("torch", torch.__version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
    ]
    cards = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    for device in ["cpu", *(cards or ["cuda"])]:
        reason = why_absent(device)
        rows.append(
            (f"{device} backend", backend(device) if reason is None else f"reference ({reason})")
        )
    if extension is not None:
        rows.append(("instruction set", instruction_set()))
        rows.append(
            ("built with", f"{extension.compiler}, against torch {extension.torch_version}")
        )
        rows.append(("CUDA architectures", extension.cuda_architectures or "none"))
    rows.append(("CPU threads", str(torch.get_num_threads())))
    rows.append(("CPU precision", "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"))
    rows += [(card, torch.cuda.get_device_name(card)) for card in cards]
    say_table(rows)
