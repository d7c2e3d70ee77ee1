"""The hooks for operators, truth, identity and `match`."""

import operator
from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, eager
from opsmith.frontend import frames
from opsmith.frontend.capture import attributes, calls, lookups, natives, questions, text, times
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.capture.guards import ABSENT, Test
from opsmith.frontend.capture.lookups import overrides
from opsmith.frontend.capture.special_methods import special, truth
from opsmith.frontend.capture.standins import Container, Reading, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, Kind, kind_of
from opsmith.frontend.staging import control
from opsmith.frontend.tracing import callers, identity
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.special_values import Extreme
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, lift

# In the order of the bytecode's arguments.
BINARY = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()
COMPARISONS = "lt le eq ne gt ge".split()
_MIRRORS = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def unary(name: str, thing: Any) -> Any:
    if overrides(thing, f"__{name}__"):
        return special(thing, f"__{name}__")
    return _natively(getattr(operator, f"__{name}__"), *_in_dialect(name, thing))


def _in_dialect(name: str, *operands: Any) -> Sequence[Any]:
    dialect = current().dialect
    return dialect.constants(name, *operands) if dialect else operands


def _natively(function: Any, *operands: Any) -> Any:
    operands = natives.plain_arguments(operands, {}, keeps_objects=True)[0]
    if times.are_traced(operands):
        ufunc = times.UFUNCS.get(function.__name__)
        if (found := times.computed(ufunc, operands)) is not None:
            return found
    is_theirs = any(map(natives.is_opaque, operands))
    if is_theirs and current().procedure:
        return natives.pure(function, operands, {})
    return natives.run(function, operands, {}, may_write=False)


def _defers(a: Any, b: Any) -> bool:
    """Whether `a`, which overrides nothing, leaves an operator to the object `b`."""
    is_array = (isinstance(a, Value) and a.ndim) or isinstance(a, np.ndarray)
    if not is_array or callers.framework() != "numpy":
        return True
    return lookups.class_member(type(b), "__array_ufunc__") is None


def _by_methods(a: Any, name: str, b: Any, mirror: str) -> Any:
    """NotImplemented leaves it to the built-in classes."""
    turns = [(a, name, b)] * overrides(a, name)
    if overrides(b, mirror) and (turns or _defers(a, b)):
        is_first = type(b) is not type(a) and isinstance(b, type(a))
        turns.insert(0 if is_first else 1, (b, mirror, a))
    for own, method, other in turns:
        if (found := special(own, method, other)) is not NotImplemented:
            return found
    return NotImplemented


def _is_unfit(a: Any, b: Any) -> bool:
    """Whether they are Python's number and a container, which NumPy's would take for an array."""
    return any(
        isinstance(x, Value) and x.weak and natives.is_container(y) for x, y in ((a, b), (b, a))
    )


def _unsupported(name: str) -> Exception:
    return eager(TypeError, located(f"`{name}` is not supported between a number and a container"))


def binary(name: str, a: Any, b: Any) -> Any:
    trace = current()
    trace.budget.spend()
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    if name in ("add", "mod") and text.is_text(a) and (name == "mod" or text.is_text(b)):
        return text.formatting(function, (a, b), {})
    if Reading in (type(a), type(b)) and {type(a), type(b)} <= {Reading, int, float}:
        return Reading(frames.on_behalf(function, *(getattr(x, "number", x) for x in (a, b))))
    a, b = _in_dialect(name, a, b)
    if type(a) in SIMPLE and type(b) in SIMPLE:
        return frames.on_behalf(function, a, b)
    if _is_containers(a, b):
        is_first = isinstance(a, Container)
        return (
            calls.call(a.method(f"__{name}__"), b)
            if is_first
            else calls.call(b.method(f"__r{name}__"), a)
        )
    if (found := _by_methods(a, f"__{name}__", b, f"__r{name}__")) is not NotImplemented:
        return found
    if name != "mul" and _is_unfit(a, b):
        raise _unsupported(name)
    sides = natives.is_container(a), natives.is_container(b)
    is_count = any(isinstance(x, int) or (isinstance(x, Value) and x.weak) for x in (a, b))
    if all(sides) or (any(sides) and is_count):  # their items are only moved
        own = (natives.opened(x) if side else x for x, side in zip((a, b), sides, strict=True))
        return _moved(function, *own)
    return _natively(function, a, b)


def _moved(function: Any, a: Any, b: Any) -> Any:
    run = partial(natives.as_it_is, function, (a, b), {})
    items, count = (a, b) if type(a) is list else (b, a)
    if type(items) is list and isinstance(count, Value) and function is operator.mul:
        return FUNCTIONS["repeated"](items, count)
    return FUNCTIONS["made"](list, run) if type(items) is list else run()


