"""Write `int8_version1.safetensors`: models from `for_inference(int8=True)`, with their results.

It was run once, with release 0.2.0, which rounded every layer. The tests rebuild `cases`.
"""

import runpy
import sys
from pathlib import Path

import jax

import jaxops
from jaxops import nn

LAYERS = runpy.run_path(str(Path(__file__).with_name("make_layer_checkpoints.py")))


def cases(seed):
    pairs = LAYERS["cases"](seed)
    pairs["stateless"] = nn.unfreeze(*pairs["frozen in stateless"])
    pairs["dense"] = pairs["mobile"][0].head, pairs["mobile"][1]["head"]
    names = ("resnet", "mobile", "own", "stateless", "dense")
    return {name: nn.for_inference(*pairs[name], int8=True) for name in names}


@jax.jit
def results(pairs):
    return {name: m(LAYERS["X"], state, training=False)[0] for name, (m, state) in pairs.items()}


if __name__ == "__main__":
    jaxops.save(sys.argv[1], {"pairs": (pairs := cases(0)), "results": results(pairs)})
