"""From a module to a program."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.program.listing import CONSTANTS
from rdfml_ext.program.module import Program

# A view that suited the example's memory layout need not suit another's.
_RENAMED = {"_unsafe_view.default": "reshape.default", "view.default": "reshape.default"}


class _Opaque(nn.Module):
    """Hides a module's layers from the tracer, which cannot follow an exception out of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.call = module.__call__

    def forward(self, x: Tensor) -> Any:
        return self.call(x)


def trace_program(module: nn.Module, example: Tensor) -> Program:
    """Trace what `module` computes, with only the weights that it uses. `example` has two rows."""
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            exported = torch.export.export(
                _Opaque(module), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
            )
            if any(node.op == "get_attr" for node in exported.graph.nodes):
                exported = exported.run_decompositions({})  # Inlines no_grad and autocast.
    except Exception as error:  # The tracer raises whatever the model's own code does.
        raise InputError(f"torch.export cannot trace it: {first_line(error)}") from error
    held = {**exported.state_dict, **exported.constants}
    targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
    nodes = list(exported.graph.nodes)
    *candidates, images = (node for node in nodes if node.op == "placeholder")
    stored = [node for node in candidates if node.users]
    calls = [n for n in nodes if n.op == "call_function" and "_assert" not in str(n.target)]
    places = {node: index for index, node in enumerate([images, *stored, *calls])}
    tensors: list[Any] = [held[str(targets[node.name])] for node in stored]
    weights = [
        t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for t in tensors
    ]
    layout = {
        "weights": [[list(w.shape), _encode(w.dtype, {})["constant"]] for w in weights],
        "calls": [_call(node, places) for node in calls],
        "output": places[nodes[-1].args[0][-1]],
    }
    return Program(layout, weights, trusted=True)


def _call(node: Node, places: dict[Node, int]) -> list[Any]:
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(node.target, "namespace", "aten") != "aten":
        name = str(node.target)
    keywords = [[key, _encode(value, places)] for key, value in node.kwargs.items()]
    return [_RENAMED.get(name, name), _encode(node.args, places), keywords]


def _encode(item: Any, places: dict[Node, int]) -> Any:
    if isinstance(item, Node):
        return {"value": places[item]}
    if isinstance(item, list | tuple):
        return [_encode(part, places) for part in item]
    if isinstance(item, torch.device):
        return {"device": None}
    if isinstance(item, CONSTANTS):
        return {"constant": str(item).removeprefix("torch.")}
    return item
