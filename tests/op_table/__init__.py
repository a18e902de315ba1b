"""One small call of every differentiable op, for the tests that go through them all.

Each row has a function and its arguments' shapes, where "b" is the batch.
"""

from op_table import activations, arrays, batch_norm

WITH_KERNELS = activations.ROWS | batch_norm.ROWS
TABLE = WITH_KERNELS | arrays.ROWS

NOT_DIFFERENTIABLE = {"equals", "rand", "no_grad", "save", "load"}
NOT_OPS = {"nn", "default_implementation", "RunningStats", "BatchNormSaved", "Quantized"}
