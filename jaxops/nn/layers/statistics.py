"""What a batch norm may be given in place of its running statistics."""

import abc
import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from jaxops._ops.normalization.running_stats import RunningStats


class StandIn(abc.ABC):
    """A state that takes over its norm's call, and keeps it from being fused with anything."""

    @abc.abstractmethod
    def batch_norm(self, x: Any, scale: Any, bias: Any, **options: Any) -> tuple[Any, Any]: ...


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a norm's weights came from. All compare equal, so a model's structure is the same."""

    is_pretrained: bool = dataclasses.field(default=False, compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class MissingStats(StandIn):
    """The first state of a loaded norm: NaNs, which become `RunningStats` once filled in."""

    mean: Any
    var: Any

    def batch_norm(self, x: Any, scale: Any, bias: Any, **options: Any) -> NoReturn:
        raise self.refusal("BatchNorm")

    @staticmethod
    def refusal(op: str) -> ValueError:
        return ValueError(
            f"{op}: a pretrained norm needs the statistics that were loaded with it, which "
            "init_state() cannot know. That goes for a checkpoint's norms too; keep them with "
            "nn.carry_state(model, (backbone, state)), or start anew with "
            "nn.carry_state(model, fresh=True)"
        )

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return [(GetAttrKey("mean"), self.mean), (GetAttrKey("var"), self.var)], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Any:
        """This lets a first state be the template into which a checkpoint is read."""
        mean, var = leaves
        is_known = isinstance(var, np.ndarray | jax.Array) and not isinstance(var, jax.core.Tracer)
        return (RunningStats if is_known and not np.isnan(var).all() else cls)(mean, var)


def is_missing(node: Any) -> bool:
    return isinstance(node, MissingStats)


def started_anew(state: Any) -> Any:
    """Put mean 0 and variance 1 wherever statistics are missing."""

    def fresh(node: Any) -> Any:
        shape, dtype = node.var.shape, node.var.dtype
        return RunningStats(*jax.device_put((np.zeros(shape, dtype), np.ones(shape, dtype))))

    return jax.tree.map(lambda n: fresh(n) if is_missing(n) else n, state, is_leaf=is_missing)
