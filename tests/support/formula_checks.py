"""Fused formulas, each with its float64 answer for every element.

They run under the default implementation, so the interpreter and the executed PTX share them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import jaxops
from tests.support import reference
from tests.support.basics import x64
from tests.support.elementwise_checks import expect
from tests.support.ptx.checks import Check, normal, with_gradients
from tests.support.reference import f64, summed_to


def _row_size(a):
    return abs(a).max(-1, keepdims=True)


def _expect_sum(what, got, terms, size):
    expect(what, got, summed_to(terms, got.shape), summed_to(size + 0 * terms, got.shape))


def norm(name, shape, dtype, vmap=False):
    """Layer norm's rows have a large mean, as far as the dtype leaves them any digits."""
    centred = name == "layer_norm"
    mean = (1e4 if dtype == "float32" else 20) * centred
    x, g = (normal(0, shape) + mean).astype(jnp.dtype(dtype)), normal(1, shape, dtype)
    vector = (shape[0], 1, shape[-1]) if vmap else shape[-1:]
    scale, bias = normal(2, vector), normal(3, vector)

    def function(x, scale, bias):
        vectors = (scale.ravel(), bias.ravel())[: 1 + centred]
        return getattr(jaxops, name)(x, *vectors, eps=1e-3), ()

    def verify(outputs):
        y, _, dx, dscale, dbias = outputs
        want, (want_dx, want_dscale) = reference.row_norm(g, x, scale, centred=centred, eps=1e-3)
        spread = np.sqrt(f64(x).var(-1, keepdims=True) + 1e-3)
        expect("y", y, want + f64(bias) * centred, _row_size(want) + abs(bias))
        expect("dx", dx, want_dx, _row_size(f64(g) * scale) / spread)
        expect("dscale", dscale, want_dscale, 2 * summed_to(abs(f64(g)), vector))
        _expect_sum("dbias", dbias, f64(g) * centred, abs(f64(g)))

    return Check(with_gradients(function, vmap), (g, x, scale, bias), verify)


@jaxops.fuse
def modulated(x, skip, shift, gain):
    h = x + skip
    return h, jaxops.layer_norm(h, None, None) * (1 + gain) + shift


def modulate(shape, dtype):
    """Two results, and operands that vary by example."""
    x, skip, g_h, g_y = (normal(seed, shape, dtype) for seed in range(4))
    shift, gain = (normal(seed, (shape[0], 1, shape[-1]), dtype) for seed in (4, 5))

    def verify(outputs):
        (h, y), _, dx, dskip, dshift, dgain = outputs
        expect("h", h, f64(x) + f64(skip))
        want, (dh, want_dgain) = reference.row_norm(g_y, h, 1 + f64(gain), centred=True, eps=1e-5)
        expect("y", y, want + f64(shift), _row_size(want) + abs(f64(shift)))
        for what, got in [("dx", dx), ("dskip", dskip)]:
            expect(what, got, dh + f64(g_h), _row_size(dh) + abs(f64(g_h)))
        expect("dgain", dgain, want_dgain, 2 * summed_to(abs(f64(g_y)), gain.shape))
        _expect_sum("dshift", dshift, f64(g_y), abs(f64(g_y)))

    function = with_gradients(lambda *arrays: (modulated(*arrays), ()))
    return Check(function, ((g_h, g_y), x, skip, shift, gain), verify)


@jaxops.fuse
def _attend(x, heat, weight, mask):
    logits = jnp.where(mask, x * heat, -jnp.inf)
    return jax.nn.softmax(logits) * weight[:, None], x.min(-1), (x > 0).sum(-1), mask & (x > 0)


def softmax(shape, dtype):
    """Maxima, minima, integers and booleans, and a scalar and a value for each row."""
    x, g, mask = normal(0, shape, dtype, 3), normal(1, shape), normal(2, shape) > -1
    heat, weight, mask[:, 0] = np.float32(0.7), normal(3, shape[:1]), True

    def function(x, heat, weight, mask):
        y, *others = _attend(x, heat, weight, mask)
        return y, others

    def verify(outputs):
        y, (least, count, both), dx, dheat, dweight, _ = outputs
        p = special.softmax(np.where(mask, f64(x) * heat, -np.inf), axis=-1)
        h = f64(g) * weight[:, None]
        dlogits, size = p * (h - (h * p).sum(-1, keepdims=True)), 16 * p * _row_size(h)
        expect("y", y, p * weight[:, None], size + 16 * p * abs(weight[:, None]))
        expect("dx", dx, dlogits * heat, size)
        _expect_sum("dheat", dheat, dlogits * f64(x), size * abs(f64(x)))
        expect("dweight", dweight, (g * p).sum(-1), 16 * (abs(g) * p).sum(-1))
        np.testing.assert_array_equal(f64(least), f64(x).min(-1))
        np.testing.assert_array_equal(count, (f64(x) > 0).sum(-1))
        np.testing.assert_array_equal(both, mask & (f64(x) > 0))

    return Check(with_gradients(function), (g, x, heat, weight, mask), verify)


def glu(name, shape, dtype):
    g, gate, x = (normal(seed, shape, dtype) for seed in range(3))

    def verify(outputs):
        y, _, dgate, dx = outputs
        want, (want_dgate, want_dx) = reference.glu(g, gate, x, name)
        expect("y", y, want, abs(f64(x)))
        expect("dgate", dgate, want_dgate, abs(f64(g) * f64(x)))
        expect("dx", dx, want_dx, abs(f64(g)))

    return Check(with_gradients(lambda *a: (jaxops.glu(*a, name), ())), (g, gate, x), verify)


