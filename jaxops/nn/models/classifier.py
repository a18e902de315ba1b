"""What the image models share: a stem, stages of blocks, and a head."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxops import _checks
from jaxops._sweep.choice import Implementation
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer
from jaxops.nn.layers.calls import tracked
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.resampling import GlobalAvgPool
from jaxops.nn.layers.residual import can_fork

State = dict[str, Any]


class Classifier(Layer):
    """The base of `ResNet` and `EfficientNet`: `(N, H, W, 3)` gives `(N, classes)`.

    `head` may be any layer, or `None` for the pooled features. A head with statistics keeps them
    in `state["head"]`.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> x = jax.ShapeDtypeStruct((1, 64, 64, 3), jnp.float32)
    >>> run = lambda m, x: m.feature_maps(x, m.init_state(), training=False)[0]
    >>> print([y.shape[1:] for y in jax.eval_shape(run, model, x)])
    [(32, 32, 64), (16, 16, 64), (8, 8, 128), (4, 4, 256), (2, 2, 512)]
    """

    stem: Any
    stages: Sequence[Sequence[Any]]
    head: Any

    def __check_init__(self) -> None:
        check.layers(self, "stem", "stages", "head")

    def init_state(self) -> State:
        stages = tuple(tuple(block.init_state() for block in stage) for stage in self.stages)
        state = {"stem": self.stem.init_state(), "stages": stages}
        # A head without arrays in its state gets no entry, so it can be swapped for another.
        head = self.head and self.head.init_state()
        return state | {"head": head} if jax.tree.leaves(head) else state

    def __call__(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, State]:
        mode: Any = {"training": training, "axis_name": axis_name}
        return self._head(*self.features(x, state, **mode), mode)

    @tracked
    def features(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, State]:
        """Return what the head is given, `(N, width)`, and the new state."""
        self._check_state(state)
        mode = {"training": training, "axis_name": axis_name}
        maps, state = self._stages(*self._stem(x, state, mode), mode)
        return self._pooled(maps[-1], state, mode)

    @tracked
    def feature_maps(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[list[Array], State]:
        """Return the five maps at strides 2 to 32, as timm's `features_only`, and the state."""
        self._check_state(state)
        return self._maps(x, state, {"training": training, "axis_name": axis_name})

    @tracked
    def classify(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, State]:
        """Run the rest of the model on the last of its feature maps."""
        self._check_state(state)
        mode = {"training": training, "axis_name": axis_name}
        return self._head(*self._pooled(x, state, mode), mode)

    @abc.abstractmethod
    def _maps(self, x: Array, state: State, mode: Any) -> tuple[list[Array], State]: ...

    @abc.abstractmethod
    def _chain(self, state: State) -> list[tuple[Layer, Any]]:
        """Return the layers before the head in the order in which they run, with their states."""

    def _blocks(self, state: State) -> list[tuple[Layer, Any]]:
        stages = zip(self.stages, state["stages"], strict=True)
        return [pair for stage in stages for pair in zip(*stage, strict=True)]

    def _check_state(self, state: Any) -> None:
        depths = list(map(len, self.stages))
        if not isinstance(state, dict) or list(map(len, state.get("stages", ()))) != depths:
            raise ValueError(
                f"{check.name(self)}: state must come from this model's init_state(), for stages "
                f"of {depths} blocks, got a {type(state).__name__} with "
                f"{len(jax.tree.leaves(state))} leaves"
            )

    def _stem(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        x, stem_state = self.stem(x, state["stem"], **mode)
        return x, state | {"stem": stem_state}

    def _stages(self, x: Any, state: State, mode: Any) -> tuple[list[Array], State]:
        """Return the stages' input and then each one's result."""
        following = iter([block for block, _ in self._blocks(state)][1:])
        maps, stages = [x], []
        for stage, stage_state in zip(self.stages, state["stages"], strict=True):
            blocks = []
            for block, block_state in zip(stage, stage_state, strict=True):
                fork = {"fork": True} if can_fork(block, next(following, None)) else {}
                x, block_state = block(x, block_state, **fork, **mode)
                blocks.append(block_state)
            maps.append(x[0] if isinstance(x, tuple) else x)
            stages.append(tuple(blocks))
        return maps, state | {"stages": tuple(stages)}

    def _pooled(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        return GlobalAvgPool()(x)[0], state

    def _head(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        if self.head is None:
            return x, state
        y, head_state = self.head(x, self._head_state(state), **mode)
        return y, state | {"head": head_state} if jax.tree.leaves(head_state) else state

    def _head_state(self, state: State) -> Any:
        if not jax.tree.leaves(empty := self.head.init_state()):
            return empty
        if "head" not in state:
            raise ValueError(
                f"{check.name(self)}: state must have an entry for a head with a state of its own, "
                f'got {list(state)}; pass state | {{"head": model.head.init_state()}}'
            )
        return state["head"]


def dense_head(
    key: Array, width: int, num_classes: int, implementation: Implementation | None
) -> Dense | None:
    if not _checks.integer("model", "num_classes", num_classes, 0):
        return None
    return Dense.init(key, width, num_classes, implementation=implementation)
