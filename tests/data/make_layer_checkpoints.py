"""Write `layers_version1.safetensors`: models in each state layout, with their results.

It was run once, with the first release, and is kept for `cases`, which the tests rebuild.
"""

import sys

import jax
import numpy as np

import jaxops
from jaxops import nn

X = np.random.default_rng(0).normal(size=(2, 4, 4, 2)).astype(np.float32)


class Pair(nn.Layer):
    only_calls_parts = True

    first: nn.Layer
    rest: list

    def __call__(self, x, state, **mode):
        y, first = self.first(x, state["first"], **mode)
        z, rest = self.rest[0](y, state["rest"][0], **mode)
        return y + z, {"first": first, "rest": [rest]}


class Outer(nn.Stateless):
    parts: list

    def apply(self, x):
        return self.parts[0].apply(x)


def cases(seed):
    rng = np.random.default_rng(seed)

    def noise(*shape):
        return rng.uniform(0.5, 1, shape).astype(np.float32)

    def conv(bias=False):
        return nn.Conv2d(noise(1, 1, 2, 2) - 0.7, noise(2) if bias else None)

    def unit(activation="relu"):
        return nn.ConvNorm(conv(), nn.BatchNorm(noise(2), noise(2), activation))

    def with_state(model):
        return model, jax.tree.map(lambda leaf: noise(*leaf.shape), model.init_state())

    excite, head = nn.SqueezeExcite(conv(True), conv(True)), nn.Dense(noise(2, 3), noise(3))
    blocks = [nn.ResidualBlock([unit(), unit()], unit(None)), nn.ResidualBlock([unit()])]
    resnet = with_state(nn.ResNet(unit(), [blocks], head))
    inverted = nn.InvertedResidual(None, unit(), excite, unit(None), True)
    tail = nn.Sequential([nn.Dense(noise(2, 2)), nn.BatchNorm(noise(2), noise(2)), head])
    mobile = with_state(nn.EfficientNet(unit(), [[inverted]], tail, unit(), taps=(0,)))
    own = with_state(Pair(unit(), [unit()]))
    return {
        "resnet": resnet,
        "mobile": mobile,
        "own": own,
        "frozen whole": nn.freeze(*resnet, lambda m: m),
        "frozen parts": nn.freeze(
            *resnet, lambda m: [m.stem.norm, m.stages[0][0].shortcut, m.stages[0][1], m.head]
        ),
        "frozen conv": nn.freeze(*resnet, lambda m: [m.stem.conv, m.stages[0][0].path[1].conv]),
        "frozen in excite": nn.freeze(*mobile, lambda m: m.stages[0][0].excite.reduce),
        "frozen in stateless": nn.freeze(Outer([excite]), None, lambda m: m.parts[0].expand),
        "frozen in own": nn.freeze(*own, lambda m: m.rest),
        "resnet for inference": nn.for_inference(*resnet),
        "mobile for inference": nn.for_inference(*mobile),
        "own for inference": nn.for_inference(*own),
    }


@jax.jit
def results(pairs):
    """Each model's result in evaluation, and its result and new state in training."""
    return {
        name: (model(X, state, training=False)[0], model(X, state, training=True))
        for name, (model, state) in pairs.items()
    }


if __name__ == "__main__":
    jaxops.save(sys.argv[1], {"pairs": (pairs := cases(0)), "results": results(pairs)})