def _by_steps(a, n, flag):
    sign = jnp.where(a > 0, 1, -1) * jnp.maximum(-2, n.astype(jnp.int32))
    return jnp.where(flag, sign.astype(a.dtype) + jnp.floor(a), jnp.sqrt(abs(a)) * 0 - 7)


def whole_numbers(shape, dtype):
    """Negative integers, which Mosaic may take for unsigned, in a function of scalars."""
    a, n, flag = normal(0, shape, dtype, 4), normal(1, shape, "int8", 4), normal(2, shape) > -1
    want = np.where(flag, np.where(f64(a) > 0, 1, -1) * np.maximum(n, -2) + np.floor(f64(a)), -7)
    return Check(
        lambda *arrays: jaxops.transform(_by_steps, *arrays),
        (a, n, flag),
        lambda y: np.testing.assert_array_equal(f64(y), want),
    )


def _against_float64(formula, args, size=1.0, of_first=False):
    """Check a formula and its gradients against JAX's own, in float64 and without `fuse`."""

    def both(function, *args):
        floats = [i for i, a in enumerate(args) if jnp.issubdtype(a.dtype, jnp.floating)]

        def of_floats(*values):
            new = dict(zip(floats, values, strict=True))
            y = function(*(new.get(i, a) for i, a in enumerate(args)))
            return y[0] if of_first else y

        y, pullback = jax.vjp(of_floats, *(args[i] for i in floats))
        return y, *pullback((1 + jnp.arange(y.size).reshape(y.shape) % 3).astype(y.dtype))

    def verify(outputs):
        with x64():
            wide = [f64(a) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in args]
            wanted = jax.device_get(both(formula, *wide))  # Not jitted, or XLA fuses products.
        for i, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
            expect(f"output {i}", got, want, size * args[0].size / min(want.size, args[0].size))

    return Check(functools.partial(both, jaxops.fuse(formula)), args, verify)


def truth_of_integers(dtype):
    ids = np.resize(np.int32([101, 2023, 1038, 0]), (8, 16))
    args = (normal(0, ids.shape, dtype), ids)
    return _against_float64(lambda x, ids: jnp.where(ids.astype(bool), x, 0), args)


def masked_softmax(dtype):
    mask = np.resize(np.int32([2, 0, 1]), (8, 40))
    args = (normal(0, mask.shape, dtype), mask)
    return _against_float64(lambda x, mask: jax.nn.softmax(x, where=mask.astype(bool)), args, 4)


def largest_after_a_norm(width):
    """Its gradient goes to the value that equals the maximum, so each thread needs the same sum."""

    def formula(x):
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))).max(-1)

    return _against_float64(formula, (normal(0, (256, width)),), 64)


def beside_a_maximum(width):
    """A product must be rounded alike for the maximum and for what is compared with it."""

    def formula(x, gain, mask):
        z = x * gain + 0.1
        kept = jnp.where(z >= z.max(-1, keepdims=True), z, 0)
        return kept + jax.nn.softmax((x + mask) * 0.1)

    mask = np.zeros((8, 1), "float32")
    mask[3] = -1e37
    return _against_float64(formula, (normal(0, (8, width)), normal(1, (1, width)), mask), 16)


def masked_by_a_bias():
    """Its gradient starts from the maximum that the forward kernel has saved."""
    x = normal(0, (4, 256))
    x[1] = -1e37
    return _against_float64(lambda x: jax.nn.softmax(x * 0.1 + x * 0.7), (x,), 16)


def with_a_scalar_result():
    args = (normal(0, 20_000), np.float32(3))
    return _against_float64(lambda a, b: (a * b, b * 2), args, 4, of_first=True)


def with_an_unused_result():
    x = normal(0, (6, 16))
    x[2] = 0

    def formula(x, gain):
        return x * gain, x / jnp.sqrt((x * x).sum(-1, keepdims=True))

    return _against_float64(formula, (x, np.ones((1, 16), "float32")), of_first=True)


def exact_geglu(dtype):
    args = (normal(0, (9, 24), dtype), normal(1, (9, 24), dtype))
    return _against_float64(lambda a, b: jax.nn.gelu(a, approximate=False) * b, args, 16)


def _focal(logits, labels):
    p = (jax.nn.softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)).sum(
        -1
    )
    return -((1 - p) ** 2) * jnp.log(p)


def _by_arange(logits, labels):
    is_label = jnp.arange(logits.shape[-1])[None] == labels[:, None]
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)


LOSSES = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "focal": _focal,
    "arange": _by_arange,
    "indexed": jax.vmap(lambda row, label: jax.nn.logsumexp(row) - row[label]),
    "jaxops": functools.partial(jaxops.cross_entropy, label_smoothing=0.1, z_loss=0.01),
}


def loss(name, shape, dtype="float32"):
    labels = np.random.default_rng(1).integers(0, shape[-1], shape[:-1], np.int32)
    return _against_float64(LOSSES[name], (normal(0, shape, dtype), labels), 16)


def cross_entropy(shape, dtype):
    """Its kernel writes the gradient over the logits."""
    logits = normal(0, shape, dtype, 3)
    labels = np.random.default_rng(1).integers(0, shape[-1], shape[:-1], np.int32)

    def function(logits, labels):
        losses, pullback = jax.vjp(lambda z: jaxops.cross_entropy(z, labels), logits)
        return losses, *pullback(jnp.ones_like(losses))

    def verify(outputs):
        log_p = special.log_softmax(f64(logits), -1)
        is_label = np.arange(shape[-1]) == labels[..., None]
        expect("loss", outputs[0], -(log_p * is_label).sum(-1), 16)
        expect("dlogits", outputs[1], np.exp(log_p) - is_label, 16 * np.exp(log_p) + is_label)

    return Check(function, (logits, labels), verify)
