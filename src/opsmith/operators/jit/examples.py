"""A call of a `jit` function as plain data, which a recording stores and a build traces again."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.frontend.capture.reads import calling_with, dtype_of
from opsmith.frontend.capture.versions import IMPERATIVE, History
from opsmith.frontend.registry import framework_of
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.native_tables import enumeration
from opsmith.operators.definition import Definition
from opsmith.operators.jit.calls import JitCall
from opsmith.operators.jit.procedures import ForLibrary, TracedProcedure, trace_procedure
from opsmith.operators.jit.tensors import Tensors

IN_C_ORDER, HAS_ROWS = (enumeration("OperandFlag")[name] for name in ("InCOrder", "HasRows"))
DENSE = IN_C_ORDER | HAS_ROWS


@dataclass(frozen=True)
class Array:
    dtype: DType
    shape: tuple[int, ...]
    layout: int = DENSE
    shares: str = ""  # the first of the arguments that it overlaps, if there are any


@dataclass(frozen=True)
class Number:
    """Only an integer's value can matter to a trace."""

    dtype: DType
    is_pythons: bool = True
    value: int = 1


@dataclass(frozen=True)
class Setting:
    """A value that is compiled in. Its text tells 1 from 1.0 and True."""

    value: Any = field(compare=False)
    text: str

    @classmethod
    def of(cls, value: Any) -> "Setting":
        return cls(value, repr(value))


@dataclass(frozen=True)
class Other:
    """What C cannot pass."""

    kind: str


Argument = Array | Number | Setting | Other
Example = Mapping[str, Argument]  # for each parameter, in order


def _is_setting(thing: Any, depth: int = 1) -> bool:
    if type(thing) is tuple and depth:
        return all(_is_setting(item, 0) for item in thing)
    return thing is None or type(thing) in (bool, int, float, str)


def describe(thing: Any, is_static: bool = False) -> Argument:
    """Anything but an array."""
    is_pythons = type(thing) in (int, float, complex)
    if not is_static and (is_pythons or isinstance(thing, np.generic)):
        if dtype := dtype_of(thing):
            return Number(dtype, is_pythons, int(thing) if dtype.is_integer else 1)
    if _is_setting(thing):
        return Setting.of(thing)
    if isinstance(thing, np.dtype) or (isinstance(thing, type) and issubclass(thing, np.generic)):
        if dtype := dtype_of(np.empty(0, thing)):
            return Setting.of(dtype.numpy)
    return Other(type(thing).__name__)


def example_of(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Example:
    bound = inspect.signature(definition.function).bind(*args, **kwargs)
    bound.apply_defaults()
    example = {name: describe(x, name in definition.static) for name, x in bound.arguments.items()}
    arrays = {
        name: Tensors(definition.name, framework_of(x)).example(x)
        for name, x in bound.arguments.items()
        if isinstance(x, np.ndarray) or framework_of(x)
    }
    arrays = {name: x for name, x in arrays.items() if _core.describe_operands([x])}
    names, key = list(arrays), _core.describe_operands(list(arrays.values())) or b""
    groups = np.frombuffer(key[4 * len(names) :], np.uint16).tolist()
    for k, (name, x) in enumerate(arrays.items()):
        shares = names[groups.index(groups[k])] if groups.count(groups[k]) > 1 else ""
        example[name] = Array(as_dtype(x.dtype), x.shape, key[4 * k + 2] & DENSE, shares)
    return example


def _made_up(example: Example) -> dict[str, Any]:
    """Arguments that have all that the example says. No page of their memory is touched."""

    def room(x: Array) -> tuple[int, ...]:
        if x.layout & IN_C_ORDER or not x.shape:
            return x.shape
        return (*x.shape[:-1], 2 * x.shape[-1] + 1)

    arrays = {name: x for name, x in example.items() if isinstance(x, Array)}
    needed: dict[str, int] = {}
    for name, x in arrays.items():
        size = x.dtype.size * math.prod(room(x))
        needed[x.shares or name] = max(size, needed.get(x.shares or name, 0))
    memories = {name: np.zeros(size, np.uint8) for name, size in needed.items()}

    def made(name: str, x: Argument) -> Any:
        if isinstance(x, Number):
            number = x.dtype.numpy.type(x.value)
            return number.item() if x.is_pythons else number
        if isinstance(x, Setting):
            return x.value
        assert isinstance(x, Array)
        whole = np.ndarray(room(x), x.dtype.numpy, memories[x.shares or name])
        if whole.shape == x.shape:
            return whole
        return whole[..., : x.shape[-1]] if x.layout & HAS_ROWS else whole[..., :-1:2]

    return {name: made(name, x) for name, x in example.items()}


def trace_example(
    definition: Definition, example: Example, framework: str | None, library: ForLibrary
) -> TracedProcedure:
    """The procedure's operands are the example's arrays and numbers, in order."""
    values = _made_up(example)
    parameters = inspect.signature(definition.function).parameters.values()
    keywords = tuple(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)
    static = tuple(name for name, x in example.items() if isinstance(x, Setting))
    call = JitCall(replace(definition, static=static), len(values), keywords)
    tensors = Tensors(definition.name, framework)
    with tensors.unrecorded():
        values |= {name: tensors.result(x) for name, x in values.items() if type(x) is np.ndarray}
        with calling_with(tuple(values.values())):
            rules, history = tensors.rules(), History(IMPERATIVE)
            return trace_procedure(call, history, rules, tensors.array, library)


def without_sizes(example: Example) -> tuple[Argument, ...]:
    """What examples must have in common for one trace to serve them."""

    def kind(x: Argument) -> Argument:
        if isinstance(x, Array):
            return replace(x, shape=(0,) * len(x.shape))
        return replace(x, value=0) if isinstance(x, Number) else x

    return tuple(map(kind, example.values()))


def serves(traced: TracedProcedure, example: Example) -> bool:
    """Whether the guards hold for an example that differs from the traced one only in its sizes."""
    values: dict[sizes.Symbol, sizes.Dim] = {}
    given = (x for x in example.values() if isinstance(x, Array | Number))
    for operand, x in zip(traced.procedure.operands, given, strict=True):
        if isinstance(x, Array):
            values |= zip(operand.shape, x.shape, strict=True)
        elif operand.number:
            values[operand.number] = x.value
    return all(sizes.substitute(guard, values) == 0 for guard in traced.procedure.guards)
