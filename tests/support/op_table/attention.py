import numpy as np

import jaxops
from tests.support.op_table.row import Row

# The second query sees nothing, and the last key is seen by none.
MASK = np.array([[True, False, False], [False, False, False], [True, True, False]])


def attention(q, k, v, bias):
    return jaxops.attention(q, k, v, mask=MASK, bias=bias, causal=True, soft_cap=2.0)


def rotary(x, positions):
    return jaxops.rotary(x, positions, base=3.0)


ROWS = {
    "attention": Row(attention, (("b", 3, 2, 2), ("b", 3, 1, 2), ("b", 3, 1, 1), (2, 1, 3))),
    "rotary": Row(rotary, (("b", 2, 1, 4), (2,))),
}