def _is_containers(a: Any, b: Any) -> bool:
    """Whether the operator is that of a container in memory, and not NumPy's."""
    if not (isinstance(a, Container) or isinstance(b, Container)):
        return False
    is_numpys = (
        isinstance(x, Value) and bool(x.ndim or not (x.weak or x.type.is_integer)) for x in (a, b)
    )
    return not any(is_numpys)


def update(name: str, a: Any, b: Any) -> Any:
    """`a += b` and its like."""
    function, kind = getattr(operator, f"__i{name}__"), kind_of(type(a))
    if isinstance(a, Encoded) and a.is_array:
        natives.pure(function, (a, b), {})
        return a
    if isinstance(a, Value) and (a.ndim or a.place) and not overrides(b, f"__r{name}__"):
        return natives.run(function, (a, natives.plain(b)), {})
    if isinstance(a, Container):
        return calls.call(a.method(f"__i{name}__"), b)
    if kind is Kind.ARRAY:
        return natives.run(function, (natives.plain(a), natives.plain(b)), {})
    if not (type(a) in SIMPLE or isinstance(a, Value | StandIn) or kind is Kind.CONSTANT):
        if (found := special(a, f"__i{name}__", b)) is not ABSENT and found is not NotImplemented:
            return found
    found = binary(name, a, b)
    return (
        FUNCTIONS["updated_by"](a, found)
        if isinstance(a, Value) and isinstance(found, Value)
        else found
    )


def _has_identity_only(thing: Any) -> bool:
    """Once any `__eq__` of the user's has declined."""
    cls: Any = type(thing)
    if isinstance(thing, Value | StandIn | int | float | str) or natives.is_container(thing):
        return False
    return (
        cls.__eq__ is object.__eq__
        or overrides(thing, "__eq__")
        or (callable(thing) and not kind_of(cls))
    )


def compare(name: str, a: Any, b: Any) -> Any:
    function, (a, b) = getattr(operator, name), _in_dialect(name, a, b)
    for x, other in ((a, b), (b, a)) if name in ("eq", "ne") else ():
        if isinstance(x, Value) and x.may_be_none:
            unset, given = (
                partial(compare, name, None, other),
                partial(compare, name, x.given(), other),
            )
            return control.branch(x.is_none(), unset, given)
    if type(a) in SIMPLE and type(b) in SIMPLE:
        return frames.on_behalf(function, a, b)
    if _is_containers(a, b):
        own, other = (a, b) if isinstance(a, Container) else (b, a)
        name = name if own is a else _MIRRORS[name]
        found = calls.call(own.method("__eq__" if name == "ne" else f"__{name}__"), other)
        return control.negated(found) if name == "ne" else found
    if (found := _by_methods(a, f"__{name}__", b, f"__{_MIRRORS[name]}__")) is not NotImplemented:
        return found
    if name == "ne" and (overrides(a, "__eq__") or overrides(b, "__eq__")):
        return control.negated(compare("eq", a, b))
    if _is_unfit(a, b):
        if name not in ("eq", "ne"):
            raise _unsupported(name)
        return name == "ne"
    if any(isinstance(a, cls) and isinstance(b, cls) for cls in (tuple, list)):
        return _compare_items(name, natives.opened(a), natives.opened(b))
    if name in ("eq", "ne") and type(a) is type(b) is MethodType:
        pairs = ([lookups.field(x, name) for name in ("__func__", "__self__")] for x in (a, b))
        return all(map(identical, *pairs)) == (name == "eq")
    takes_any = any(
        isinstance(x, np.dtype | np.ndarray | callers.SharedDType) or getattr(x, "ndim", 0)
        for x in (a, b)
        if not _has_identity_only(x)
    )
    if name in ("eq", "ne") and any(map(_has_identity_only, (a, b))) and not takes_any:
        return identical(a, b) if name == "eq" else control.negated(identical(a, b))
    return _natively(function, a, b)


def same_item(a: Any, b: Any) -> Any:
    """As a container compares them. Two numbers that are only known later count as two objects."""
    return (a is b and not isinstance(a, Value)) or control.truth(compare("eq", a, b))


def _compare_items(name: str, a: Sequence[Any], b: Sequence[Any], start: int = 0) -> Any:
    if name in ("eq", "ne") and len(a) != len(b):
        return name == "ne"
    for k in range(start, min(len(a), len(b))):
        if (is_same := same_item(a[k], b[k])) is not True:
            differ = (
                (lambda: name == "ne")
                if name in ("eq", "ne")
                else lambda k=k: compare(name, a[k], b[k])
            )
            return control.branch(is_same, partial(_compare_items, name, a, b, k + 1), differ)
    return getattr(operator, name)(len(a), len(b))


