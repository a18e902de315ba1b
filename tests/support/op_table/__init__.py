"""One small call of every differentiable op, for the tests that go through them all.

Each row has a function and its arguments' shapes, where "b" is the batch.
"""

import jaxops
from tests.support.op_table import activations, arrays, attention, batch_norm, formulas, losses

WITH_KERNELS = activations.ROWS | batch_norm.ROWS | formulas.ROWS
TABLE = WITH_KERNELS | batch_norm.FOLDED | arrays.ROWS | losses.ROWS | attention.ROWS

NOT_DIFFERENTIABLE = {"equals", "rand", "no_grad", "save", "load"}
TOOLS = {"nn", "testing", "accelerate", "autotune", "default_implementation", "differentiable"}
SETTINGS = {"fast_math", "keep_freed_memory"}
NOT_OPS = TOOLS | SETTINGS | {name for name in jaxops.__all__ if name[0].isupper()}
