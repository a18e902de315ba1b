"""The models whose results in timm `data/make_timm_families.py` records. Needs only NumPy."""

import math
import zlib

import numpy as np

# A name with a tag has pretrained weights, and one without has seeded ones.
CASES = {
    "convnext": ("convnext_atto.d2_in1k", {}),
    "mobilenetv3": ("mobilenetv3_small_100.lamb_in1k", {}),
    "mobilenetv4": ("mobilenetv4_conv_small.e2400_r224_in1k", {}),
    "resnext": ("resnext50_32x4d.a1h_in1k", {}),
    "efficientnet": ("efficientnet_b2.ra_in1k", {}),
    "grey resnet": ("resnet18.a1_in1k", {"in_channels": 1, "output_stride": 8}),
    "dilated convnextv2": ("convnextv2_atto", {"in_channels": 4, "output_stride": 8}),
    "dilated seresnext-d": ("seresnext26d_32x4d", {"output_stride": 16}),
    "dilated mobilenetv2": ("mobilenetv2_100.ra_in1k", {"in_channels": 5, "output_stride": 8}),
    "dilated mobilenetv3": ("mobilenetv3_small_050", {"output_stride": 8}),
    "dilated mobilenetv4": ("mobilenetv4_conv_small_035", {"output_stride": 8}),
    "dilated blurring mobilenetv4": ("mobilenetv4_conv_blur_medium", {"output_stride": 16}),
}
# The models whose first weights are recorded: one for each way in which timm draws them.
FRESH = [
    "resnet18",
    "seresnext26d_32x4d",
    "mobilenetv2_050",
    "efficientnet_b0",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small_035",
    "convnext_atto",
    "convnextv2_atto",
]


def images(options):
    """These sides become odd on the way, which pools and strides must round as timm's do."""
    shape = (1, 70, 52, options.get("in_channels", 3))
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def seeded(key, shape):
    """Return a tensor in PyTorch's layout that is far from any first value."""
    noise = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise / np.float32(math.sqrt(math.prod(shape[1:])))
    return noise / 4 if key.endswith(("bias", "mean")) else np.exp(noise / 4)


def checksum(shapes):
    kept = [(key, tuple(shape)) for key, shape in shapes.items() if "num_batches" not in key]
    return zlib.crc32(repr(sorted(kept)).encode())


def statistics(tensors):
    """Return each tensor's mean, root mean square and largest size, in the order of the names."""
    arrays = [np.asarray(tensors[key], "f8") for key in sorted(tensors) if "num_batches" not in key]
    return np.float32([(a.mean(), np.sqrt((a * a).mean()), abs(a).max()) for a in arrays])
