import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxops._core.jaxprs import CallKind, call_of, calls_in, uses

pytestmark = [pytest.mark.every_jax, pytest.mark.next_jax]

X = np.array([0.5, 1.0, 2.0], np.float32)


def sine(x):
    return jnp.sin(x) * X


def with_vjp(x):
    function = jax.custom_vjp(sine)
    function.defvjp(lambda x: (sine(x), None), lambda _, g: (g,))
    return function(x)


def with_jvp(x):
    function = jax.custom_jvp(sine)
    function.defjvp(lambda x, t: (sine(*x), *t))
    return function(x)


RUN_ONCE = {
    CallKind.JIT: jax.jit(sine),
    CallKind.CHECKPOINT: jax.checkpoint(sine),
    CallKind.CUSTOM_VJP: with_vjp,
    CallKind.CUSTOM_JVP: with_jvp,
    CallKind.PLATFORM: lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=sine),
}
WITHOUT_A_BODY = {
    CallKind.SCAN: lambda x: lax.scan(lambda c, _: (sine(c), None), x, length=2)[0],
    CallKind.WHILE: lambda x: lax.while_loop(lambda c: c[0] > 0.1, sine, x),
    CallKind.COND: lambda x: lax.cond(x[0] > 0, sine, jnp.cos, x),
    CallKind.UNKNOWN: lambda x: lax.reduce(x, 0.0, lambda a, b: a + jnp.sin(b), (0,)),
}


@pytest.mark.parametrize("kind", RUN_ONCE)
def test_a_body_gives_the_results_of_its_call(kind):
    program = jax.make_jaxpr(RUN_ONCE[kind])(X)
    call = next(calls_in(program))
    known = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    operands = call.arguments([known.get(var, X) for var in call.equation.invars])
    assert call.kind is kind
    (y,) = jax.core.eval_jaxpr(call.body.jaxpr, call.body.consts, *operands)
    np.testing.assert_allclose(y, np.sin(X) * X, rtol=1e-6)


@pytest.mark.parametrize("kind", WITHOUT_A_BODY)
def test_other_calls_are_named_and_walked(kind):
    program = jax.make_jaxpr(WITHOUT_A_BODY[kind])(X)
    (call,) = filter(None, map(call_of, program.eqns))
    assert (call.kind, call.body) == (kind, None)
    assert uses(program, ["sin"]) and not uses(program, ["tan"])


def test_a_scan_says_what_it_slices():
    def scanned(w, xs):
        return lax.scan(lambda c, x: (c * w + x, c), w, xs, reverse=True)

    loop = next(calls_in(jax.make_jaxpr(scanned)(X, np.ones((5, 3), np.float32)))).loop
    assert (loop.length, loop.reverse, loop.constants + loop.carries) == (5, True, 2)


def test_the_functions_that_jax_keeps_whole_have_a_body():
    program = jax.make_jaxpr(lambda x: jnp.frexp(checkpoint_name(x, "x")))(X)
    assert all(call.body for call in calls_in(program))
    assert uses(program, ["bitcast_convert_type"])
