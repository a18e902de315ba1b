"""Pretrained models, in the folders that timm reads and writes."""

from jaxops.nn.pretrained.images import read_image
from jaxops.nn.pretrained.loading import load_class_names, load_pretrained, load_timm_resnet
from jaxops.nn.pretrained.preprocess import Preprocess
from jaxops.nn.pretrained.saving import save_pretrained

__all__ = [
    "Preprocess",
    "load_class_names",
    "load_pretrained",
    "load_timm_resnet",
    "read_image",
    "save_pretrained",
]
