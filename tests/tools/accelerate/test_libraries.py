"""Each library's own layers are recognised. These fail when a new version traces differently."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.peers import flax_mobilenet, flax_peer
from benchmarks.suites.accelerate import equinox_block
from jaxops import accelerate
from jaxops._core.jaxprs import calls_in
from jaxops._tools.accelerate import activations
from tests.support.accelerating import check, drawn, outcome
from tests.support.basics import assert_close, x64

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

X = drawn((4, 6, 6, 3))
FIXED = ", fixed statistics"


def variables_of(module, *args, **kwargs):
    return drawn(jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs)))


class Block(nn.Module):
    dtype: object = None
    width: int = 4

    @nn.compact
    def __call__(self, x, train):
        def unit(x, window, use_bias=False):
            x = nn.Conv(self.width, (window, window), use_bias=use_bias, dtype=self.dtype)(x)
            return nn.BatchNorm(not train, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(unit(x, 3)), (2, 2), (2, 2))
        return nn.relu(unit(x, 1) + unit(nn.silu(unit(x, 1, use_bias=True)), 1))


BLOCK = [f"conv_batch_norm + {end}" for end in ("relu + max_pool", "silu", "shortcut + relu")]


@pytest.mark.parametrize(
    ("train", "dtype", "default"),
    [
        pytest.param(True, None, "xla", marks=pytest.mark.oldest_jax),
        pytest.param(False, None, "xla", marks=pytest.mark.slow),
        pytest.param(True, jnp.bfloat16, "xla-folded", marks=pytest.mark.slow),
        pytest.param(False, jnp.bfloat16, "xla-folded", marks=pytest.mark.slow),
    ],
)
def test_a_linen_block(train, dtype, default):
    folds, replaced = default == "xla-folded", [name + FIXED * (not train) for name in BLOCK]
    model = Block(dtype, 64 if folds else 4)
    apply = functools.partial(model.apply, train=train, mutable=["batch_stats"])
    variables = variables_of(model, X, train)
    with jaxops.default_implementation(default):
        check(apply, variables, X, replaced=replaced)
        program = jax.make_jaxpr(accelerate(apply))(variables, X)
    calls = [call.name for call in calls_in(program)]
    assert calls.count("conv_batch_norm") == folds * (2 if train else 3)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_fast_variance": False},
        {"use_scale": False},
        {"use_bias": False},
        {"axis": 1},
        {"dtype": jnp.float16},
        {"axis_name": "batch"},
        {"axis_name": "batch", "use_fast_variance": False},
    ],
    ids=str,
)
def test_each_option_of_linens_norm_is_matched(options):
    layer = nn.BatchNorm(False, **options)
    apply = functools.partial(layer.apply, variables_of(layer, X), mutable="batch_stats")
    if "axis_name" in options:
        apply = jax.vmap(apply, axis_name="batch")
    assert outcome(apply, X) == ({"batch_norm": 1}, [])


def test_a_batch_norm_with_two_axes_of_channels_is_left():
    layer = nn.BatchNorm(False, axis=(1, 3))
    apply = functools.partial(layer.apply, mutable="batch_stats")
    assert not outcome(apply, variables_of(layer, X), X)[0]


def test_a_masked_norm_is_left():
    layer = nn.BatchNorm(False)
    apply = functools.partial(layer.apply, mutable="batch_stats", mask=X > 0)
    check(apply, variables_of(layer, X), X, replaced=[], left=["not the plain mean"])


@pytest.mark.slow
def test_whole_networks_are_replaced_whole():
    def counts(init, apply):
        images = jax.ShapeDtypeStruct((2, 64, 64, 3), jnp.bfloat16)
        replaced, left = outcome(apply, *jax.eval_shape(init, jax.random.key(0)), images)
        assert not left
        return {name.removeprefix("conv_batch_norm"): n for name, n in replaced.items()}

    assert counts(*flax_peer.resnet50((2, 1))) == {
        " + relu + max_pool": 1,
        " + relu": 6,
        " + shortcut + relu": 2,
        " + residual + relu": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flax_mobilenet, "STAGES", ((6, 24, 2, 2),))
        assert counts(*flax_mobilenet.mobilenet_v2()) == {" + relu6": 6, "": 1, " + residual": 1}


def test_a_large_mean_costs_no_digits():
    layer, x = nn.BatchNorm(False, momentum=0.0), X + np.float32(1e4)
    apply, variables = functools.partial(layer.apply, mutable="batch_stats"), variables_of(layer, X)
    with x64():
        want = jax.device_get(jax.jit(apply)(*jax.tree.map(np.float64, (variables, x))))
    assert_close(jax.jit(accelerate(apply))(variables, x), want)
    assert np.abs(jax.jit(apply)(variables, x)[0] - want[0]).max() > 0.1


def test_statistics_that_are_not_finite_come_out_so():
    layer, x = nn.BatchNorm(False), X.copy()
    x[0, 0, 0, 1] = np.nan
    apply = accelerate(functools.partial(layer.apply, mutable="batch_stats"))
    for value in jax.tree.leaves(jax.jit(apply)(variables_of(layer, X), x)[1]):
        assert np.isnan(value).tolist() == [False, True, False]


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    ("mapping", "where"),
    [
        ("vmap", "outside"),
        ("shard_map", "inside"),
        pytest.param("vmap", "inside", marks=pytest.mark.slow),
        pytest.param("shard_map", "outside", marks=pytest.mark.slow),
    ],
)
def test_a_named_axis(mapping, where):
    layers = nn.Conv(4, (1, 1), use_bias=False), nn.BatchNorm(False, axis_name="b"), nn.relu
    model = nn.Sequential(layers)
    apply = functools.partial(model.apply, mutable="batch_stats")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("b",))

    def mapped(function):
        if mapping == "vmap":
            return jax.vmap(function, (None, 0), (0, None), axis_name="b")
        specs = {"in_specs": (jax.P(), jax.P("b")), "out_specs": (jax.P("b"), jax.P())}
        return jax.shard_map(function, mesh=mesh, **specs)

    def inside(*args):
        assert outcome(apply, *args) == ({"conv_batch_norm + relu": 1}, [])
        return accelerate(apply)(*args)

    args = variables_of(model, X), X
    activations._template.cache_clear()  # So that relu's formula is first traced under the mapping.
    if where == "inside":
        jaxops.testing.assert_same(mapped(inside), mapped(apply), *args)
    else:
        fused = ["conv_batch_norm + relu"]
        check(mapped(apply), *args, replaced=fused)


def nnx_model(nnx):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        return nnx.Sequential(*layers, nnx.relu)

    graph, state = nnx.split(nnx.eval_shape(make))
    return nnx.merge(graph, drawn(state))


@pytest.mark.every_jax
@pytest.mark.parametrize("train", [True, False])
def test_nnx(nnx, train):
    model = nnx_model(nnx)
    model.train() if train else model.eval()
    graph, state = nnx.split(model)

    def apply(state, x):
        model = nnx.merge(graph, state)
        return model(x), nnx.state(model, nnx.BatchStat)

    check(apply, state, X, replaced=["conv_batch_norm + relu" + FIXED * (not train)])


def stateless(model):
    weights = (model.trainable_variables, model.non_trainable_variables)
    return model.stateless_call, *drawn([[variable.value for variable in part] for part in weights])


@pytest.mark.parametrize("training", [pytest.param(True, marks=pytest.mark.oldest_jax), False])
def test_keras(keras, training):
    layers, zeros = keras.layers, {"depthwise_initializer": "zeros"}
    x = keras.Input(X.shape[1:])
    y = layers.DepthwiseConv2D(3, **zeros)(layers.ZeroPadding2D(1)(x))
    y = layers.ReLU(6.0)(layers.BatchNormalization()(y))
    y = layers.Add()([x, layers.BatchNormalization(scale=False)(y)])
    y = layers.AveragePooling2D(3, 2, "same")(y)
    y = layers.Conv2DTranspose(2, 3, 2, "same", kernel_initializer="zeros")(y)
    norms = [
        n + FIXED * (not training) for n in ("conv_batch_norm + relu6", "batch_norm + residual")
    ]
    replaced = [*norms, "avg_pool", "conv_transpose2d"]
    check(*stateless(keras.Model(x, y)), X, training=training, replaced=replaced)


@pytest.mark.slow
def test_keras_in_mixed_precision_and_channels_first(keras):
    options = {"dtype": "mixed_bfloat16"}
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            keras.layers.Conv2D(
                4, 1, data_format="channels_first", kernel_initializer="zeros", **options
            ),
            keras.layers.BatchNormalization(axis=1, **options),
            keras.layers.LeakyReLU(0.2, **options),
        ]
    )
    check(*stateless(model), X, training=True, replaced=["conv_batch_norm + leaky_relu"])


@pytest.mark.oldest_jax
def test_equinox_under_vmap():
    def make(key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(4, 4, 3, padding=1, groups=4, key=key),
                eqx.nn.MaxPool2d(2, 1),
                eqx.nn.ConvTranspose2d(4, 2, 3, 2, key=key),
                eqx.nn.AvgPool2d(2, 2),
            ]
        )

    arrays, rest = eqx.partition(
        eqx.filter_eval_shape(make, jax.random.key(0)), lambda a: hasattr(a, "shape")
    )
    model, x = eqx.combine(drawn(arrays), rest), drawn((2, 4, 5, 5))
    replaced = ["conv2d", "max_pool", "conv_transpose2d", "avg_pool"]
    check(lambda model, x: jax.vmap(model)(x), model, x, replaced=replaced)


def test_equinoxs_batch_norm():
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "batch", mode="batch")

    def apply(layer, x):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)

    check(apply, layer, X, replaced=["batch_norm"])

    def types(layer):  # The call uses up the state that it is given.
        return jax.eval_shape(jax.vmap(layer, (0, None), (0, None), axis_name="batch"), X, state)

    assert jax.tree.leaves(types(accelerate(layer))) == jax.tree.leaves(types(layer))


def test_the_benchmarks_equinox_block_is_replaced_whole():
    init, apply = equinox_block(3)
    layers, state = jax.eval_shape(init, jax.random.key(0))
    assert outcome(apply, layers, state, X.swapaxes(1, 3)) == ({"conv2d": 2}, [])
