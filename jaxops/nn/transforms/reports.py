"""What `for_inference` says it did."""

import collections
import dataclasses

from jaxops._core.tensor_files import listed

PRODUCTS, WEIGHTS, FLOATS = "int8 products", "int8 weights", "floats"
FOLDED, UNFOLDED = "folded", "not folded"


@dataclasses.dataclass(frozen=True)
class InferenceReport:
    """What each batch norm, convolution and dense layer became. Layers go by their paths.

    Attributes:
        forms: "folded" or "not folded" for a norm, and otherwise "int8 products", "int8 weights"
            or "floats".
        reasons: Why a norm was not folded, and with `int8=True` why a layer stayed in floats.

    >>> print(jaxops.nn.InferenceReport({"a": "folded", "b": "not folded"}, {"b": "left out"}))
    folded: 1; not folded: 1
    b: left out
    """

    forms: dict[str, str]
    reasons: dict[str, str]

    def __str__(self) -> str:
        counts = collections.Counter(self.forms.values())
        totals = "; ".join(f"{form}: {count}" for form, count in sorted(counts.items()))
        return "\n".join([totals, *by_reason(self.reasons)])


@dataclasses.dataclass(frozen=True)
class Int8Report(InferenceReport):
    """An `InferenceReport` with what `for_inference` measured on the examples.

    An error is the norm of the change in the model's result over the norm of that result. It is the
    largest such ratio if there are several results, or output channels with scales of their own.

    Attributes:
        error: That of the model that was returned, with its int8 products.
        by_layer: For each layer that was tried, the error with only that one in its fastest form,
            worst first.

    >>> print(jaxops.nn.Int8Report({"head": "int8 products"}, {}, 0.004, {"head": 0.004}))
    int8 error: 0.4%; worst layers alone: head 0.4%
    int8 products: 1
    """

    error: float
    by_layer: dict[str, float]

    @property
    def in_floats(self) -> list[str]:
        """The convolutions and dense layers that stayed in floats."""
        return [path for path, form in self.forms.items() if form == FLOATS]

    def __str__(self) -> str:
        worst = [f"{path or 'model'} {error:.1%}" for path, error in self.by_layer.items()][:3]
        return (
            f"int8 error: {self.error:.1%}; worst layers alone: {', '.join(worst) or 'none'}\n"
            f"{super().__str__()}"
        )


def by_reason(reasons: dict[str, str]) -> list[str]:
    """Return a line for each reason, with the layers that it applies to."""
    paths = collections.defaultdict(list)
    for path, reason in reasons.items():
        paths[reason].append(path or "model")
    return [f"{listed(paths[reason])}: {reason}" for reason in paths]
