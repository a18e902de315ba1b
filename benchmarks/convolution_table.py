"""Convolutions from real networks, as jaxops' ops and as plain `lax`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array, lax

import jaxops

MEMBERS = 4  # Of an ensemble, or steps of a scan.

Convolve = Callable[[Array, Array], Array]


class Layer(NamedTuple):
    x: tuple[int, ...]
    """With the channels last, whatever the layer's layout."""
    outputs: int
    window: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    dilation: int = 1
    groups: int = 1
    padded: bool = True
    """By `window // 2`, or for a transposed layer so that the result is `stride` times x."""
    transposed: bool = False
    channels_first: bool = False
    inside: Literal["", "ensemble", "per example", "scan"] = ""
    """A `vmap` over inputs and filters, a `vmap` over the batch, or a `scan` over inputs."""

    @property
    def axes(self) -> int:
        return len(self.x) - 2

    def each_axis(self, value: int | tuple[int, ...]) -> tuple[int, ...]:
        return (value,) * self.axes if isinstance(value, int) else value

    @property
    def padding(self) -> tuple[int, ...]:
        sizes = zip(self.each_axis(self.window), self.each_axis(self.stride), strict=True)
        return tuple(
            self.padded * ((n - step + 1) // 2 if self.transposed else n // 2 * self.dilation)
            for n, step in sizes
        )

    @property
    def output_padding(self) -> tuple[int, ...]:
        sizes = zip(self.each_axis(self.window), self.each_axis(self.stride), strict=True)
        return tuple((n - step) % 2 for n, step in sizes)

    def types(self, dtype: Any) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Return the types of x and of the filter."""
        (batch, *pixels, inputs), window = self.x, self.each_axis(self.window)
        wide, narrow = (inputs, self.outputs) if self.transposed else (self.outputs, inputs)
        x, w = self.x, (*window, narrow // self.groups, wide)
        if self.channels_first:
            x, w = (batch, inputs, *pixels), (wide, narrow // self.groups, *window)
        x = (MEMBERS, *x) if self.inside in ("ensemble", "scan") else x
        w = (MEMBERS, *w) if self.inside == "ensemble" else w
        return jax.ShapeDtypeStruct(x, dtype), jax.ShapeDtypeStruct(w, dtype)

    def op(self) -> Convolve:
        name = f"conv_transpose{self.axes}d" if self.transposed else f"conv{self.axes}d"
        more = {"output_padding": self.output_padding} if self.transposed else {}
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        axis = 1 if self.channels_first else -1
        op = getattr(jaxops, name)
        return self._placed(
            functools.partial(op, padding=self.padding, channel_axis=axis, **options, **more)
        )

    def plain(self) -> Convolve:
        """Return the layer as Flax writes it."""
        pixels = "DHW"[-self.axes :]
        image, filter_ = (f"N{pixels}C", f"{pixels}IO")
        if self.channels_first:
            image, filter_ = (f"NC{pixels}", f"OI{pixels}")
        options: dict[str, Any] = {
            "rhs_dilation": self.each_axis(self.dilation),
            "dimension_numbers": (image, filter_, image),
        }
        convolve: Callable[..., Array]
        if self.transposed:
            sizes = zip(self.each_axis(self.window), self.padding, self.output_padding, strict=True)
            pads = [(n - 1 - pad, n - 1 - pad + more) for n, pad, more in sizes]
            convolve = functools.partial(lax.conv_transpose, transpose_kernel=True, **options)
        else:
            pads = [(pad, pad) for pad in self.padding]
            options["feature_group_count"] = self.groups
            convolve = functools.partial(lax.conv_general_dilated, **options)
        return self._placed(lambda x, w: convolve(x, w, self.each_axis(self.stride), pads))

    def _placed(self, convolve: Convolve) -> Convolve:
        return {
            "": convolve,
            "ensemble": jax.vmap(convolve),
            "per example": jax.vmap(lambda x, w: convolve(x[None], w)[0], (0, None)),
            "scan": lambda x, w: lax.map(lambda step: convolve(step, w), x),
        }[self.inside]


TUNED = {
    "ResNet stem, 7/2": Layer((8, 224, 224, 3), 64, 7, 2),
    "ResNet 3 x 3, first stage": Layer((8, 56, 56, 64), 64, 3),
    "ResNet 3 x 3, third stage": Layer((16, 14, 14, 256), 256, 3),
    "ResNet 3 x 3, last stage": Layer((16, 7, 7, 512), 512, 3),
    "ResNet 3/2": Layer((8, 56, 56, 128), 128, 3, 2),
    "ResNet 1 x 1, widening": Layer((8, 56, 56, 64), 256, 1),
    "ResNet 1 x 1, narrowing": Layer((16, 14, 14, 1024), 256, 1),
    "ResNet shortcut, 1/2": Layer((8, 56, 56, 256), 512, 1, 2),
    "ResNet 3 x 3, batch 1": Layer((1, 28, 28, 128), 128, 3),
    "ResNet 3 x 3, channels first": Layer((8, 28, 28, 128), 128, 3, channels_first=True),
    "ResNeXt, 32 groups of 4": Layer((8, 56, 56, 128), 128, 3, groups=32),
    "ResNeXt, 32 groups of 8": Layer((8, 28, 28, 256), 256, 3, groups=32),
    "ResNeXt, 32 groups of 16": Layer((16, 14, 14, 512), 512, 3, groups=32),
    "ResNeXt, 32 groups of 8, 3/2": Layer((8, 56, 56, 256), 256, 3, 2, groups=32),
    "AlexNet 5 x 5, 2 groups": Layer((8, 27, 27, 96), 256, 5, groups=2),
    "ShuffleNet 1 x 1, 3 groups": Layer((16, 28, 28, 240), 60, 1, groups=3),
    "MobileNet stem, 3/2": Layer((16, 224, 224, 3), 32, 3, 2),
    "MobileNet depthwise 3": Layer((16, 56, 56, 144), 144, 3, groups=144),
    "MobileNet depthwise 3/2": Layer((8, 112, 112, 96), 96, 3, 2, groups=96),
    "EfficientNet depthwise 5": Layer((16, 14, 14, 672), 672, 5, groups=672),
    "ConvNeXt depthwise 7": Layer((8, 56, 56, 96), 96, 7, groups=96),
    "RepLKNet depthwise 13": Layer((4, 28, 28, 128), 128, 13, groups=128),
    "ConvNeXt stem, 4/4": Layer((16, 224, 224, 3), 96, 4, 4, padded=False),
    "ViT patches, 16/16": Layer((8, 224, 224, 3), 384, 16, 16, padded=False),
    "SegFormer, 8/8": Layer((8, 64, 64, 64), 64, 8, 8, padded=False),
    "DeepLab, dilated by 6": Layer((4, 33, 33, 256), 256, 3, dilation=6),
    "Inception 1 x 7": Layer((16, 17, 17, 128), 128, (1, 7)),
    "MNIST 5 x 5, one channel": Layer((128, 28, 28, 1), 32, 5),
    "image output, 3 channels": Layer((4, 128, 128, 64), 3, 3),
    "Atari 8/4": Layer((64, 84, 84, 4), 32, 8, 4, padded=False),
    "Atari 4/2, in scan": Layer((64, 20, 20, 32), 64, 4, 2, padded=False, inside="scan"),
    "IMPALA 3 x 3, in scan": Layer((16, 32, 32, 16), 16, 3, inside="scan"),
    "CIFAR 3 x 3, ensemble": Layer((16, 16, 16, 64), 64, 3, inside="ensemble"),
    "CIFAR 3 x 3, vmap over examples": Layer((32, 16, 16, 128), 128, 3, inside="per example"),
    "DCGAN transposed, 4/2": Layer((16, 16, 16, 256), 128, 4, 2, transposed=True),
    "DCGAN output, 4/2": Layer((16, 32, 32, 64), 3, 4, 2, transposed=True),
    "U-Net transposed, 2/2": Layer((4, 64, 64, 128), 64, 2, 2, transposed=True),
    "Whisper 1-D, 3/2": Layer((2, 3000, 384), 384, 3, 2),
    "wav2vec 1-D, 10/5": Layer((4, 32000, 1), 512, 10, 5, padded=False),
    "HiFi-GAN 1-D, 7 dilated by 3": Layer((4, 2048, 128), 128, 7, dilation=3),
    "HiFi-GAN transposed, 16/8": Layer((4, 256, 256), 128, 16, 8, transposed=True),
    "Conformer depthwise 31": Layer((16, 500, 256), 256, 31, groups=256),
    "3-D U-Net 3": Layer((1, 32, 32, 32, 32), 32, 3),
    "3-D U-Net 3/2": Layer((2, 32, 32, 32, 32), 64, 3, 2),
    "3-D U-Net, one channel": Layer((1, 64, 64, 64, 1), 16, 3),
    "3-D U-Net transposed, 2/2": Layer((2, 16, 16, 16, 64), 32, 2, 2, transposed=True),
    "X3D depthwise 3": Layer((2, 16, 28, 28, 96), 96, 3, groups=96),
}

# No rule was fitted to these.
HELD_OUT = {
    "VGG 3 x 3": Layer((2, 112, 112, 128), 128, 3),
    "AlexNet stem, 11/4": Layer((16, 224, 224, 3), 64, 11, 4),
    "GoogLeNet 5 x 5": Layer((16, 28, 28, 32), 96, 5),
    "YOLO 3/2, batch 1": Layer((1, 160, 160, 64), 128, 3, 2),
    "RegNet, 13 groups of 16": Layer((16, 14, 14, 208), 208, 3, groups=13),
    "MobileNetV3 depthwise 5/2": Layer((16, 56, 56, 72), 72, 5, 2, groups=72),
    "SRGAN output, 9 x 9": Layer((2, 96, 96, 64), 3, 9),
    "pix2pix 4/2, channels first": Layer((4, 64, 64, 128), 256, 4, 2, channels_first=True),
    "CycleGAN transposed, 3/2": Layer((2, 64, 64, 128), 64, 3, 2, transposed=True),
    "WaveNet 1-D, 2 dilated by 64": Layer((4, 8000, 64), 128, 2, dilation=64),
    "Mamba depthwise 4": Layer((4, 1024, 768), 768, 4, groups=768),
    "EnCodec 1-D, 8/4": Layer((4, 12000, 64), 128, 8, 4),
    "R(2+1)D, 3 x 1 x 1": Layer((2, 8, 28, 28, 144), 64, (3, 1, 1)),
    "I3D stem, 7/2": Layer((1, 16, 112, 112, 3), 64, 7, 2),
    "MinAtar 3 x 3, ensemble": Layer((128, 10, 10, 4), 16, 3, padded=False, inside="ensemble"),
}
