"""The rows for cross-entropy: a language model's head with its loss, and the loss alone."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct

import jaxops
from benchmarks.card.row import Decision, JaxProgram, Row, Setup, Target, TorchProgram
from benchmarks.suites.loss import Head, title, work
from benchmarks.workloads import Function, Work, forward_and_backward

_TOY = (8, 8, 1024)


def _in_torch(head: Head, setup: Setup) -> Any:
    import torch

    from benchmarks.peers import torch_losses

    loss = torch_losses.plain if setup.toy else torch.compile(torch_losses.plain)
    return torch_losses.runner(loss, head, setup.dtype, setup.torch_device)


def _with_head(head: Head, setup: Setup) -> Row:
    def program(name: str, default: str = "xla") -> JaxProgram:
        return JaxProgram(functools.partial(work, name, head, setup.dtype), default)

    rivals = {
        "optax": program("optax"),
        "cross_entropy": program("cross_entropy"),
        "linear": program("linear_cross_entropy"),
        "linear, pallas": program("linear_cross_entropy", setup.kernels),
        "accelerate": program("accelerate"),
    }
    return Row(
        f"head and loss, {title(head)}",
        {**rivals, "torch.compile": TorchProgram(functools.partial(_in_torch, head, setup))},
        targets=(Target(("cross_entropy", "linear", "linear, pallas"), ("optax",), 1.2),),
        agree=tuple(rivals),
        heavy=True,
    )


def _alone(rows: int, classes: int, setup: Setup) -> Row:
    def program(loss: Function, default: str = "xla") -> JaxProgram:
        def both(g: Any, logits: Any, labels: Any) -> Any:
            # As after a product, the logits are the program's own, so a gradient may replace them.
            logits = jax.lax.optimization_barrier(1.5 * logits)
            return forward_and_backward(lambda z: loss(z, labels % classes))(g, logits)

        shapes = ((rows,), "float32"), ((rows, classes), setup.dtype), ((rows,), "int32")
        return JaxProgram(lambda: Work(both, tuple(ShapeDtypeStruct(*s) for s in shapes)), default)

    def by_optax(logits: jax.Array, labels: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)

    rivals = {
        "optax": program(by_optax),
        "xla": program(jaxops.cross_entropy),
        "pallas": program(jaxops.cross_entropy, setup.kernels),
    }
    is_small = classes == 10
    return Row(
        f"cross_entropy, {rows:,} x {classes:,}",
        rivals,
        targets=(
            Target(("xla",), ("optax",), 1)
            if is_small
            else Target(("xla", "pallas"), ("optax",), 1.2),
        ),
        decides=None if is_small else Decision("cross_entropy", 2 * rows * classes),
        agree=tuple(rivals),
    )


def rows(setup: Setup) -> Iterator[Row]:
    """Cross-entropy with its gradients. A head is rows x features x classes."""
    if setup.toy:
        yield from (_with_head(_TOY, setup), _alone(*_TOY[1:], setup))
        return
    yield _with_head((64 * setup.batch, 2048, 128_256), setup)
    for shape in (1024, 128_256), (1024, 32_000), (4096, 1000), (128, 10):
        yield _alone(*shape, setup)
