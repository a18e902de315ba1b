"""Functions as layers."""

from collections.abc import Callable

from jax import Array

from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.activations import activate
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Stateless, static


def activated(
    x: Array, activation: ActivationLike | None, implementation: Implementation | None = None
) -> Array:
    if activation is None:
        return x
    op = activation if isinstance(activation, str) else "activation"
    return activate(op, x, implementation, row=lookup(op, activation))


class Activation(Stateless):
    """An activation, by name or as a function. `Dense` and the norms can fuse theirs instead.

    >>> print(jaxops.nn.Activation("relu")(jnp.array([-1.0, 2.0]))[0])
    [0. 2.]
    """

    name: ActivationLike = static("relu")
    implementation: Implementation | None = static(None, saved=False)

    def __check_init__(self) -> None:
        check.function(self, "name")
        lookup(check.name(self), self.name)
        check.implementation(self)

    def apply(self, x: Array) -> Array:
        return activated(x, self.name, self.implementation)


class Lambda(Stateless):
    """Any function of one argument. Arrays that it closes over are neither trained nor saved.

    >>> print(jaxops.nn.Lambda(lambda x: x.mean(axis=1))(jnp.ones((2, 5, 3)))[0].shape)
    (2, 3)
    """

    function: Callable[[Array], Array] = static()

    def __check_init__(self) -> None:
        check.function(self, "function")
        if not callable(self.function):
            raise TypeError(f"Lambda: function must be callable, got {self.function!r}")

    def apply(self, x: Array) -> Array:
        return self.function(x)
