"""Running any model on the fused kernels, such that no code can tell but by rounding and the clock.

A module's `forward` is run once on stand-ins (`sandbox`), through which it can change
nothing, and which note all that it reads (`reads`). That gives a closed `graph` of tensor calls, or
a reason why there is none. A `plan` then groups the calls into `steps` on our kernels, and keeps
their channels-last layout from every tensor that other code could see (`layout`).

A module without a graph runs as written, and each module that it calls gets its own try (`scope`).
"""

from rdfml_ext.fusion.module import Fused, fuse, unfused
from rdfml_ext.fusion.scope import call_fused

__all__ = ["Fused", "call_fused", "fuse", "unfused"]
