"""The error of jaxops, Flax, Equinox and PyTorch on hard inputs, against float64.

python -m benchmarks numerics

The PyTorch column needs torch to be installed.
"""

import functools
import importlib.util
import operator
from collections.abc import Callable, Iterator
from typing import Any

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.measuring import timing
from benchmarks.peers import flax_peer
from tests.support import reference

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

Function = Callable[..., Any]
Result = tuple[Any, Any]
"""A value, and the gradient of the input."""


def in_jax(function: Function) -> Callable[[Any, Any], Result]:
    @jax.jit
    def run(x: Any, g: Any) -> Result:
        y, pullback = jax.vjp(function, x)
        return y, pullback(g.astype(y.dtype))[0]

    return run


def in_torch(function: Function) -> Callable[[Any, Any], Result]:
    def run(x: Any, g: Any) -> Result:
        dtype = getattr(torch, x.dtype.name)
        x, g = (torch.tensor(reference.f64(a)).to(dtype) for a in (x, g))
        y = function(x.requires_grad_())
        return y.detach().double(), torch.autograd.grad(y, x, g)[0].double()

    return run


def jaxops_norm(x: Any, implementation: Any, mask: Any = None) -> Any:
    stats = jaxops.RunningStats.init(x.shape[-1])
    options = {"mask": mask, "implementation": implementation}
    return jaxops.batch_norm(x, stats.var, stats.mean, stats, training=True, **options)[0]


def equinox_norm(x: Any) -> Any:
    layer, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(
        x.shape[-1], "batch", mode="batch"
    )
    rows = jax.vmap(layer, (0, None), (0, None), "batch")(x.reshape(-1, x.shape[-1]), state)[0]
    return rows.reshape(x.shape)


def torch_norm(x: Any) -> Any:
    return torch.nn.functional.batch_norm(x.movedim(-1, 1), None, None, training=True).movedim(
        1, -1
    )


def libraries(ours: Function, flax: Function, equinox: Function, pytorch: Function) -> list[Any]:
    paths: list[Function] = [
        functools.partial(ours, implementation=i) for i in ("xla", "interpret")
    ]
    return [*map(in_jax, [*paths, flax, equinox]), *([in_torch(pytorch)] if torch else [])]


def rows() -> Iterator[list[str]]:
    def compare(name: str, runs: list[Any], x: Any, g: Any, truth: Result) -> Iterator[list[str]]:
        results = [run(x, g) for run in runs]
        for i, part in enumerate(("value", "gradient")):
            yield [
                name,
                part,
                *(f"{reference.relative_error(r[i], truth[i]):.0e}" for r in results),
            ]

    rng, shape = np.random.default_rng(0), (32, 16, 16, 4)
    offset = (1e4 + rng.normal(size=shape)).astype(np.float32)
    outlier = offset.copy()
    outlier[0, 0, 0] += 1e3
    norms = libraries(
        jaxops_norm,
        lambda x: flax_peer.normalize(x, jnp.ones(x.shape[-1]), jnp.zeros(x.shape[-1])),
        equinox_norm,
        torch_norm,
    )
    inputs: dict[str, Any] = {
        "batch norm of 10000 to 10003": np.float32([[10000], [10001], [10002], [10003]]),
        "batch norm of unit noise on 1e4": offset,
        "the same with an outlier of 1e3": outlier,
        "batch norm of a constant 100.1": np.full(shape, 100.1, np.float32),
        "batch norm of float16 noise times 300": (300 * rng.normal(size=shape)).astype(np.float16),
    }
    for name, x in inputs.items():
        g = np.asarray(rng.normal(size=x.shape), x.dtype)
        y, (dx, *_) = reference.batch_norm(g, x, 1, 0)
        yield from compare(name, norms, x, g, (y, dx))

    for name, at, dtype in [
        ("sigmoid", 20, "float32"),
        ("tanh", 10, "float32"),
        ("sigmoid", 7, "bfloat16"),
        ("tanh", 4, "bfloat16"),
    ]:
        x, theirs = jnp.full(1, at, dtype), getattr(jax.nn, name)
        runs = libraries(getattr(jaxops, name), theirs, theirs, operator.methodcaller(name))
        y, (dx, _) = reference.bias_activation(1, x, 0, name)
        yield from list(compare(f"{name} at {at}, {dtype}", runs, x, jnp.ones_like(x), (y, dx)))[1:]

    pools = libraries(
        lambda x, implementation: jaxops.avg_pool(x, 32),
        lambda x: flax.linen.avg_pool(x, (32, 32)),
        lambda x: equinox.nn.AvgPool2d(32)(x[..., 0])[..., None],
        lambda x: torch.nn.functional.avg_pool2d(x[..., 0], 32)[..., None],
    )
    x = jnp.ones((1, 32, 32, 1), jnp.bfloat16)
    yield next(compare("average of 32 x 32 bfloat16 ones", pools, x, x[:, :1, :1], (1, 1 / 1024)))

    def ours(b: Any, implementation: Any = None) -> Any:
        return jaxops.divide(jax.lax.stop_gradient(b), b)

    def plain(b: Any) -> Any:
        return jax.lax.stop_gradient(b) / b

    b, runs = np.float32([1e-25]), libraries(ours, plain, plain, lambda b: b.detach() / b)
    yield from list(
        compare(
            "a / b in b, at a = b = 1e-25", runs, b, np.float32([1]), (1, -1 / reference.f64(b))
        )
    )[1:]


def main() -> None:
    print(", ".join(f"{m.__name__} {m.__version__}" for m in (jax, flax, equinox, torch) if m))
    header = ["input", "of the", "jaxops, XLA", "jaxops, kernel", "Flax", "Equinox"]
    header += ["PyTorch"] if torch else []
    timing.print_table(header, rows())
