"""Attention and the decoder of `plain_decoder.py`, in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.peers.plain_decoder import DecoderShape


def _attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = {"is_causal": causal, "enable_gqa": q.shape != k.shape}
    return functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def attention_runner(shape: Any, causal: bool, dtype: str, device: str) -> Callable[[], Any]:
    """Return a call that runs attention forward and backward."""
    options = {"device": device, "dtype": getattr(torch, dtype), "requires_grad": True}
    g, q, k, v = (torch.randn(shape, **options) for _ in range(4))
    return lambda: torch.autograd.grad(_attention(q, k, v, causal), (q, k, v), g)


def _norm(x: Any, gain: Any) -> Any:
    return functional.rms_norm(x.float(), gain.shape, gain, 1e-6).to(x.dtype)


def _rotated(x: Any) -> Any:
    half = x.shape[-1] // 2
    positions, pairs = (torch.arange(n, device=x.device) for n in (x.shape[1], half))
    angles = torch.outer(positions, 1e6 ** (-pairs / half))[:, None]
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def compiled_step(shape: DecoderShape, dtype: str, device: str) -> Callable[[], Any]:
    """Return a step of AdamW. The layer and the head are each compiled once."""

    def drawn(*sizes: int) -> Any:
        return (torch.randn(sizes, device=device) / sizes[0] ** 0.5).requires_grad_()

    def layer(x: Any, own: Any) -> Any:
        w = {name: own[name].to(x.dtype) for name in shape.weights()}
        h = _norm(x, own["first_gain"])
        q, k, v = ((h @ w[name]).unflatten(-1, (-1, shape.head_features)) for name in "qkv")
        x = x + _attention(_rotated(q), _rotated(k), v, True).flatten(2) @ w["out"]
        h = _norm(x, own["second_gain"])
        return x + (functional.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def head(x: Any, labels: Any) -> Any:
        logits = _norm(x, gain) @ table.to(x.dtype).T
        return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    table, gain = drawn(shape.vocabulary, shape.width), drawn(shape.width)
    layers = [
        {n: drawn(*sizes) for n, sizes in shape.per_layer().items()} for _ in range(shape.layers)
    ]
    everything = [table, gain, *(w for own in layers for w in own.values())]
    optimizer = torch.optim.AdamW(everything, 1e-4, fused=True)
    tokens = torch.randint(shape.vocabulary, (shape.batch, shape.positions + 1), device=device)
    compiled_layer = torch.compile(lambda x, own: checkpoint(layer, x, own, use_reentrant=False))
    compiled_head = torch.compile(head)

    def step() -> Any:
        x = functional.embedding(tokens[:, :-1], table).to(getattr(torch, dtype))
        for own in layers:
            x = compiled_layer(x, own)
        loss = compiled_head(x, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step
