"""The way from a function of arrays to a GPU kernel. Its modules, in the order that a call takes:

1. `choice` decides between XLA and a kernel.
2. `call` takes a user's function, which `traced` records and `picking` rids of gathers. `sweeper`
   takes one of the built-in `formulas`.
3. `rules` makes the call a `primitive` with its own derivatives and `vmap`, each planned afresh.
   `row_statistics` finds what the gradient can reuse.
4. `split` cuts the function into a `Kernel` and a few small steps for XLA. For that, `inlining`
   flattens its calls and `program` drops its shapes.
5. `partitioning` gives each device its share.
6. `kernel` is lowered, through `mosaic` on a GPU.
"""

from jaxops._kernels.mosaic.tuning import Tuning, tuned

__all__ = ["Tuning", "tuned"]
