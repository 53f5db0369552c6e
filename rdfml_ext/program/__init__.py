"""A traced network as plain data, which opens without its Python classes and can run no code.

A program is a list of calls to PyTorch's tensor operators, as `torch.export` records them. One from
a file may use only the `operators` that check their bounds, within a `budget` of memory and work.
"""

from rdfml_ext.program.module import Program
from rdfml_ext.program.operators import UnsafeProgramError
from rdfml_ext.program.tracing import trace_program

__all__ = ["Program", "UnsafeProgramError", "trace_program"]
