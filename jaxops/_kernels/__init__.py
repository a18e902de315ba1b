"""The kernels: arrays in, arrays out, no autodiff.

Every kernel is a sweep: one pass over equally shaped arrays that applies a per-element formula,
writes its results and adds up its terms per channel. `scale_factor`, `activations` and
`batch_norm` hold the formulas and their entry points, and `mosaic` runs them on a GPU.
"""

from jaxops._kernels.mosaic.bits import Bits, pack, unpack
from jaxops._kernels.mosaic.tiling import MAX_ELEMENTS, Tuning, tuned

__all__ = ["MAX_ELEMENTS", "Bits", "Tuning", "pack", "tuned", "unpack"]
