"""MobileNetV2 in Flax, written as its documentation suggests."""

import flax.linen as nn
from jax import Array

from benchmarks.peers.flax_peer import init_and_apply
from benchmarks.workloads import Function

STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
"""Each stage's expansion, output channels, number of blocks and first stride."""


class MobileNetV2(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def unit(x: Array, outputs: int, window: int, stride: int = 1, groups: int = 1) -> Array:
            conv = nn.Conv(
                outputs,
                (window, window),
                stride,
                window // 2,
                feature_group_count=groups,
                use_bias=False,
                dtype=x.dtype,
            )
            return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=x.dtype)(conv(x))

        x = nn.relu6(unit(x, 32, 3, 2))
        for expansion, outputs, blocks, stride in STAGES:
            for block in range(blocks):
                width = expansion * x.shape[-1]
                y = nn.relu6(unit(x, width, 1)) if expansion > 1 else x
                y = nn.relu6(unit(y, width, 3, 1 if block else stride, groups=width))
                y = unit(y, outputs, 1)
                x = x + y if block else y
        return nn.Dense(1000, dtype=x.dtype)(nn.relu6(unit(x, 1280, 1)).mean(axis=(1, 2)))


def mobilenet_v2() -> tuple[Function, Function]:
    """Return `init(key)`, which gives the parameters and the statistics, and `apply`."""
    return init_and_apply(MobileNetV2(), (32, 32, 3))
