"""Each op is one standard node, and gives jaxops' results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support.exporting import as_model, exported, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SCALE, BIAS = normal(4) + 2, normal(4, seed=1)
STATS = jaxops.RunningStats(normal(4, seed=2), np.exp(normal(4, seed=3)))
NODES = {
    "relu": "Relu",
    "relu6": "Clip",
    "hard_tanh": "Clip",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "abs": "Abs",
    "silu": "Sigmoid Mul",
    "gelu": "Gelu",
    "gelu_exact": "Gelu",
    "leaky_relu": "LeakyRelu",
    "hard_swish": "HardSwish",
    "hard_sigmoid": "HardSigmoid",
    jax.nn.mish: "Mish",
    jax.nn.elu: "Elu",
    jax.nn.leaky_relu: "LeakyRelu",
}


def op(name, *arrays, **options):
    return lambda x: getattr(jaxops, name)(x, *arrays, **options)


def batch_norm(x, **options):
    return jaxops.batch_norm(x, SCALE, BIAS, STATS, training=False, **options)[0]


def nodes_of(folder, function, rank=2, x=None):
    """Name the nodes that `function` adds to a convolution, but for mere reshapes."""
    convolve, w = getattr(jaxops, f"conv{rank}d"), normal(*[1] * rank, 3, 4)
    x = 2 * normal(2, *(6, 7, 5)[:rank], 3) if x is None else x
    counts = exported(folder, as_model(lambda x: function(convolve(x, w))), None, x)
    assert counts.pop("Transpose") <= 2
    counts["Conv"] -= 1
    for of_sizes in ("Shape", "Concat", "Reshape"):
        counts.pop(of_sizes, None)
    return sorted(name for name, count in counts.items() for _ in range(count))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *list(NODES)[len(ACTIVATIONS) :]])
def test_a_norm_joins_its_convolution_and_the_activation_is_one_node(tmp_path, activation):
    def hidden(x):
        return jaxops.conv2d(batch_norm(x, activation=activation), normal(1, 1, 4, 4), BIAS)

    assert nodes_of(tmp_path, hidden) == sorted(["Conv", *NODES[activation].split()])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_windows_are_one_node_each_at_any_rank(tmp_path, rank):
    convolve, transposed = (getattr(jaxops, f"conv{kind}{rank}d") for kind in ("", "_transpose"))
    w = normal(*[3] * rank, 2, 4) / 3

    def chain(x):
        x = batch_norm(convolve(x, w, BIAS, padding="SAME", dilation=2, groups=2))
        x = jaxops.max_pool(x, 3, stride=2, padding=1, ceil_mode=True)
        x = batch_norm(transposed(x, w, BIAS, stride=2, padding=1, output_padding=1, groups=2))
        x = jaxops.avg_pool(x, 2, stride=1, padding=1)
        return jaxops.resize(jaxops.relu_max_pool(x, 2), 5)

    want = "AveragePool Conv ConvTranspose MaxPool MaxPool Relu Resize".split()  # noqa: SIM905
    assert nodes_of(tmp_path, chain, rank) == want


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        *[
            (op("conv2d", normal(3, 3, 4, 2), padding=(2, 1), padding_mode=mode), "Conv Pad")
            for mode in ("reflect", "replicate", "circular")
        ],
        *[
            (op("resize", size, method=method, align_corners=corners), nodes)
            for size in ((13, 3), (1, 14))
            for method, nodes in {"bilinear": "Resize", "bicubic": "Mul Resize"}.items()
            for corners in (False, True)
        ],
        (op("resize", (12, 21), method="nearest"), "Resize"),
        (op("resize", (11, 5), method="nearest"), "Gather Gather"),
        (op("adaptive_avg_pool", (3, 1)), "AveragePool"),
        (op("adaptive_avg_pool", (4, 3)), None),
        (op("avg_pool", 4, ceil_mode=True), "Conv Div"),
        (op("layer_norm", SCALE, BIAS, eps=0.1), "LayerNormalization"),
        (op("layer_norm", None, None), "LayerNormalization"),
        (
            op("group_norm", SCALE, BIAS, groups=2, activation="relu"),
            "BatchNormalization InstanceNormalization Relu",
        ),
        (op("group_norm", SCALE, None, groups=4, eps=0.1), "InstanceNormalization"),
        (op("leaky_relu", SCALE[None, None, None]), "PRelu"),
        (lambda x: batch_norm(jaxops.relu(x)), "BatchNormalization Relu"),
        (lambda x: batch_norm(x, residual=x, activation="relu"), "Add BatchNormalization Relu"),
        (
            lambda x: 1 + x * jaxops.sigmoid(x.mean((1, 2), keepdims=True)),
            "Add GlobalAveragePool Mul Sigmoid",
        ),
        (lambda x: jaxops.bias_add(jaxops.matmul(x, normal(4, 4)), BIAS), "Conv"),
        (lambda x: jnp.repeat(x, 2, 1), "Expand"),
    ],
)
def test_an_op_becomes_its_standard_nodes(tmp_path, function, nodes):
    got = nodes_of(tmp_path, function)
    assert nodes is None or got == nodes.split()


def test_channels_first_ops_need_no_transpose(tmp_path):
    def chain(x):
        x = batch_norm(jaxops.conv2d(x, normal(4, 3, 2, 2), channel_axis=1), channel_axis=1)
        x = jaxops.group_norm(x, SCALE, BIAS, groups=4, channel_axis=1)
        return jaxops.resize(jaxops.max_pool(x, 2, channel_axis=1), 3, channel_axis=1)

    counts = exported(tmp_path, as_model(chain), None, normal(2, 3, 5, 5))
    nodes = ["Conv", "InstanceNormalization", "MaxPool", "Shape", "Concat", "Resize"]
    assert counts == dict.fromkeys(nodes, 1)


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_resize_between_transposes_survives_the_runtimes_optimiser(tmp_path, method, channels):
    def resized(x):
        return [jaxops.resize(jnp.sin(x), size, method=method) for size in ((7, 8), (3, 2), (2, 9))]

    exported(tmp_path, as_model(resized), None, normal(2, 5, 4, channels))


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_a_resize_that_undoes_another_ends(tmp_path, method):
    def there_and_back(x):
        small = jaxops.adaptive_avg_pool(x, 1)
        return jaxops.resize(jaxops.resize(small, 5, method=method), 1, method=method)

    exported(tmp_path, as_model(there_and_back), None, normal(2, 5, 5, 3))


def test_a_long_sequence_is_resized_at_the_right_places(tmp_path):
    exported(tmp_path, as_model(op("resize", 70_001)), None, normal(2, 50_000, 1), 1e-5)


def test_norms_keep_their_digits_at_a_large_mean(tmp_path):
    def norms(x):
        stats = STATS._replace(mean=STATS.mean + 1e4)
        return [
            jaxops.layer_norm(x - 9900, SCALE, BIAS),
            jaxops.group_norm(x - 9900, SCALE, BIAS, groups=2),
            jaxops.group_norm(x - 9900, SCALE, BIAS, groups=4),
            jaxops.batch_norm(x, SCALE, BIAS, stats, training=False)[0],
        ]

    exported(tmp_path, as_model(norms), None, 1e4 + normal(2, 9, 9, 4))


def test_a_name_is_not_taken_on_trust(tmp_path):
    @jax.jit
    def layer_norm(x, scale, bias, eps):
        return x * scale[None] / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps) + bias[None]

    counts = exported(
        tmp_path, as_model(lambda x: layer_norm(x, SCALE, BIAS, 0.1)), None, normal(2, 4)
    )
    assert "LayerNormalization" not in counts


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_function_that_has_run_under_jit_has_the_same_nodes(tmp_path, accelerated):
    x, w, numbers = normal(2, 8, 8, 4), normal(3, 3, 4, 4), ("NHWC", "HWIO", "NHWC")

    def network(x):
        x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jaxops.conv2d(x, w, padding=1)

    function = jax.jit(jaxops.accelerate(network) if accelerated else network)
    assert "convolution_pass" in str(jax.make_jaxpr(function)(x[:1]))
    with jaxops.fast_math():
        counts = exported(tmp_path, as_model(function), None, x)
    assert counts == {"Transpose": 2, "Conv": 2, "MaxPool": 1}


def test_a_layer_that_chooses_its_own_implementation_is_exported(tmp_path):
    def network(x):
        with jaxops.default_implementation("xla"):
            x = jaxops.max_pool(jaxops.conv2d(x, normal(3, 3, 4, 4), padding=1), 2)
            return jaxops.layer_norm(jaxops.silu(x), normal(4), normal(4))

    assert exported(tmp_path, as_model(network), None, normal(2, 8, 8, 4))["Conv"] == 1
