"""Mosaic GPU kernels: arrays in, arrays out, no autodiff.

Every kernel is a sweep: one pass over equally shaped channels-last arrays that applies a
per-element formula, writes its results and adds up its terms per channel.
"""

from custom_kernels.mosaic.bits import Bits, pack, unpack
from custom_kernels.mosaic.sweeping import sweep
from custom_kernels.mosaic.tiling import MAX_ELEMENTS, Tuning, tuned

__all__ = ["MAX_ELEMENTS", "Bits", "Tuning", "pack", "sweep", "tuned", "unpack"]