def _is_identical_number(x: Value, other: Any) -> Any:
    """Python keeps one object for each bool and each small integer."""
    if x.has_two_types:
        return FUNCTIONS["for_each_type"](lambda x: _is_identical_number(x, other), [x])
    cls = lookups.class_of(x)
    may_be_pythons = cls is float or (x.type.kind == "f" and x.node.op.name == "where")
    if may_be_pythons and lookups.class_of(other) is float:
        raise refusal("a float has no identity here; use `==` or `math.isnan`")
    if cls is not lookups.class_of(other):
        return False
    if not issubclass(cls, int | np.bool_):
        if isinstance(other, Value) and not other.place and x.node is other.node:
            raise refusal("a number has no identity here; use `==`")
        return False
    return control.truth(lift(x) == other)


def _may_be_one(a: Any, b: Any) -> bool:
    """An argument does not show which subclass of its framework's array it is."""
    classes = lookups.class_of(a), lookups.class_of(b)
    if not all(kind_of(cls) is Kind.ARRAY for cls in classes):
        return classes[0] is classes[1]
    ranks = {x.ndim if isinstance(x, Value) else attributes.attribute(x, "ndim") for x in (a, b)}
    return len(ranks) == 1


def _may_be_given(x: Any, other: Any) -> bool:
    """Whether `x` is the result of a call that, in eager code, may have given `other` itself."""
    trace = current()
    reads, is_array = trace.reads, kind_of(type(other)) is Kind.ARRAY
    if trace.foreign and any(x is own for own in trace.foreign.doubtful):
        return is_array and _may_be_one(x, other)
    if reads.is_operand(x) or not (is_array or isinstance(other, Value)):
        return False
    is_compiled_in = is_array and bool(reads.path_of(other))
    if not isinstance(x, Value):
        return is_compiled_in and any(x is own for own in reads.copies()) and _may_be_one(x, other)
    memories = identity.memories(x)
    if is_array:
        return is_compiled_in and any(own.argument for own in memories) and _may_be_one(x, other)
    if x.is_distinct or (x.type, x.ndim) != (other.type, other.ndim):
        return False
    return not {*memories}.isdisjoint(identity.memories(other)) or any(
        reads.are_one(a, b) for a in questions.candidates(x) for b in questions.candidates(other)
    )


def identical(a: Any, b: Any) -> Any:
    for x, other in ((a, b), (b, a)):
        own = x.header if isinstance(x, Container) else x.held if isinstance(x, Encoded) else x
        if other is None and own is not None:
            return own.is_none() if isinstance(own, Value) and own.may_be_none else False
    if a is b:
        return True
    if isinstance(a, Container) and isinstance(b, Container):
        raise NeedsProcedure(located("which container this is depends on the path that is taken"))
    reads = current().reads
    for x, other in ((a, b), (b, a)):
        if isinstance(x, callers.SharedDType):
            return x.is_one_with(other)
        if isinstance(x, Value) and not (x.ndim or x.place):
            return _is_identical_number(x, other)
    if isinstance(a, Value) and isinstance(b, Value) and (a.type, a.ndim) == (b.type, b.ndim):
        for memory in (x.place.memory for x in (a, b) if x.place):
            if memory.is_choice or (memory.buffer and memory.buffer.sources is not None):
                raise NeedsProcedure(
                    located("which array this is depends on the path that is taken")
                )
    if _may_be_given(a, b) or _may_be_given(b, a):
        raise refusal(
            "one of these arrays comes from a call that may or may not give its own argument, so "
            "`is` has no answer here. Make a copy in any case, or pass the answer in"
        )
    first, second = reads.origin(a), reads.origin(b)
    if not (first and second and _may_be_one(a, b)):
        return False
    if reads.is_operand(a) or reads.is_operand(b):
        return reads.are_one(first, second)
    if first != second and (first.parent or second.parent):
        reads.guard(
            *((first, Test.NO_ALIAS, second) if first.parent else (second, Test.NO_ALIAS, first))
        )
    return first == second


def subject(thing: Any) -> Any:
    """For a pattern of a sequence or a mapping, which Python matches without our hooks."""
    if overrides(thing, "__getitem__") or overrides(thing, "get"):
        raise refusal(f"`match` cannot take a {type(thing).__name__} apart here; use `if`")
    if isinstance(thing, Extreme):
        return tuple(thing)
    return natives.opened(thing) if natives.is_container(thing) else thing


def match_class(count: int, thing: Any, cls: Any, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """The attributes that a class's pattern goes on to match, or None."""
    if not truth(calls.call(isinstance, thing, cls)):
        return None
    positional = lookups.class_member(cls, "__match_args__") if count else ()
    is_whole = positional is ABSENT and issubclass(cls, _SELF_MATCHING)
    positional = () if positional is ABSENT else positional
    if count > len(positional) + is_whole:
        raise eager(TypeError, located(f"{cls.__name__}() takes fewer positional patterns"))
    found = [calls.call(getattr, thing, name, ABSENT) for name in (*positional[:count], *names)]
    return None if any(x is ABSENT for x in found) else (*[thing] * is_whole, *found)
