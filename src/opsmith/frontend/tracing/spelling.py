"""What a method or an operator means in the user's own code, which depends on its framework."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsmith.errors import (
    TraceError,
)
from opsmith.frontend.registry import (
    AUTOCASTS,
    METHODS,
    TENSOR_FRAMEWORKS,
    is_installed,
)
from opsmith.frontend.tracing import callers, identity
from opsmith.frontend.tracing.functions import FUNCTIONS, traced, traits_of
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, apply, lift, values_in

_TORCH_KEYWORDS = frozenset(
    ("dim", "keepdim", "unbiased", "start_dim", "end_dim", "dim1", "dim2", "descending")
)
_DIVISIONS = ("divide", "floor_divide", "remainder", "divmod", "pow")


def _gives_self(name: str, x: Any, *others: Any) -> bool:
    return not others and bool(x.place) and traits_of(name).gives_self(x, callers.framework())


def _are_numpys(things: Sequence[Any]) -> bool:
    """Whether they are arrays that NumPy has made, in a body that is called with tensors."""
    arrays = [x for x in values_in(things) if x.place]
    is_beside_tensors = callers.framework() in TENSOR_FRAMEWORKS and not current().foreign
    return is_beside_tensors and bool(arrays) and all(x.placed().memory.is_numpys for x in arrays)


def _by_numpys_rules(run: Callable[[], Any]) -> Any:
    trace = current()
    with trace.setting(promotion=NUMPY, ambient=trace.ambient._replace(framework="numpy")):
        result = run()
    for x in values_in([result]):
        if x.place:
            x.place.memory.is_numpys = True
    return result


@traced()
def spelled(spelling: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The user's own call, whose meaning may depend on its caller and on a `try` round it."""
    if _are_numpys(args):
        return _by_numpys_rules(lambda: spelled(spelling, name, args, kwargs))
    trace = current()
    trace.labelling.spellings.append(
        (spelling, tuple(x.last_node for x in args if isinstance(x, Value)))
    )
    caught = {name for frame in trace.handlers() for name in frame.f_code.co_names}
    unseen = {"FloatingPointError", "RuntimeWarning"}
    if trace.elementwise and name in _DIVISIONS:  # Python's floats raise, and NumPy's do not
        unseen |= {"ZeroDivisionError", "ArithmeticError"}
    for kind in caught & unseen:
        raise TraceError(located(f"a kernel raises no {kind} here; test the operands with `if`"))
    if callers.framework() == "torch" and "torch" in sys.modules:
        args = AUTOCASTS["torch"](name, args)
    if trace.dialect:
        result = trace.dialect.called(name, args, lambda own: apply(name, *own, **kwargs))
    else:
        result = apply(name, *args, **kwargs)
    return identity.settled(name, args, result)


@traced()
def spelled_view(x: Value, /, *args: Any, **kwargs: Any) -> Any:
    """`x.view` of NumPy's array. In a graph, it also takes sizes, as PyTorch's does."""
    if not (args or kwargs):
        return spelled(".index", "getitem", (x, ...), {}) if x.place else x
    is_dtype = kwargs or isinstance(args[0], type | str | np.dtype)
    if is_dtype or current().is_exact or not is_installed("torch"):
        raise TraceError(located("an array cannot be viewed as another dtype here"))
    return METHODS["torch"].call("view", (x, *args), kwargs)


def _is_torchs(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a method's arguments are PyTorch's, and not NumPy's."""
    if not _TORCH_KEYWORDS.isdisjoint(kwargs) or (name == "flatten" and args):
        return not (args and isinstance(args[0], str))
    has_flag = bool(args) and isinstance(args[-1], bool) and name != "clip"
    is_own = name in ("flatten", "sort_in_place", "repeat", "nonzero", "conj")
    is_own |= name in ("min", "max") and any(isinstance(x, Value) and not x.weak for x in args)
    return callers.framework() == "torch" and (
        is_own or (not kwargs and (has_flag or name == "squeeze"))
    )


@traced()
def spelled_method(name: str, x: Value, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _are_numpys((x, *args)) and _TORCH_KEYWORDS.isdisjoint(kwargs):
        return _by_numpys_rules(lambda: spelled_method(name, x, args, kwargs))
    if _gives_self(name, x, *args, *kwargs):
        return x
    if _is_torchs(name, args, kwargs):
        return METHODS["torch"].call(name.removesuffix("_in_place"), (x, *args), kwargs)
    is_tensor = callers.framework() in TENSOR_FRAMEWORKS
    is_plain = kwargs.keys().isdisjoint(("ddof", "correction"))
    if is_tensor and name in ("var", "std") and is_plain:
        kwargs["correction"] = 1
    if callers.framework() == "torch" and name in ("min", "max") and (args or "axis" in kwargs):
        return FUNCTIONS["values_and_indices"](name, x, *args, **kwargs)
    has_axis = bool(args) or "axis" in kwargs
    spelling = f".{name}{'' if is_plain else ' with ddof'}{'' if has_axis else '()'}"
    return spelled(spelling, name, (x, *args), kwargs)


@traced()
def spelled_operator(name: str, operands: Sequence[Any]) -> Any:
    if name == "multiply" and any(isinstance(x, list | tuple | str) for x in operands):
        if any(isinstance(x, Value) and x.type.is_integer and not x.has_dims for x in operands):
            return NotImplemented  # `[0] * n` repeats the list
    if _gives_self(name, *operands):
        return operands[0]
    if len(operands) > 2:
        raise TraceError(located("for a modulus, call `pow` by its name"))
    return operated(name, *operands)


def operated(name: str, *operands: Any) -> Any:
    """One of Python's operators, in the user's code."""
    if any(isinstance(x, Value) and x.has_two_types for x in operands):
        return FUNCTIONS["operated_on_either"](name, operands)
    values = list(map(lift, operands))
    if dialect := current().dialect:
        return dialect.operated(name, values)
    if all(value.weak for value in values):
        return FUNCTIONS["python_operator"](name, *values)
    result = spelled(f".{name}", name, values, {})
    return FUNCTIONS["with_origin"](name, values, result) if current().eager.origins else result
