"""Attention, compiled for one card: `python -m tests.support.attention_counts CASE`."""

import json
import sys

import jax
import jax.numpy as jnp

from benchmarks.measuring import offline
from benchmarks.peers.plain_decoder import DecoderShape
from benchmarks.suites.attention import counted, decoders, rivals
from jaxops import nn


def ratios(works):
    plain, ours = map(counted, works)
    return {"moved": ours[0] / plain[0], "scratch": ours[1] / plain[1]}


def op():
    cases = [((4, 4096, 16, 128), True), ((64, 197, 12, 64), False)]
    return [ratios(rivals(shape, "bfloat16", causal)) for shape, causal in cases]


def decoder():
    return ratios(decoders(DecoderShape()))


def layer():
    """Return the scratch of a gradient on 17 MB of input."""
    model = jax.eval_shape(lambda: nn.Attention.init(jax.random.key(0), 1024, 16))
    x = jax.ShapeDtypeStruct((2, 4096, 1024), jnp.bfloat16)
    gradient = jax.grad(lambda model, x: jnp.square(model(x)[0]).sum())
    compiled = offline.compile_for("t4", gradient, model, x, **offline.ONLY_TO_COUNT)
    return compiled.memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    offline.devices("t4" if sys.argv[1] == "layer" else "h100")
    print(json.dumps({"op": op, "decoder": decoder, "layer": layer}[sys.argv[1]]()))
