"""A traced network as plain data, which opens without its Python classes and can run no code.

A program is a list of calls to PyTorch's tensor operators, as `torch.export` records them. Only
operators that compute on tensors are accepted, so one read from a file can touch nothing else.
"""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.nn.fusion.graph import Graph
from rdfml_ext.nn.fusion.plan import Plan
from rdfml_ext.nn.fusion.scope import may_run_plan, run_plan

# Sizes that follow from the batch size are Python arithmetic in a trace.
_ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "mod")
_FACTORIES = ("arange", "empty", "eye", "full", "linspace", "ones", "scalar_tensor", "zeros")
# The other operators with an underscore may skip their bounds checks.
_INTERNAL = (
    "_adaptive_avg_pool2d",
    "_convolution",
    "_native_batch_norm_legit_no_training",
    "_softmax",
    "_to_copy",
    "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa",
    "_weight_norm",
)
_CONSTANTS = torch.dtype, torch.layout, torch.memory_format


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return (
        getattr(getattr(torch.ops.aten, packet), overload) if overload else getattr(operator, name)
    )


def _check_operator(name: str) -> None:
    packet, _, overload = name.partition(".")
    if packet in _INTERNAL or packet.startswith("__") or not packet.startswith("_"):
        found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        if overload and isinstance(found, torch._ops.OpOverload):
            kinds = [str(argument.type) for argument in found._schema.arguments]
            if packet in _FACTORIES or kinds[:1] in (["Tensor"], ["List[Tensor]"]):
                return
    if name not in _ARITHMETIC:
        raise InputError(f"the operator {name!r} is not one that a stored network may use")


class Program(nn.Module):
    """Maps one tensor, of any batch size, to another. Its weights are buffers.

    Args:
        layout: `weights` gives each weight's shape and dtype. Each of `calls` is an operator's
            name, its arguments and its keywords; `{"value": i}` there stands for the i-th of the
            input, the weights and the earlier results. `output` is such an index too.
    """

    def __init__(self, layout: dict[str, Any]) -> None:
        super().__init__()
        self.layout = layout
        for index, (shape, dtype) in enumerate(layout["weights"]):
            self.register_buffer(f"weight{index}", torch.empty(shape, dtype=_constant(dtype)))
        last_use: dict[int, int] = {}
        for step, (name, *arguments) in enumerate(layout["calls"]):
            _check_operator(name)
            last_use |= dict.fromkeys(_references(arguments), step)
        last_use.pop(layout["output"], None)
        self._spent: list[list[int]] = [[] for _ in layout["calls"]]
        for value, step in last_use.items():
            self._spent[step].append(value)

    def forward(self, x: Tensor) -> Tensor:
        if may_run_plan(x) and (plan := self._plan()).gains:
            return run_plan(plan, [x, x.device, *self._buffers.values()])
        values: list[Any] = [x, *self._buffers.values()]

        def decode(item: Any) -> Any:
            if isinstance(item, list):
                return [decode(part) for part in item]
            if not isinstance(item, dict):
                return item
            if "value" in item:
                return values[item["value"]]
            return x.device if "device" in item else _constant(item["constant"])

        for (name, args, kwargs), spent in zip(self.layout["calls"], self._spent, strict=True):
            values.append(_operator(name)(*decode(args), **{k: decode(v) for k, v in kwargs}))
            for index in spent:
                values[index] = None
        return values[self.layout["output"]]

    def _plan(self) -> Plan:
        graph = Graph()
        x, device, *weights = map(graph.add_input, range(2 + len(self._buffers)))
        values = [x, *weights]

        def decode(item: Any) -> Any:
            if isinstance(item, list):
                return [decode(part) for part in item]
            if not isinstance(item, dict):
                return item
            if "value" in item:
                return values[item["value"]]
            return device if "device" in item else _constant(item["constant"])

        for name, args, kwargs in self.layout["calls"]:
            values.append(graph.add_call(_operator(name), tuple(decode(args)), {k: decode(v) for k, v in kwargs}).result)
        graph.output = values[self.layout["output"]]
        return Plan(graph, torch.is_grad_enabled())

    @classmethod
    def trace(cls, module: nn.Module, example: Tensor) -> "Program":
        """What `module` computes, with only the weights that it uses. `example` has two rows."""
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
        inputs = [node for node in nodes if node.op == "placeholder"]
        stored = [node for node in inputs[:-1] if node.users]
        calls = [
            node
            for node in nodes
            if node.op == "call_function" and "_assert" not in str(node.target)
        ]
        places = {node: index for index, node in enumerate([inputs[-1], *stored, *calls])}
        weights: list[Any] = [held[str(targets[node.name])] for node in stored]
        program = cls(
            {
                "weights": [[list(w.shape), _encode(w.dtype, {})["constant"]] for w in weights],
                "calls": [_call(node, places) for node in calls],
                "output": places[nodes[-1].args[0][-1]],
            }
        )
        program.load_state_dict({f"weight{i}": weight for i, weight in enumerate(weights)})
        return program


class _Opaque(nn.Module):
    """Hides a module's layers from the tracer, which cannot follow an exception out of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.call = module.__call__

    def forward(self, x: Tensor) -> Any:
        return self.call(x)


def _call(node: Node, places: dict[Node, int]) -> list[Any]:
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(node.target, "namespace", "aten") != "aten":
        name = str(node.target)
    name = {"_unsafe_view.default": "reshape.default", "view.default": "reshape.default"}.get(
        name, name
    )  # A view that suited the example's memory layout need not suit another's.
    keywords = [[key, _encode(value, places)] for key, value in node.kwargs.items()]
    return [name, _encode(node.args, places), keywords]


def _encode(item: Any, places: dict[Node, int]) -> Any:
    if isinstance(item, Node):
        return {"value": places[item]}
    if isinstance(item, list | tuple):
        return [_encode(part, places) for part in item]
    if isinstance(item, torch.device):
        return {"device": None}
    if isinstance(item, _CONSTANTS):
        return {"constant": str(item).removeprefix("torch.")}
    return item


def _constant(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), _CONSTANTS):
        raise InputError(f"{name!r} is not a dtype or a memory layout")
    return found


def _references(item: Any) -> list[int]:
    if isinstance(item, list):
        return [index for part in item for index in _references(part)]
    return [item["value"]] if isinstance(item, dict) and "value" in item else []
