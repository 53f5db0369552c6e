"""Running any model's own code on the fused kernels.

Nothing is traced or rewritten. While a model runs, a `TorchFunctionMode` sees each call that it
makes. A BatchNorm is put off for as long as the calls that follow extend a pattern, and the whole
pattern then runs as one kernel. Control flow, hooks, modes and weights are therefore the model's.
"""

from rdfml_ext.nn.fusion.mode import fusing, request_moments, settle
from rdfml_ext.nn.fusion.module import Fused, fuse

__all__ = ["Fused", "fuse", "fusing", "request_moments", "settle"]
