"""Recognising attention: two products with a softmax between them."""

from jaxops._tools.accelerate.attention.evaluation import EVALUATED
from jaxops._tools.accelerate.attention.masks import fact_about
from jaxops._tools.accelerate.attention.replacement import candidates

__all__ = ["PRIMITIVES", "candidates", "fact_about"]

PRIMITIVES = {*EVALUATED, "exp", "reduce_max", "stop_gradient"}
"""Those of the jitted helpers that the pattern must be followed through."""
