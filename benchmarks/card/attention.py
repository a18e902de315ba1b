"""Attention's rows of the GPU benchmark."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jaxops
from benchmarks.card.row import Decision, JaxProgram, Row, Setup, Target, TorchProgram
from benchmarks.peers.plain_decoder import (
    DecoderShape,
    attention_work,
    decoder_step,
    plain_attention,
)


def _in_torch(function: str, *args: Any) -> Any:
    from benchmarks.peers import torch_decoder

    return getattr(torch_decoder, function)(*args)


def _cudnn(setup: Setup) -> tuple[str, ...]:
    """cuDNN compiles only on a card. Those that lack bfloat16 also lack its flash attention."""
    return ("pallas",) if setup.mode != "offline" and setup.dtype == "bfloat16" else ()


def _op_row(setup: Setup, shape: tuple[int, ...], causal: bool) -> Row:
    def program(function: Any, default: str = "xla") -> JaxProgram:
        return JaxProgram(
            functools.partial(attention_work, function, shape, setup.dtype, causal), default
        )

    ours = {"xla": program(jaxops.attention)}
    ours |= {name: program(jaxops.attention, setup.kernels) for name in _cudnn(setup)}
    in_torch = functools.partial(
        _in_torch, "attention_runner", shape, causal, setup.dtype, setup.torch_device
    )
    return Row(
        f"{'causal' if causal else 'full'} {shape}",
        {"jax.nn": program(plain_attention), **ours, "PyTorch": TorchProgram(in_torch)},
        (Target(("xla",), ("jax.nn",), 1.0),),
        Decision("attention", 2 * math.prod(shape)) if "pallas" in ours else None,
        agree=tuple(ours),
        heavy=shape[1] > 1024,
    )


def _decoder_row(setup: Setup) -> Row:
    shape = DecoderShape(batch=max(setup.batch // 64, 1))
    if setup.toy:
        shape = DecoderShape(1, 16, 2, 16, 2, 1, 8, 1000)
    step = functools.partial(decoder_step, shape, setup.dtype)
    accelerated = functools.partial(step, jaxops.accelerate)
    ours = {"xla": JaxProgram(accelerated)}
    ours |= {name: JaxProgram(accelerated, setup.kernels) for name in _cudnn(setup)}
    in_torch = functools.partial(_in_torch, "compiled_step", shape, setup.dtype, setup.torch_device)
    return Row(
        "decoder",
        {"jax.nn": JaxProgram(step), **ours, "torch.compile": TorchProgram(in_torch)},
        (Target(tuple(ours), ("jax.nn",), 2.0), Target(tuple(ours), ("torch.compile",), 1.0)),
        heavy=True,
    )


def rows(setup: Setup) -> Iterator[Row]:
    """Attention forward and backward, and an unchanged decoder's step. "pallas" has cuDNN."""
    if setup.toy:
        yield _op_row(setup, (1, 16, 2, 8), True)
        yield _decoder_row(setup)
        return
    yield _op_row(setup, (max(setup.batch // 64, 1), 4096, 16, 128), True)
    yield _decoder_row(setup)
    yield _op_row(setup, (4, 1024, 12, 64), True)
    yield _op_row(setup, (64, 197, 12, 64), False)
    yield _op_row(setup, (8, 128, 12, 64), False)
