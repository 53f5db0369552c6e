"""A program's layout, read into calls. Nothing in it is taken on trust."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from rdfml_ext._support.errors import InputError, check_count
from rdfml_ext.fusion.graph import Value, replace, values_in
from rdfml_ext.program import operators

CONSTANTS = torch.dtype, torch.layout, torch.memory_format
MOST_CALLS = 20_000
_MOST_ITEMS = 4096  # in one list of arguments
DEVICE = Value(-1)  # Stands for the input's device.


class Instruction(NamedTuple):
    """One call. A `Value` in its arguments is the input, a weight or an earlier result."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spent: list[int]  # The values that nothing after it uses.

    def arguments(self, look_up: Callable[[Value], Any]) -> tuple[Any, Any]:
        return replace((self.args, self.kwargs), Value, look_up)


class Listing(NamedTuple):
    instructions: list[Instruction]
    output: int

    def run(self, values: list[Any], device: Any, call: Callable[..., Any]) -> Any:
        """`values` has the input and the weights. `call` gets an instruction and its arguments."""

        def look_up(value: Value) -> Any:
            return device if value is DEVICE else values[value.index]

        for instruction in self.instructions:
            values.append(call(instruction, *instruction.arguments(look_up)))
            for index in instruction.spent:
                values[index] = None
        return values[self.output]


def constant(name: Any) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, CONSTANTS):
        raise InputError(f"{name!r:.60} is not a dtype or a memory layout")
    return found


def _decode(item: Any, known: int, depth: int = 0) -> Any:
    """Check one call. `known` counts the values that exist by now."""
    if isinstance(item, list):
        if len(item) > _MOST_ITEMS or depth > 3:
            raise InputError("a call's arguments are too long or too deep")
        return [_decode(part, known, depth + 1) for part in item]
    if not isinstance(item, dict):
        return item
    if "value" in item:
        check_count("the index of a value", item["value"], 0, known - 1)
        return Value(item["value"])
    return DEVICE if "device" in item else constant(item["constant"])


def _instructions(calls: list[Any], known: int) -> Iterator[Instruction]:
    for step, (name, args, keywords) in enumerate(calls):
        kwargs = {key: _decode(value, known + step) for key, value in keywords}
        yield Instruction(
            name, operators.find(name), tuple(_decode(args, known + step)), kwargs, []
        )


def read_listing(layout: dict[str, Any]) -> Listing:
    known, calls, output = 1 + len(layout["weights"]), layout["calls"], layout["output"]
    check_count("the number of a network's calls", len(calls), 0, MOST_CALLS)
    check_count("the index of a network's output", output, 0, known + len(calls) - 1)
    instructions = list(_instructions(calls, known))
    last_use = {}
    for result, instruction in enumerate(instructions, known):
        last_use[result] = instruction
        for value in values_in((instruction.args, instruction.kwargs)):
            last_use[value.index] = instruction
    for index, instruction in last_use.items():
        if index not in (output, DEVICE.index):
            instruction.spent.append(index)
    return Listing(instructions, output)
