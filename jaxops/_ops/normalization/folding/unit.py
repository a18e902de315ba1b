"""The old name of `ConvBN`, until its importers have moved."""

from jaxops._ops.normalization.folding.conv_bn import ConvBN

Unit = ConvBN
