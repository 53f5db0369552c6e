"""From one call of a module, or of a method of one, to a graph."""

from typing import Any, NamedTuple

import torch
from torch import nn

from rdfml_ext._support import torch_internals
from rdfml_ext._support.errors import first_line
from rdfml_ext.fusion import readers
from rdfml_ext.fusion.graph import Graph
from rdfml_ext.fusion.hooks import MomentsHook, PassHook
from rdfml_ext.fusion.reads import Found, Reads, Repeat, is_data
from rdfml_ext.fusion.sandbox import Sandbox
from rdfml_ext.fusion.symbols import Recorder, Symbol, UntraceableError, refuse
from rdfml_ext.fusion.vetting import is_fixed


class Invocation(NamedTuple):
    """A call that is about to be made. For a module it starts at the hooks, after `__call__`."""

    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Interception:
    """The base of what stands in for a module's call while its model is being fused."""


def is_compiled(layer: nn.Module) -> bool:
    """Such a part is left to its compiler, or to the wrapper that copies it."""
    override = vars(layer).get(torch_internals.CALL_OVERRIDE)
    if override is not None and not isinstance(override, Interception):
        return True
    if isinstance(layer, nn.DataParallel):  # On one device it calls its module as it is.
        return len(layer.device_ids) > 1
    return isinstance(layer, torch.jit.ScriptModule) or torch_internals.is_compiled_wrapper(layer)


def _extras(layer: nn.Module, _: None) -> str:
    if is_compiled(layer):
        return "is compiled"
    if torch_internals.has_backward_hooks(layer):
        return "has a backward hook"
    return "hooks" if torch_internals.has_forward_hooks(layer) else ""


def _part(invocation: Invocation, index: int) -> Any:
    return invocation[index]


def measure(x: torch.Tensor, hook: MomentsHook, layer: nn.Module) -> None:
    """In a graph, this stands for the hook through which `BNStatLoss` sees a layer's input."""
    hook(layer, (x,), {})


class _Tracer:
    def __init__(self, reads: Reads) -> None:
        self.read = reads.read
        self.recorder = Recorder(reads)
        self.sandbox = Sandbox(reads, self.recorder, self.call_layer)

    def trace(self, invocation: Invocation) -> Graph:
        callee, args, kwargs = (self.read(_part, Found(0, invocation), i) for i in range(3))
        arguments = self.sandbox.stand_in(args), dict(self.sandbox.stand_in(kwargs))
        if isinstance(callee.value, nn.Module):
            output = self.call_layer(callee, *arguments, outermost=True)
        else:
            output = self.sandbox.call(callee, *arguments)
        _check_output(output)
        self.recorder.graph.output = self.recorder.encode(output)
        return self.recorder.graph

    def call_layer(
        self, layer: Found, args: tuple[Any, ...], kwargs: dict[str, Any], outermost: bool = False
    ) -> Any:
        """Call a module as `nn.Module.__call__` does. A hook is traced like any other code."""
        table = self.read(readers.own_table, layer)
        is_marked = self.read(readers.any_filled, table, torch_internals.CALL_CHANGERS).value
        may_differ = is_marked or isinstance(layer.value, nn.DataParallel | torch.jit.ScriptModule)
        extras = self.read(_extras, layer).value if may_differ else ""
        if extras not in ("", "hooks"):
            refuse(f"calls a {type(layer.value).__name__} that {extras}")
        forward = self.sandbox.attribute(layer, "forward")
        if not extras:
            return forward(*args, **kwargs)
        module = self.sandbox.stand_in(layer)
        for hook, with_kwargs in self._hooks(layer, True, outermost):
            if type(hook.value) is MomentsHook:
                self._measure(args[0], hook, layer)
            elif with_kwargs:
                changed = self.sandbox.call(hook, (module, args, kwargs), {})
                args, kwargs = (args, kwargs) if changed is None else changed
            elif (changed := self.sandbox.call(hook, (module, args), {})) is not None:
                args = changed if type(changed) is tuple else (changed,)
        output = forward(*args, **kwargs)
        for hook, with_kwargs in self._hooks(layer, False, outermost):
            seen = (module, args, kwargs, output) if with_kwargs else (module, args, output)
            changed = self.sandbox.call(hook, seen, {})
            output = output if changed is None else changed
        return output

    def _hooks(self, layer: Found, before: bool, outermost: bool) -> list[tuple[Found, bool]]:
        """List the hooks, less those that only mark the ends of a pass."""
        listed = self.read(torch_internals.forward_hooks, layer, before)
        graph, hooks = self.recorder.graph, []
        for index in range(self.read(_count, listed).value):
            entry = self.read(_part, listed, index)
            hook = self.read(_part, entry, 0)
            if type(hook.value) is not PassHook:
                hooks.append((hook, self.read(_part, entry, 1).value))
            elif outermost:
                (graph.opening if before else graph.closing).append(self.recorder.input(hook))
            else:
                refuse("calls a model that BNStatLoss watches")
        return hooks

    def _measure(self, x: Any, hook: Found, layer: Found) -> None:
        args = self.recorder.encode(x), self.recorder.input(hook), self.recorder.input(layer)
        self.recorder.add(measure, args, {})


def _count(items: tuple[Any, ...], _: None) -> int:
    return len(items)


def _check_output(item: Any) -> None:
    kind = type(item)
    if kind in (tuple, list, dict):
        for part in (*item, *item.values()) if kind is dict else item:
            _check_output(part)
    elif kind is not Symbol and not is_data(item):
        refuse("returns something other than tensors and constants")


def trace(invocation: Invocation) -> tuple[Repeat, Graph | str]:
    """Give a check that the model is unchanged, and its graph or the reason why it has none."""
    reads = Reads(is_fixed)
    outcome: Graph | str
    try:
        outcome = _Tracer(reads).trace(invocation)
    except UntraceableError as error:
        outcome = f"it {error}"
    except Exception as error:  # If the fault is the model's, its own code will now raise it.
        outcome = f"tracing it raised {type(error).__name__}: {first_line(error)}"
    return reads.finish(), outcome
