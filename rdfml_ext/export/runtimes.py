"""Writing each file format, and running it as a user's program would."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rdfml_ext._support.errors import optional_import

Runner = Callable[[Tensor], Tensor]


def write_pt2(program: ExportedProgram, path: Path, metadata: Mapping[str, Any]) -> Runner:
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={k: json.dumps(v) for k, v in metadata.items()})
    path.write_bytes(file.getvalue())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def write_onnx(program: ExportedProgram, path: Path, metadata: Mapping[str, Any]) -> Runner:
    optional_import("onnxscript", "onnx")
    runtime = optional_import("onnxruntime", "onnx")
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about the exporter's own internals.
            converted = torch.onnx.export(
                program,
                input_names=["images"],
                output_names=["logits" if "classes" in metadata else "embeddings"],
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert converted is not None
    converted.model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
    for node in converted.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    path.write_bytes(converted.model_proto.SerializeToString())
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


WRITERS = {".onnx": write_onnx, ".pt2": write_pt2}
