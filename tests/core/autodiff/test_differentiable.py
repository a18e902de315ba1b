"""`differentiable`, as a user's own op meets it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import differentiable
from tests.support.basics import assert_close

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.every_jax]
X, W = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([2, -1, 3])


def product_gradients(saved, g):
    a, b = saved
    return g * b, g * a


product = differentiable(lambda a, b: a * b, product_gradients, name="product")


@pytest.fixture(autouse=True)
def _as_a_user_has_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def gradients(function, *args):
    return jax.jit(jax.grad(lambda *a: function(*a).sum(), tuple(range(len(args)))))(*args)


def test_both_modes_follow_the_written_rule_and_not_the_value():
    rounded = differentiable(jnp.round, lambda _, g: (2 * g,))
    assert jax.grad(rounded)(0.3) == jax.jacfwd(rounded)(0.3) == 2


@pytest.mark.parametrize("b", [2.0, np.float64(2), W, W[None], X[:, :1], W.astype(np.float16)])
def test_a_gradient_gets_its_arguments_shape_and_dtype(b):
    assert_close(product(X, b), X * b)
    got, want = gradients(product, X, b), gradients(jnp.multiply, X, b)
    assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in want]
    assert_close(got, want)


def test_integers_keys_and_none_are_arguments_without_a_gradient():
    def noisy(x, count, key, absent):
        return x * count + jax.random.key_data(key).sum() * 0.0

    op = differentiable(noisy, lambda saved, g: (g * saved[1], g, None, g))
    assert jax.grad(op)(1.0, 3, jax.random.key(0), None) == 3


def test_several_results_and_what_forward_saves():
    def value(x):
        return {"exp": jnp.exp(x), "twice": 2 * x, "sign": (x > 0).astype(int)}, x + 1

    def forward(x):
        result = value(x)
        return result, result[0]["exp"]

    op = differentiable(
        value, lambda y, g: (g["exp"] * y + 2 * g["twice"],), forward=forward, has_aux=True
    )

    def total(x):
        result, aux = op(x)
        return result["exp"] + result["twice"] + result["sign"] + aux

    got = jax.jit(lambda x: [d(total)(x) for d in (jax.grad, jax.jacfwd, jax.hessian)])(1.0)
    assert_close(got, [np.e + 2, np.e + 2, np.e])


def test_options_that_are_equal_but_of_another_type_are_not_confused():
    times = differentiable(lambda x, by: x * by, lambda _, g, by: (g * by,))
    assert [times(3, by=by).dtype for by in (2, 2.0)] == [np.int32, np.float32]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_vmap_over_an_argument_that_a_result_ignores(wrap):
    op = differentiable(
        lambda a, b: (2 * a, a * b), lambda s, g: (2 * g[0] + g[1] * s[1], g[1] * s[0])
    )

    def first(a, many):
        return wrap(jax.vmap(op, (None, 0)))(a, many)[0].sum()

    assert jax.grad(first, (0, 1))(1.0, W)[0] == jax.jacfwd(first)(1.0, W) == 2 * len(W)


def test_vmap_where_forward_leaves_the_mapped_axis_elsewhere_than_value():
    def forward(x):
        return (jnp.eye(len(x)) @ x * 2, x @ jnp.eye(len(x))), None

    op = differentiable(lambda x: (2 * x, x), lambda _, g: (2 * g,), forward=forward, has_aux=True)
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    for axis in (0, 1):
        y, pullback, aux = jax.vjp(jax.vmap(op, axis, axis), square, has_aux=True)
        assert_close((y, aux, pullback(square)), (2 * square, square, 2 * square))


@pytest.mark.parametrize("inner", [jnp.positive, jaxops.relu], ids=["plain", "with an op"])
def test_a_rule_may_use_functions_that_jax_expands_late(inner):
    def backward(saved, g):
        return (g * inner(jnp.ldexp(*jnp.frexp(saved[0]))),)

    half_square = differentiable(lambda x: x * x / 2, backward)
    orders = (jax.grad, jax.jacfwd, jax.hessian)
    assert jax.jit(lambda x: [order(half_square)(x) for order in orders])(3.0) == [3, 3, 1]


def test_without_jit_the_functions_still_get_jax_arrays():
    first_zeroed = differentiable(lambda x: x.at[0].set(0), lambda _, g: (g.at[0].set(0),))
    with jax.disable_jit():
        assert first_zeroed(W).tolist() == [0, -1, 3]


def test_the_name_is_the_functions_unless_one_is_given():
    def _halve(x):
        """Half of x."""
        return x / 2

    halve = differentiable(_halve, lambda _, g: (g / 2,))
    assert (halve.__name__, halve.__doc__) == ("halve", "Half of x.")
    assert "name=halve" in str(jax.make_jaxpr(lambda x: halve(x))(1.0))
    assert "name=product" in str(jax.make_jaxpr(lambda x: product(x, x))(1.0))
    assert differentiable(functools.partial(jnp.multiply, 2), lambda _, g: (2 * g,))(1.0) == 2


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda _, g: g, TypeError, r"a tuple of 2, .* got an array of shape \(2, 3\)"),
        (lambda _, g: None, TypeError, "a tuple of 2, .* got NoneType"),
        (lambda _, g: (g,), TypeError, "a tuple of 2, .* got a tuple of 1"),
        (lambda _, g: (g, g, g), TypeError, "a tuple of 2, .* got a tuple of 3"),
        (lambda _, g: (g, (g,)), TypeError, "argument 1 must be an array or None"),
        (lambda _, g: (g.T, g), ValueError, r"argument 0 .* \(2, 3\), .* got \(3, 2\)"),
        (lambda _, g: (g.sum(0), g), ValueError, r"argument 0 .* \(2, 3\), .* got \(3,\)"),
        (lambda _, g: (g, 0.0), ValueError, r"argument 1 .* \(3,\), .* got \(\)"),
        (lambda _, g: (g, g[0] * W[:, None]), ValueError, r"argument 1 .* got \(3, 3\)"),
    ],
)
def test_a_wrong_rule_is_named(mode, backward, error, message):
    op = differentiable(jnp.add, backward, name="mine")
    with pytest.raises(error, match=f"^mine: .*{message}"):
        jax.eval_shape(mode(op), X, W)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: product(X, [1.0, 2.0, 3.0]), "product: argument 1 must be an array, .* got list"),
        (lambda: product(X, "fast"), "argument 1 .* got str; .* options by keyword"),
        (lambda: product(X, 1j), "product: argument 1 must be real, got complex64"),
        (lambda: product(X, b=W), "product: the option b must be hashable, got ndarray"),
        (lambda: product(X, W, axes=[0]), "the option axes must be hashable, got list"),
        (lambda: jax.jit(lambda b: product(X, b=b))(1.0), "the option b must be hashable"),
        (lambda: differentiable(jnp.sin, None), "backward must be a function, got None"),
        (lambda: differentiable(jnp.sin, jnp.cos, name=3), "name must be a string, got 3"),
        (
            lambda: differentiable(jnp.sin, jnp.cos, has_aux=True)(X),
            r"sin: with has_aux=True, .* pair .* got an array of shape \(2, 3\)",
        ),
        (
            lambda: jax.vjp(differentiable(jnp.sin, jnp.cos, forward=jnp.sin), X),
            r"sin: forward must return a pair \(result, saved\), got an array",
        ),
    ],
)
def test_a_wrong_call_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("slope", [jnp.cos, lambda x: x**2, lambda x: x.sum()])
def test_a_rule_that_does_not_unpack_what_was_saved_is_told_so(slope):
    op = differentiable(jnp.sin, lambda x, g: (g * slope(x),))
    with pytest.raises(TypeError, match=r"^sin: backward.*`\(x,\) = saved`"):
        jax.grad(op)(1.0)


@pytest.mark.every_jax
@pytest.mark.parametrize("role", ["value", "backward"])
def test_a_function_that_reads_a_traced_array_from_its_closure_is_refused(role):
    def scaled(x, w):
        functions = {"value": lambda x: 2 * x, "backward": lambda _, g: (2 * g.astype(w.dtype),)}
        reading = {"value": lambda x: w * x, "backward": lambda _, g: (w * g,)}
        return differentiable(**functions | {r: reading[r] for r in roles}, name="mine")(x)

    roles = []
    assert jax.jit(jax.grad(scaled))(1.0, 2.0) == 2
    roles = [role]
    for transformed in (jax.jit(jax.grad(scaled, (0, 1))), jax.grad(jax.jit(scaled))):
        with pytest.raises(TypeError, match=f"^mine: {role} .* closes over one"):
            transformed(1.0, 2.0)
