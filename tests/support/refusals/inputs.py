import jax
import jax.numpy as jnp

import jaxops as j

M, V, IMAGE, W = jnp.ones((4, 3)), jnp.ones(3), jnp.ones((2, 5, 5, 3)), jnp.ones((3, 3, 3, 4))
ACC, STATS, KEY = jnp.ones((4, 3), jnp.int32), j.RunningStats.init(3), jax.random.key(0)
INT8 = ACC.astype(jnp.int8)
