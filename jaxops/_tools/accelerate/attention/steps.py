"""Reading single steps on attention's scores and weights."""

from collections.abc import Callable, Collection

from jaxops._core.dtypes import is_float
from jaxops._tools.accelerate.attention.evaluation import evaluated
from jaxops._tools.accelerate.attention.masks import Condition, conditions
from jaxops._tools.accelerate.dataflow import Equation, Value
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import LAYOUT, SplitView, View

ON_WEIGHTS = {*LAYOUT, "convert_element_type", "sharding_constraint", "select_n", "mul", "div"}
ON_SCORES = {*ON_WEIGHTS, "add", "sub", "tanh", "max", "min"}
_MOST_STEPS = 24


def source(
    value: Value, is_wanted: Callable[[Equation], bool], through: Collection[str]
) -> Equation | None:
    """Find the nearest such step on the way here, among arrays of the same size."""
    found = [value]
    for current in found:
        if (equation := current.equation) is None or len(found) > _MOST_STEPS:
            continue
        if is_wanted(equation):
            return equation
        if equation.name in through:
            same = [v for v in equation.inputs if v.aval.size == value.aval.size]
            found += [v for v in same if is_float(v.aval.dtype) and v not in found]
    return None


def follows_a_product(value: Value) -> bool:
    return bool(source(value, lambda equation: equation.name == "dot_general", ON_SCORES))


def unrounded(view: View) -> View:
    view = SplitView.of(view.value, view.labels)
    while (cast := view.operands("convert_element_type")) and is_float(cast[0].value.aval.dtype):
        if view.value.aval.dtype.itemsize < 2 or not is_float(view.value.aval.dtype):
            raise Mismatch(f"it computes in {view.value.aval.dtype}")
        view = cast[0]
    return view


def unsplit(view: View) -> View:
    """Return the view as one that stops at a reshape, so that it can be read as it is."""
    return View(view.value, view.labels)


def where_of(view: View) -> tuple[View, list[Condition], float] | None:
    """Read `where(visible, x, fill)`, with its cases in either order."""
    select = view.made_by("select_n")
    if select is None or select.inputs[0].aval.dtype != bool:
        return None
    which, if_false, if_true = select.inputs
    for x, other, negated in (if_true, if_false, False), (if_false, if_true, True):
        if (fill := number_in(other)) is not None:
            visible = conditions(View.of(which, view.labels), negated)
            return SplitView.of(x, view.labels), visible, fill
    return None


def number_in(value: Value) -> float | None:
    """Return the one number that fills `value`, if the program spells it out."""
    array = evaluated(value, literals_only=True)
    return None if array is None or array.size != 1 else float(array.reshape(()))
