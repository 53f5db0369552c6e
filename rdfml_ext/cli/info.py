"""`rdfml info`"""

import platform
from importlib.metadata import version

import torch

from rdfml_ext._support.devices import has_bfloat16
from rdfml_ext.cli.output import say_table
from rdfml_ext.ops._backend import absent_because, backend, extension, instruction_set


def info() -> None:
    """Show versions, the backend on each device, and why kernels are absent."""
    rows = [
        ("rdfml_ext", version("rdfml_ext")),
        ("torch", torch.__version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
    ]
    for device, reason in absent_because.items():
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
    rows += [(f"cuda:{i}", torch.cuda.get_device_name(i)) for i in range(torch.cuda.device_count())]
    say_table(rows)
