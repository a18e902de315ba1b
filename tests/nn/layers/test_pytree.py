"""Models as the arguments of an exported program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from jaxops import nn
from tests.support.basics import assert_close, normal, run_python
from tests.support.models import X, norm, predict, unit, with_noisy_state

pytestmark = pytest.mark.usefixtures("quick_compiles")


class TestExport:
    @pytest.mark.oldest_jax
    def test_weights_and_states_are_arguments_and_results(self):
        dense = nn.Dense(normal("d", (4, 4))).quantized()
        layers = [unit("a", activation=jax.nn.mish), nn.MaxPool((2, 1)), nn.Lambda(lambda x: -x)]
        pair = with_noisy_state(nn.Sequential([*layers, norm("b", eps=np.float32(1e-3)), dense]))
        model, state = nn.freeze(*pair, lambda m: m.layers[0])
        step = jax.jit(lambda model, state, x: (model, *model(x, state, training=True)))
        restored = export.deserialize(export.export(step)(model, state, X).serialize())
        other = jax.tree.map(lambda a: a * 2 if a.dtype == jnp.float32 else a, model)
        got = restored.call(other, state, X)
        assert jax.tree.structure(got[0]) == jax.tree.structure(model)
        assert_close(got[1:], step(other, state, X)[1:])
        changed = model.replace(layers=[*model.layers[:3], norm("b", eps=0.1), dense])
        with pytest.raises(ValueError, match="same pytree structure"):
            restored.call(changed, state, X)

    def test_another_activation_is_refused(self):
        relu, relu6 = nn.Lambda(jax.nn.relu), nn.Lambda(jax.nn.relu6)
        restored = export.deserialize(export.export(predict)(relu, None, X).serialize())
        assert jax.eval_shape(restored.call, relu, None, X).shape == X.shape
        with pytest.raises(ValueError, match="same pytree structure"):
            restored.call(relu6, None, X)

    @pytest.mark.slow
    def test_another_process_runs_it_at_any_batch_size(self, tmp_path):
        model = nn.Sequential([nn.Dense(jnp.eye(2), activation=jax.nn.mish), nn.BatchNorm.init(2)])
        x = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), jnp.float32)
        exported = export.export(predict)(model, model.init_state(), x)
        (tmp_path / "program").write_bytes(exported.serialize())
        script = """
import jax, jax.numpy as jnp, pathlib
from jaxops import nn
model = nn.Sequential([nn.Dense(9 * jnp.eye(2), activation=jax.nn.mish), nn.BatchNorm.init(2)])
program = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes()))
print(program.call(model, model.init_state(), jnp.ones((3, 2))).sum())
"""
        assert float(run_python("-c", script, cwd=tmp_path)) == pytest.approx(54, abs=1e-3)
