"""A file is right at every size that it takes, or the model is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxops
from jaxops import nn
from tests.support.exporting import as_model, assert_same, disturbed, normal, operators, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY, IMAGE = jax.random.key(0), normal(2, 8, 12, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x * {1: 2.0}.get(x.shape[0], 1.0), marks=pytest.mark.every_jax),
        lambda x: x if x.shape[0] == 1 else x - x.mean(0, keepdims=True),
        lambda x: x * (2 if x.shape == (64, 4) else 3),
        lambda x: x if x.shape[0] in {1, 2} else -x,
        lambda x: x if x.shape[0] % 2 else -x,
        lambda x: x if x.size == 8 else 1.01 * x,
        lambda x: x.astype(jnp.bfloat16) * (1 if x.size == 8 else 1.2),
        jax.jit(lambda x: x if 1 in x.shape else -x),
        lambda x: x if jnp.pad(x, 1)[::2].shape[0] == 3 else -x,
        lambda x: jnp.log(x) * (1 + (x.shape[0] == 1)),
        lambda x: x[0] if x.shape[0] == 1 else x,
        lambda x: x.argmax(1) + (x.shape[0] == 2),
    ],
)
def test_a_branch_on_the_batch_size_is_refused(path, function):
    with pytest.raises(ValueError, match="must compute what JAX does"):
        nn.export_onnx(path, as_model(function), None, normal(64, 4))
    assert not path.exists()


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.shape[1] == x.shape[2] else -x, lambda x: x if x.shape[2] == 1 else -x],
)
def test_a_branch_on_another_free_size_is_refused(path, function):
    with pytest.raises(ValueError, match="must compute what JAX does"):
        nn.export_onnx(path, as_model(function), None, IMAGE, any_size=True)


@pytest.mark.every_jax
@pytest.mark.next_jax
def test_a_model_for_positive_inputs_is_not_refused_for_a_hidden_nan(path):
    model = as_model(lambda x: jnp.log(x).argmax(-1))
    nn.export_onnx(path, model, None, normal(2, 8))
    assert_same(path, model, None, abs(normal(3, 8)))


def test_len_of_the_batch_is_refused_with_its_remedy(path):
    with pytest.raises(ValueError, match=r"x\.shape\[0\] in place of len\(x\)"):
        nn.export_onnx(path, as_model(lambda x: x.reshape(len(x), -1)), None, IMAGE)


@pytest.mark.every_jax
def test_a_free_size_is_a_weak_integer(path):
    def function(x):
        n = x.shape[0]
        scaled = jax.jit(lambda x, n: x * n)(x, n + 1)
        return scaled / n + jnp.maximum(x, n - 1), x.astype(jnp.int8) * n, jnp.full(n, n)

    nn.export_onnx(path, as_model(function), None, normal(2, 4))
    assert_same(path, as_model(function), None, normal(3, 4))


def test_a_question_with_one_answer_for_all_sizes_is_allowed(path):
    def checked(x):
        assert x.shape[0] and x.shape[0] != 0 and x.shape == (-x).shape and x.shape[0] != "n"
        return x[1:].reshape(-1, 2, 2) if x.shape[1] == 4 else x

    nn.export_onnx(path, as_model(checked), None, normal(2, 4))
    for batch in (1, 5):
        assert_same(path, as_model(checked), None, normal(batch, 4))


class Segmenter(nn.Layer):
    backbone: nn.Layer
    head: nn.Layer

    def __call__(self, x, state, **mode):
        maps, _ = self.backbone.feature_maps(x, state["backbone"], **mode)
        maps.append(jaxops.adaptive_avg_pool(maps[-1], 2))
        joined = jnp.concatenate([jaxops.resize(y, maps[1].shape[1:3]) for y in maps[2:]], -1)
        return jaxops.resize(self.head.apply(joined), x.shape[1:3]), state


@pytest.mark.parametrize(
    "name",
    [
        "resnet18d",
        pytest.param("efficientnet_b0", marks=pytest.mark.slow),
        pytest.param("convnext_atto", marks=pytest.mark.slow),
    ],
)
def test_a_segmentation_model_serves_any_size(path, name):
    def make():
        backbone = nn.create_model(name, KEY, 0)
        backbone = backbone.replace(stages=[stage[:2] for stage in backbone.stages])
        maps, _ = backbone.feature_maps(jnp.ones((1, 32, 32, 3)), backbone.init_state(), **mode)
        width = sum(y.shape[-1] for y in [*maps[2:], maps[-1]])
        return Segmenter(backbone, nn.Conv2d.init(KEY, width, 2, 1))

    mode = {"training": False}
    model, state = disturbed(make)
    nn.export_onnx(path, model, state, normal(1, 64, 64, 3), any_size=True)
    assert operators(path)["Resize"] >= 4
    assert_same(path, model, state, normal(2, 37, 70, 3))


@pytest.mark.every_jax
def test_a_u_net_takes_the_multiples_that_it_is_declared_for(path):
    def u_net(x):
        small = jaxops.max_pool(jaxops.max_pool(x, 2), 2)
        return jnp.concatenate(
            [x, jaxops.conv_transpose2d(small, normal(4, 4, 2, 3), stride=4)], -1
        )

    with pytest.raises(ValueError, match=r"(?s)must take any size.*concatenate.*multiple_of="):
        nn.export_onnx(path, as_model(u_net), None, IMAGE, any_size=True)
    nn.export_onnx(path, as_model(u_net), None, IMAGE, any_size=True, multiple_of=4)
    assert_same(path, as_model(u_net), None, normal(3, 4, 20, 3))
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(path, normal(1, 8, 6, 3))


def test_a_model_with_a_smallest_size_takes_all_from_there_on(path):
    model = as_model(lambda x: jaxops.max_pool(jaxops.conv2d(x, normal(3, 2, 3, 2)), 2))
    nn.export_onnx(path, model, None, IMAGE, any_size=True)
    for size in ((4, 3), (15, 8)):
        assert_same(path, model, None, normal(1, *size, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.Flatten().apply(x) @ normal(288, 2),
        lambda x: x + normal(1, 8, 12, 3),
        lambda x: x if x.shape[1] > 4 else -x,
    ],
)
def test_a_model_for_some_sizes_only_is_refused_for_that_reason(path, function):
    with pytest.raises(ValueError, match="with any_size, the model must take any size"):
        nn.export_onnx(path, as_model(function), None, IMAGE, any_size=True)


def test_further_inputs_share_the_batch_and_the_size(path):
    def function(x, t, extra, gain):
        return gain * (x * extra["mask"] + jnp.asarray(normal(9, 3))[t][:, None, None])

    def inputs(*shape):
        mask = normal(*shape, 1) > 0
        return normal(*shape, 3), np.arange(shape[0], dtype="i4"), {"mask": mask}, np.array(2, "f4")

    x, t, extra, _ = inputs(1, 4, 4)
    nn.export_onnx(path, as_model(function), None, x, t, extra | {"no": None}, 0.5, any_size=True)
    names = [described.name for described in onnx.load(path).graph.input]
    assert names == ["input", "input_1", "input_2_mask", "input_3"]
    other = inputs(3, 2, 7)
    np.testing.assert_allclose(run(path, *jax.tree.leaves(other))[0], function(*other), atol=1e-6)


def test_the_free_axes_can_be_listed(path):
    model = as_model(lambda tokens: jnp.asarray(normal(9, 3))[tokens].mean(1))
    for dtype in "i4", "i8":
        nn.export_onnx(path, model, None, np.zeros((1, 4), dtype), any_size=[1])
        assert_same(path, model, None, np.arange(10, dtype=dtype).reshape(2, 5) % 9)


@pytest.mark.parametrize("length", [3, 4])
def test_a_context_takes_any_length_whatever_the_examples(path, length):
    def function(x, context, is_kept, fixed):
        mean = jnp.where(is_kept[..., None], context, 0).mean(1, keepdims=True)
        return x * mean + (fixed * normal(1, 5, 2)).sum(1, keepdims=True)

    def inputs(n, own, other):
        return normal(n, own, 2), normal(n, other, 2), normal(n, other) > 0, normal(n, 5, 2)

    nn.export_onnx(path, as_model(function), None, *inputs(1, 4, length), any_size=True)
    other = inputs(2, 3, 7)
    np.testing.assert_allclose(run(path, *other)[0], function(*other), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([IMAGE, normal(3)], {}, "input_1 must be a scalar, or have the 2 examples of x"),
        ([IMAGE, "cat"], {}, "input_1 must be an array of real numbers, got str"),
        ([IMAGE, KEY], {}, "input_1 must be an array of real numbers, got key"),
        ([normal(2, 4)], {"any_size": True}, r"must free one to three axes .* any_size=\[1\]"),
        ([IMAGE], {"any_size": [0]}, "must free one to three axes after the batch"),
        ([IMAGE], {"multiple_of": 4}, "needs any_size=True"),
        ([IMAGE], {"any_size": True, "multiple_of": 8}, "must be multiples of 8"),
    ],
)
def test_bad_inputs_and_sizes_are_refused(path, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.export_onnx(path, as_model(lambda x, *_: x), None, *inputs, **options)


def test_what_the_runtime_refuses_is_named_with_its_layer(path):
    model = nn.Sequential(
        [
            nn.Activation("tanh"),
            nn.Lambda(lambda x: x.astype(jnp.uint32).cumsum(0) ** x.astype(jnp.uint32)),
        ]
    )
    with pytest.raises(ValueError, match=r"the operation \w+, in model\.layers\[1\]"):
        nn.export_onnx(path, model, model.init_state(), normal(2, 4))


def test_attention_embeddings_and_fused_formulas_serve_any_size(path):
    class Conditioned(nn.Layer):
        steps: nn.Embedding
        norm: nn.RMSNorm
        attention: nn.Attention

        def __call__(self, x, state, t, *, training):
            gated = jaxops.fuse(lambda x, gain: jaxops.glu(x, x * gain))
            y = gated(self.norm.apply(x), self.steps.apply(t)[:, None, None])
            return x + self.attention.apply(y), state

    model, _ = disturbed(
        lambda: Conditioned(
            nn.Embedding.init(KEY, 10, 8), nn.RMSNorm.init(8), nn.Attention.init(KEY, 8, heads=2)
        )
    )
    x, t = normal(3, 5, 2, 8), np.int32([9, 0, 4])
    nn.export_onnx(path, model, None, normal(1, 4, 4, 8), t[:1], any_size=True)
    want = jax.jit(lambda x, t: model(x, None, t, training=False)[0])(x, t)
    np.testing.assert_allclose(run(path, x, t)[0], want, atol=1e-5)


def test_what_half_precision_explains_is_no_reason_to_refuse(path):
    """JAX rounds two near results to bfloat16 before it subtracts them, and the file does not."""
    table, w = nn.Embedding(normal(2, 4), jnp.bfloat16), normal(4, 8)
    first, second = nn.Dense(w), nn.Dense(w * (1 + 0.01 * normal(4, 8, seed=1)))
    model = as_model(lambda ids: first.apply(table.apply(ids)) - second.apply(table.apply(ids)))
    nn.export_onnx(path, model, None, ids := np.int32([0, 1]))
    want = np.float32(model(ids, None, training=False)[0])
    assert 0.05 < np.linalg.norm(run(path, ids)[0] - want) / np.linalg.norm(want) < 0.5
