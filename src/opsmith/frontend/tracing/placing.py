"""Gives a traced function's result the memory that eager code's would have: its own, or its
operand's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.functions import traced, traits_of
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.memory import Memory, Place
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_tuple, lift
from opsmith.ir.structural import Reshape


def _in_own_memory(result: Value) -> Value:
    return Value(node := result.node).at(Place(Memory.of(node)), node)


def _without_gradient(whole: Value) -> Value:
    """Even a view of all of a tensor has none under `no_grad`."""
    place, view = (
        whole.placed(),
        whole.through(Reshape(whole.node.shape), current().detached(whole.node)),
    )
    return view.at(Place(place.memory, place.steps, view.placed().lineage), view.seen)


def _view_of(whole: Place, result: Value, when_dense: bool) -> Value:
    """If only the strides can say whether it is a view, it gets memory that is in doubt."""
    if result.place == whole and not (when_dense or records_gradients()):
        result = _without_gradient(result)
    place = result.place
    test: Callable[[], bool] = partial(bool, True)
    if place and place.memory is whole.memory:
        reshapes = any(isinstance(step, Reshape) for step in place.steps[len(whole.steps) :])
        if not (reshapes or when_dense) or place.gaps(when_dense) == 0:
            return Value(result.node).at(place, result.seen)
        test = partial(place.may_be_view, when_dense)
    value = _in_own_memory(result)
    value.is_distinct = result.is_copy
    if result.is_copy:
        return value
    value.placed().memory.may_be(whole.memory, test)
    if place and (place.lineage or place == whole):
        return value.made(How.DENSE if when_dense else How.SAME, result)
    return value


def handed_over(result: Any, viewed: Any = None, when_dense: bool = False) -> Any:
    """A result as a body gets it: in memory of its own, or in that of the tensor that it views.
    With `when_dense`, it is a view only if that needs no strides."""
    if type(result) in (tuple, list):
        return type(result)(handed_over(item, viewed, when_dense) for item in result)
    if not isinstance(result, Value) or result.is_pair or current().elementwise:
        return result
    if result.weak or not (result.ndim or result.is_boxed or callers.framework() == "torch"):
        return Value(result.node, result.weak)
    if whole := getattr(viewed, "place", None):
        return _view_of(whole, result, when_dense)
    value = _in_own_memory(result)
    value.is_distinct = True
    return value


@traced()
def placed_result(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """By the traits of the function that gave it."""
    if isinstance(result, Value) and result.is_new:
        result.is_new = False
        return result
    kept = kwargs.get("copy") is False and result.type == lift(args[0]).type
    if kept and name == "astype":
        return args[0]
    traits = traits_of(name)
    for x in as_tuple(result) if current().procedure else ():
        if traits.gives_arrays or (traits.keeps_arrays and x.place):
            x.is_boxed = True
    views = slice(1) if kept else traits.views
    viewed = args[views] if views and not kwargs.get("copy") else ()
    if len(viewed) > 1:
        return tuple(map(handed_over, result, viewed))
    return handed_over(result, viewed[0] if viewed else None, traits.needs_dense)
