import jax.numpy as jnp

import jaxops as j
from tests.support.refusals.inputs import KEY

Q = jnp.ones((2, 5, 4, 8))


def attend(q=Q, k=Q, v=Q, **options):
    return lambda: j.attention(q, k, v, **options)


REFUSALS = {
    "attention: q must have shape (batch, positions, heads, features)": attend(q=Q[0, 0]),
    "attention: q must have a float dtype, got int32": attend(q=Q.astype(int)),
    "attention: k must have the batch and the features of q": attend(k=Q[:1]),
    "attention: k must have a number of heads that divides q's 4, got 3": attend(k=Q[:, :, :3]),
    "attention: v must have shape (2, 5, 4, 8), got (2, 4, 4, 8)": attend(v=Q[:, :4]),
    "attention: mask must be bool, got float32": attend(mask=jnp.ones((5, 5))),
    "attention: mask must broadcast to shape (2, 4, 5, 5), got (2, 5)": attend(
        mask=jnp.ones((2, 5), bool)
    ),
    "attention: bias must have a float dtype, got bool": attend(bias=jnp.ones((5, 5), bool)),
    "attention: causal must be a Python bool": attend(causal=1),
    "attention: window must be at least 1, got 0": attend(window=0),
    "attention: scale must be a scalar, got shape (4,)": attend(scale=jnp.ones(4)),
    "attention: soft_cap must be finite and above 0, got 0": attend(soft_cap=0),
    "attention: implementation must be None or one of": attend(implementation="flash"),
    "rotary: x must have shape (batch, positions, heads, features)": lambda: j.rotary(Q[..., :3]),
    "rotary: positions must broadcast to shape (2, 5), got (4,)": lambda: j.rotary(
        Q, jnp.arange(4)
    ),
    "rotary: base must be a Python number": lambda: j.rotary(Q, base="10000"),
    "Attention: kv_heads must divide 4 heads, got 3": lambda: j.nn.Attention.init(
        KEY, 8, 4, kv_heads=3
    ),
    "Attention: window must be at least 1, got 0": lambda: j.nn.Attention.init(KEY, 8, 4, window=0),
    "Attention: rotary_base needs an even number of features in a head, got 3": lambda: (
        j.nn.Attention.init(KEY, 6, 2, rotary_base=10.0)
    ),
}
