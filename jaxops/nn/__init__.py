"""Layers and ResNets as pytrees."""

from jaxops.nn.layers import (
    Activation,
    AvgPool,
    BatchNorm,
    Conv2d,
    Dense,
    Flatten,
    GlobalAvgPool,
    Layer,
    MaxPool,
    Sequential,
    Stateless,
    static,
)
from jaxops.nn.pretrained import load_timm_resnet
from jaxops.nn.resnet import ConvNorm, ResidualBlock, ResNet, resnet18, resnet34, resnet50

__all__ = [
    "Activation",
    "AvgPool",
    "BatchNorm",
    "Conv2d",
    "ConvNorm",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "MaxPool",
    "ResNet",
    "ResidualBlock",
    "Sequential",
    "Stateless",
    "load_timm_resnet",
    "resnet18",
    "resnet34",
    "resnet50",
    "static",
]
