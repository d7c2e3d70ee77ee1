"""Matches an operator of a schema file with its body, and traces that body."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any

from opsmith.errors import ArgumentError, InvalidValueError, suggestion
from opsmith.frontend.array.views import in_c_order
from opsmith.frontend.capture import callables
from opsmith.frontend.frames import is_ours
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.primitive_calls import promoted
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift, values_in
from opsmith.ir import dtypes
from opsmith.ir.native import Header, NativeCall
from opsmith.ir.primitives import Rule
from opsmith.library.sources import Body
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.operator import Operator, engine_of
from opsmith.operators.ufuncs.ufunc import Ufunc
from opsmith.schema.catalog import Group
from opsmith.schema.entries import GPU_LOOPS, InnerLoop
from opsmith.schema.model import Argument


class MissingBody(InvalidValueError):
    """An operator that has no body which fits its schema."""


@dataclass(frozen=True)
class PythonBody:
    function: Callable[..., Any]
    arguments: Sequence[Argument]
    parameters: tuple[str, ...]  # that take the schema's arguments, in its order
    elementwise: bool
    fixes_numbers: bool = False  # it needs their values, so each is compiled in

    @classmethod
    def matching(
        cls,
        name: str,
        function: Any,
        arguments: Sequence[Argument],
        elementwise: bool,
        options: Sequence[Argument] = (),
    ) -> "PythonBody":
        """An argument goes to the parameter of its name, or else to the one in its position. A body
        with `**options` also gets a factory's, and there what says where a result lies."""
        try:
            signature = inspect.signature(function)
        except ValueError:
            raise MissingBody(f"{name} has no signature; wrap it in a function") from None
        is_open = not isinstance(function, Operator) and any(
            p.kind is p.VAR_KEYWORD for p in signature.parameters.values()
        )
        arguments = (*arguments, *options) if is_open else arguments
        wanted = [argument.name or "" for argument in arguments]
        by_name = (*(option.name for option in options), "memory_format", "non_blocking") * is_open
        own = [
            n
            for n, p in signature.parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        spare = (parameter for parameter in own if parameter not in wanted)
        chosen = tuple(n if n in (*own, *by_name) else next(spare, "") for n in wanted)
        unfilled = [n for n in spare if signature.parameters[n].default is inspect.Parameter.empty]
        if "" in chosen or unfilled:
            raise MissingBody(
                f"its body {name}({', '.join(own)}) must take ({', '.join(wanted)}), and return "
                "what it would write"
            )
        return cls(function, arguments, chosen, elementwise or isinstance(function, Ufunc))

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def is_users(self) -> bool:
        own = self.function
        return engine_of(own).definition.is_users if isinstance(own, Operator) else not is_ours(own)

    @property
    def is_plain(self) -> bool:
        """Whether a trace can simply call it: it is built in, and is written for whole tensors."""
        return not (self.elementwise or isinstance(self.function, Operator)) and is_ours(
            self.function
        )

    def __call__(self, values: Sequence[Any]) -> Any:
        function, given = self.function, dict(zip(self.parameters, values, strict=True))
        bound = self._signature.bind_partial()
        bound.arguments.update((n, given.pop(n)) for n in self._signature.parameters if n in given)
        if not isinstance(function, Operator):
            return callables.outermost(function, *bound.args, **bound.kwargs, **given)
        engine: GraphEngine = engine_of(function)
        result = engine.functional.inline(*engine.definition.bind(bound.args, bound.kwargs))
        mutates = engine.definition.mutates
        if not mutates or not isinstance(result, tuple):
            return result
        new = dict(zip(mutates, result, strict=False))
        return (*result[len(mutates) :], *(new[name] for name in self.parameters if name in new))


Choices = dict[dtypes.DType, PythonBody | NativeCall]


@dataclass(frozen=True)
class LoopBody:
    """An inner loop: every argument is converted to the tensors' common dtype."""

    name: str
    arguments: Sequence[Argument]
    on_cpu: Choices
    on_gpu: Choices
    elementwise: bool = True

    is_plain = fixes_numbers = False

    @property
    def is_users(self) -> bool:
        bodies = (*self.on_cpu.values(), *self.on_gpu.values())
        return any(isinstance(x, PythonBody) and x.is_users for x in bodies)

    def __call__(self, values: Sequence[Any]) -> Value:
        tensors = [v for v, a in zip(values, self.arguments, strict=True) if a.type.has_tensors]
        first = promoted(Rule.COMMON, *tensors)[0]
        dtype = current().promotion.default(first.type) if first.weak else first.type
        choices = self.on_gpu if current().on_gpu else self.on_cpu
        if dtype not in choices:
            allowed = ", ".join(t.name for t in dtypes.ALL if t in choices) or "none"
            raise ArgumentError(f"{self.name}: the tensors are {dtype}; allowed dtypes: {allowed}")
        if dtype.kind != "c" and any(lift(value).type.kind == "c" for value in values):
            raise ArgumentError(f"{self.name}: a complex number cannot be converted to {dtype}")
        nodes = tuple(convert(lift(value), dtype) for value in values)
        body = choices[dtype]
        if isinstance(body, NativeCall):
            return Value(current().emit(body, nodes, dtype))
        return Value(convert(lift(body(list(map(Value, nodes)))), dtype))


def _copying(view: Callable[..., Any]) -> Callable[..., Any]:
    """A view's copy is in C order."""

    @wraps(view)
    def copy(*args: Any, **kwargs: Any) -> Any:
        result = view(*args, **kwargs)
        for x in values_in([result]):
            in_c_order(x)
        return result

    return copy


def _names(group: Group) -> Iterator[str]:
    """Of the functions that could be its body, the most particular first."""
    entries = group.variants.values()
    names = [group.lead.schema.name, *(entry.schema.name for entry in entries)]
    yield from (f"{name.operator}_{name.overload}" for name in names if name.overload)
    yield from (name.operator for name in names)
    if group.has_tag("view_copy"):
        yield names[0].operator.removesuffix("_copy")
    yield from (k.name.rpartition(":")[2] for e in entries for k in e.kernels if k.tensors is None)


def _loop_body(
    group: Group, loops: Mapping[str, InnerLoop], bodies: Mapping[str, Body]
) -> LoopBody:
    arguments = group.signature.arguments
    blank = NativeCall(group.label, tuple(k for k, a in enumerate(arguments) if a.type.has_tensors))
    on_cpu, on_gpu = Choices(), Choices()
    for key in (
        key
        for key in ("Generic", "ScalarOnly", "CPUScalar", "CPUVector", *GPU_LOOPS)
        if key in loops
    ):
        name = loops[key].function
        if (found := bodies.get(name)) is None:
            raise MissingBody(
                f"no source defines {name}, its {key} loop.{suggestion(name, bodies)}"
            )
        if key in GPU_LOOPS and not isinstance(found, Header):
            raise MissingBody(f"its {key} loop, {name}, must be a C++ functor")
        own = (
            None if isinstance(found, Header) else PythonBody.matching(name, found, arguments, True)
        )
        for dtype in loops[key].dtypes:  # a later key takes precedence
            if key not in GPU_LOOPS:
                vectorised = key in ("Generic", "CPUVector")
                on_cpu[dtype] = own or replace(blank, on_cpu=(found, name, vectorised))  # type: ignore[arg-type]
            if not key.startswith("CPU"):
                known = getattr(on_gpu.get(dtype), "on_gpu", ())
                on_gpu[dtype] = own or replace(blank, on_gpu=(*known, (key, (found, name))))  # type: ignore[arg-type]
    for dtype, call in on_gpu.items():  # a function that both share takes the same type on both
        if isinstance(call, NativeCall):
            on_gpu[dtype] = replace(call, on_cpu=getattr(on_cpu.get(dtype), "on_cpu", None))
    return LoopBody(group.label, arguments, on_cpu, on_gpu)


def find_body(
    group: Group, overloads: Sequence[Group], bodies: Mapping[str, Body]
) -> PythonBody | LoopBody:
    """`overloads` are the operators that share its name."""
    is_view = any(entry.schema.is_view for entry in group.variants.values())
    if is_view and not is_ours(bodies.get(group.signature.name.operator)):
        raise MissingBody("it is a view, and a kernel cannot return one")
    if group.loops:
        return _loop_body(group, group.loops, bodies)
    arguments = group.signature.arguments
    if any(a.type.has_tensors and sum(w != "?" for w in a.type.wrappers) > 1 for a in arguments):
        raise MissingBody("lists of lists of tensors are not supported")
    for name in _names(group):
        if callable(found := bodies.get(name)):
            found = _copying(found) if group.has_tag("view_copy") else found
            return PythonBody.matching(
                name, found, arguments, group.has_tag("pointwise"), group.options
            )
    for other in overloads:  # `add.Scalar` is `add.Tensor` with a number for a tensor
        if other.loops and [a.name for a in other.signature.arguments] == [
            a.name for a in arguments
        ]:
            return _loop_body(other, other.loops, bodies)
    root = group.signature.name.operator
    if root in bodies:
        raise MissingBody(f"a C++ body needs a line like `ufunc_inner_loop: {root} (Floating)`")
    raise MissingBody(f"no source defines a function {root}.{suggestion(root, bodies)}")
