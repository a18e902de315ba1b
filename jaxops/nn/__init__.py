"""Layers and models as pytrees, and the functions that load, adapt and ship them."""

from jaxops._tools.onnx import export_onnx
from jaxops.nn.layers.attention import Attention
from jaxops.nn.layers.base import AxisName, Layer, Stateless, static
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvOptions,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeOptions,
)
from jaxops.nn.layers.dense import Dense, DenseOptions
from jaxops.nn.layers.dropout import Dropout, DropPath
from jaxops.nn.layers.embedding import Embedding
from jaxops.nn.layers.frozen import Frozen, FrozenState
from jaxops.nn.layers.functions import Activation, Lambda
from jaxops.nn.layers.layer_scale import LayerScale
from jaxops.nn.layers.normalization import (
    BatchNorm,
    BatchNormOptions,
    FoldedNorm,
    GroupNorm,
    LayerNorm,
    RMSNorm,
)
from jaxops.nn.layers.resampling import (
    AdaptiveAvgPool,
    AvgPool,
    Flatten,
    GlobalAvgPool,
    MaxPool,
    Upsample,
)
from jaxops.nn.layers.residual import ResidualBlock
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.models import create_model, list_models
from jaxops.nn.models.classifier import Chain, Classifier
from jaxops.nn.models.convnext import ConvNeXt, ConvNeXtBlock, GlobalResponseNorm
from jaxops.nn.models.efficientnet import (
    EfficientNet,
    InvertedResidual,
    efficientnet_b0,
    mobilenet_v2,
)
from jaxops.nn.models.mobilenet_v3 import MobileNet
from jaxops.nn.models.resnet import ResNet, resnet18, resnet34, resnet50
from jaxops.nn.pretrained import (
    Preprocess,
    load_class_names,
    load_pretrained,
    load_timm_resnet,
    read_image,
    save_pretrained,
)
from jaxops.nn.transforms.freezing import freeze, unfreeze
from jaxops.nn.transforms.inference import for_inference
from jaxops.nn.transforms.recalibration import recalibrate
from jaxops.nn.transforms.reports import InferenceReport, Int8Report
from jaxops.nn.transforms.summary import summary
from jaxops.nn.transforms.surgery import carry_state

__all__ = [
    "Activation",
    "AdaptiveAvgPool",
    "Attention",
    "AvgPool",
    "AxisName",
    "BatchNorm",
    "BatchNormOptions",
    "Chain",
    "Classifier",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvNeXt",
    "ConvNeXtBlock",
    "ConvNorm",
    "ConvOptions",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTransposeOptions",
    "Dense",
    "DenseOptions",
    "DropPath",
    "Dropout",
    "EfficientNet",
    "Embedding",
    "Flatten",
    "FoldedNorm",
    "Frozen",
    "FrozenState",
    "GlobalAvgPool",
    "GlobalResponseNorm",
    "GroupNorm",
    "InferenceReport",
    "Int8Report",
    "InvertedResidual",
    "Lambda",
    "Layer",
    "LayerNorm",
    "LayerScale",
    "MaxPool",
    "MobileNet",
    "Preprocess",
    "RMSNorm",
    "ResNet",
    "ResidualBlock",
    "Sequential",
    "SqueezeExcite",
    "Stateless",
    "Upsample",
    "carry_state",
    "create_model",
    "efficientnet_b0",
    "export_onnx",
    "for_inference",
    "freeze",
    "list_models",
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
