"""Robust, data-free few-shot learning from pools of classifiers, on fused PyTorch kernels.

The examples in the docstrings take `dataclasses`, `torch`, `torch.nn` as `nn` and this package as
`rx` for granted. In them `pool` is a `ModelPool` of small classifiers, and `data` is what
`load_dataset` returns.
"""

import importlib.machinery
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rdfml_ext._api import *  # noqa: F403

__version__ = version("rdfml_ext")


def __getattr__(name: str) -> Any:
    """Import the library, and torch, when it is first used. `rdfml --help` needs neither."""
    is_submodule = importlib.machinery.PathFinder.find_spec(name, globals()["__path__"]) is not None
    if is_submodule:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module(f"{__name__}._api")
        globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
