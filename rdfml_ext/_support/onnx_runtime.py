"""Importing ONNX Runtime so that it sends nothing anywhere."""

import os
from typing import Any

from rdfml_ext._support.errors import optional_import


def onnx_runtime(module: str = "onnxruntime") -> Any:
    """Import it with its telemetry off, unless the user has set that variable."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return optional_import(module, "onnx")
