"""Running a program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.fusion.graph import Graph, Value
from rdfml_ext.fusion.plan import Plan
from rdfml_ext.fusion.scope import may_run_plan, run_plan
from rdfml_ext.program.budget import rehearse
from rdfml_ext.program.listing import Instruction, Listing, constant, read_listing
from rdfml_ext.program.operators import UnsafeProgramError


def _call(instruction: Instruction, args: Any, kwargs: Any) -> Any:
    return instruction.function(*args, **kwargs)


class Program(nn.Module):
    """Maps (N, C, H, W) images, for any N, to one tensor. Its weights are buffers.

    Args:
        layout: `weights` gives each weight's shape and dtype. Each of `calls` is an operator's
            name, its arguments and its keywords; `{"value": i}` there stands for the i-th of the
            input, the weights and the earlier results. `output` is such an index too.
        trusted: Otherwise each new shape of input is rehearsed before it is run.
    """

    def __init__(self, layout: dict[str, Any], weights: Sequence[Tensor], trusted: bool) -> None:
        super().__init__()
        self.layout = layout
        self.trusted = trusted
        declared = [(tuple(shape), constant(dtype)) for shape, dtype in layout["weights"]]
        if declared != [(weight.shape, weight.dtype) for weight in weights]:
            raise InputError("its network's weights are not those that it lists")
        for index, weight in enumerate(weights):
            self.register_buffer(f"weight{index}", weight)
        self._start()

    def _start(self) -> None:
        self._listing = read_listing(self.layout)
        self._plans: dict[tuple[bool, bool], Plan] = {}  # by the grad mode, and its own mode
        self._rehearsed: dict[tuple[int, ...], torch.Size] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Operators cannot be pickled, so they are looked up again."""
        return super().__getstate__() | dict.fromkeys(("_listing", "_plans", "_rehearsed"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"trusted": True, **state})
        self._start()

    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight{index}") for index in range(len(self.layout["weights"]))]

    def _listing_now(self) -> Listing:
        return self._listing

    def output_shape(self, *shape: int) -> torch.Size:
        """Return the output's shape for this input's, and raise unless that is safe to run."""
        if shape not in self._rehearsed:
            self._rehearsed[shape] = rehearse(
                self._listing, shape, [w.detach() for w in self.weights()]
            )
        return self._rehearsed[shape]

    def forward(self, x: Tensor) -> Tensor:
        if self.trusted or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._run(x)
        try:
            if self.output_shape(*x.shape)[:1] != x.shape[:1]:
                raise InputError("the stored network does not give a row for each image")
            return self._run(x)
        except UnsafeProgramError as error:
            raise InputError(f"the stored network is refused on {len(x)} images: {error}") from None
        except (RuntimeError, IndexError, ZeroDivisionError) as error:  # Some turn on values.
            raise InputError(f"the stored network fails: {first_line(error)}") from error

    def _run(self, x: Tensor) -> Tensor:
        weights = self.weights()
        if may_run_plan(x) and (plan := self._plan()).gains:
            return run_plan(plan, [x.device, x, *weights])
        return self._listing_now().run([x, *weights], x.device, _call)

    def _plan(self) -> Plan:
        modes = torch.is_grad_enabled(), self.training
        if modes not in self._plans:
            self._plans[modes] = Plan(self._graph(), with_gradients=modes[0])
        return self._plans[modes]

    def _graph(self) -> Graph:
        graph = Graph()
        device, *values = map(graph.add_input, range(2 + len(self.layout["weights"])))

        def record(instruction: Instruction, args: Any, kwargs: Any) -> Value:
            call = graph.add_call(instruction.function, args, kwargs)
            if call.in_place:  # Every name of that tensor now stands for its new value.
                values[:] = [call.result if own is call.operands[0] else own for own in values]
            return call.result

        graph.output = self._listing_now().run(values, device, record)
        return graph
