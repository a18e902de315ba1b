"""Reading another library's traced program, and putting jaxops' ops into it."""

from jaxops.rewriting.function import Accelerated, accelerate
from jaxops.rewriting.report import Report

__all__ = ["Accelerated", "Report", "accelerate"]
