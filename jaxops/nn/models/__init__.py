"""One file for each family of models: its blocks, its variants and its timm names."""

from jaxops.nn.models import efficientnet, resnet

VARIANTS = resnet.VARIANTS | efficientnet.VARIANTS
"""Every model, by timm's name."""
