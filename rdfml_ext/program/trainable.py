"""A program whose layers can be trained. It is stored, and opens again, as an ordinary one."""

from torch import nn

from rdfml_ext.fusion.graph import values_in
from rdfml_ext.program.listing import Instruction, Listing
from rdfml_ext.program.module import Program

_BATCH_NORM = "batch_norm.default"
_IS_TRAINING = 5  # The place of that argument of BatchNorm's.
# Where each kind of layer takes its weight and its bias. All other tensors stay as they are.
_PARAMETERS = {
    "conv2d.default": slice(1, 3),
    "conv2d.padding": slice(1, 3),
    "linear.default": slice(1, 3),
    _BATCH_NORM: slice(1, 3),
    "layer_norm.default": slice(2, 4),
    "group_norm.default": slice(2, 4),
}


def _on_batch_statistics(instruction: Instruction) -> Instruction:
    if instruction.name != _BATCH_NORM:
        return instruction
    args = list(instruction.args)
    args[_IS_TRAINING] = True
    return instruction._replace(args=tuple(args))


class TrainableProgram(Program):
    """Its layers' weights are parameters, and in training mode BatchNorm uses the batch."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.layout, program.weights(), program.trusted)
        learned = {
            value.index - 1  # The input comes first.
            for instruction in self._listing.instructions
            for value in values_in(instruction.args[_PARAMETERS.get(instruction.name, slice(0))])
        }
        for index, weight in enumerate(self.weights()):
            if index in learned:
                setattr(self, f"weight{index}", nn.Parameter(weight))

    def _listing_now(self) -> Listing:
        if not self.training:
            return self._listing
        instructions = map(_on_batch_statistics, self._listing.instructions)
        return self._listing._replace(instructions=list(instructions))
