"""What a batch norm may be given in place of its running statistics."""

import abc
import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jaxops._ops.normalization.running_stats import RunningStats


class StandIn(abc.ABC):
    """A state that takes over its norm's call, and keeps it from being fused with anything."""

    @abc.abstractmethod
    def batch_norm(self, x: Any, scale: Any, bias: Any, **options: Any) -> tuple[Any, Any]: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MissingStats(StandIn):
    """The first state of a pretrained norm: NaNs, which `load` replaces with statistics."""

    mean: Any
    var: Any

    def batch_norm(self, x: Any, scale: Any, bias: Any, **options: Any) -> NoReturn:
        raise self.refusal("BatchNorm")

    @staticmethod
    def refusal(op: str) -> ValueError:
        return ValueError(
            f"{op}: a pretrained norm needs the statistics that were loaded with it, which "
            "init_state() cannot know; keep them with "
            "nn.carry_state(model, (backbone, state)), or start anew with "
            "nn.carry_state(model, fresh=True)"
        )


def is_missing(node: Any) -> bool:
    return isinstance(node, MissingStats)


def started_anew(state: Any) -> Any:
    """Put mean 0 and variance 1 wherever statistics are missing."""

    def fresh(node: Any) -> Any:
        shape, dtype = node.var.shape, node.var.dtype
        return RunningStats(*jax.device_put((np.zeros(shape, dtype), np.ones(shape, dtype))))

    return jax.tree.map(lambda n: fresh(n) if is_missing(n) else n, state, is_leaf=is_missing)
