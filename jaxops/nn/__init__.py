"""Layers and models as pytrees, and the functions that load, adapt and ship them."""

from jaxops.nn.classifier import Classifier
from jaxops.nn.conv_norm import ConvNorm
from jaxops.nn.convolution import Conv1d, Conv2d, ConvOptions, ConvTranspose2d, ConvTransposeOptions
from jaxops.nn.dense import Dense, DenseOptions
from jaxops.nn.dropout import Dropout, DropPath
from jaxops.nn.efficientnet import EfficientNet, efficientnet_b0, mobilenet_v2
from jaxops.nn.freezing import freeze, unfreeze
from jaxops.nn.frozen import Frozen, FrozenState
from jaxops.nn.functions import Activation, Lambda
from jaxops.nn.inference import for_inference
from jaxops.nn.layer import AxisName, Layer, Stateless, static
from jaxops.nn.normalization import BatchNorm, BatchNormOptions, FoldedNorm, GroupNorm, LayerNorm
from jaxops.nn.overview import summary
from jaxops.nn.pretrained import (
    Preprocess,
    load_class_names,
    load_pretrained,
    load_timm_resnet,
    read_image,
    save_pretrained,
)
from jaxops.nn.recalibration import recalibrate
from jaxops.nn.resampling import AvgPool, Flatten, GlobalAvgPool, MaxPool, Upsample
from jaxops.nn.residual import InvertedResidual, ResidualBlock
from jaxops.nn.resnet import ResNet, resnet18, resnet34, resnet50
from jaxops.nn.sequential import Sequential
from jaxops.nn.squeeze_excite import SqueezeExcite

__all__ = [
    "Activation",
    "AvgPool",
    "AxisName",
    "BatchNorm",
    "BatchNormOptions",
    "Classifier",
    "Conv1d",
    "Conv2d",
    "ConvNorm",
    "ConvOptions",
    "ConvTranspose2d",
    "ConvTransposeOptions",
    "Dense",
    "DenseOptions",
    "DropPath",
    "Dropout",
    "EfficientNet",
    "Flatten",
    "FoldedNorm",
    "Frozen",
    "FrozenState",
    "GlobalAvgPool",
    "GroupNorm",
    "InvertedResidual",
    "Lambda",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "Preprocess",
    "ResNet",
    "ResidualBlock",
    "Sequential",
    "SqueezeExcite",
    "Stateless",
    "Upsample",
    "efficientnet_b0",
    "for_inference",
    "freeze",
    "load_class_names",
    "load_pretrained",
    "load_timm_resnet",
    "mobilenet_v2",
    "read_image",
    "recalibrate",
    "resnet18",
    "resnet34",
    "resnet50",
    "save_pretrained",
    "static",
    "summary",
    "unfreeze",
]
