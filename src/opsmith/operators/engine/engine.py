"""What runs an operator: its definition, its traces, and how a call is put in order."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import numpy as np

from opsmith import _core
from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.cuda.devices import Device
from opsmith.backends.protocol import Backend, Compiled, Program
from opsmith.errors import ArgumentError, Unfinished, finish, is_refusal, own_errors
from opsmith.frontend.array.writes import overwrite
from opsmith.frontend.capture.locks import holding
from opsmith.frontend.capture.raising import unfinished
from opsmith.frontend.capture.reads import calling_with
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.versions import Captures, Outgrown
from opsmith.frontend.registry import (
    ADAPTERS,
    SNAPSHOTS,
    TENSOR_FRAMEWORKS,
    TRACKERS,
    framework_of,
    is_on_gpu,
)
from opsmith.frontend.tracing.body import prepare
from opsmith.frontend.tracing.promotion import ANY_TORCH_CALL, NUMPY, TORCH, Promotion
from opsmith.frontend.tracing.trace import Frozen, is_tracing, located
from opsmith.frontend.tracing.value import as_tuple, has_values, tuple_like
from opsmith.ir.dtypes import BOOL, COMPLEX64, FLOAT32, INT64, DType, as_dtype
from opsmith.ir.graph import Graph
from opsmith.operators.definition import Definition
from opsmith.operators.engine.arguments import (
    Argument,
    Operand,
    Static,
    decode,
    describe_scalar,
    describe_tensor,
    is_number,
    on_host,
    plain_number,
    specialises,
)
from opsmith.operators.engine.outputs import copy_to, write_outputs
from opsmith.operators.engine.stored_calls import StoredCalls
from opsmith.operators.engine.tracer import Traced, Tracer
from opsmith.operators.observers import Given, ObservedCall, Role, keyword_role
from opsmith.operators.schemas import schemas_of
from opsmith.schema.model import Schema

T = TypeVar("T")
_PLAIN = frozenset((int, float, bool, str, type(None)))
_RETRIED = Outgrown, Unfinished


def overrides_numpy(thing: Any) -> bool:
    """Whether NumPy's ufuncs treat it as more than its data, as they do a Series or a subclass."""
    return type(thing) is not np.ndarray and hasattr(type(thing), "__array_ufunc__")


def is_symbolic(thing: Any) -> bool:
    """Whether it is a number that PyTorch is tracing."""
    return type(thing).__name__ in ("SymInt", "SymFloat")


def _is_inside_a_body(tensors: list[Any], keywords: dict[str, Any]) -> bool:
    """There, a call on Python numbers alone is traced too."""
    values = [*tensors, *keywords.values()]
    return has_values(values) or (is_tracing() and all(map(is_number, tensors)))


def _homes(things: Iterable[Any]) -> set[tuple[str | None, bool]]:
    """The framework of each array, and whether it is on a GPU."""
    return {
        (framework_of(x), is_on_gpu(x))
        for x in things
        if framework_of(x) or isinstance(x, np.ndarray)
    }


class Engine(_core.Dispatcher, Frozen):
    """The native base class takes the calls that it can, and asks `specialise` for their code.

    One of a user's body passes each call to a version: an engine for the present state of what the
    body captures, which takes the captured arrays as further tensors.
    """

    options: tuple[str, ...] = ("out",)  # keywords that a call may have besides the body's

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        self.definition = d = definition
        self.captures = captures or Captures()
        self.promotion = d.promotion or NUMPY
        self.tracer = Tracer(d, self.promotion, self.captures)
        self.operator: Any = None  # that users hold it by
        self.origin = self  # among whose others it is
        self.backwards: dict[Any, Engine] = {}
        self._others: dict[Promotion, Self] = {}
        self.root = self  # that it is a version or a form of
        self.versions: list[Self] | None = [] if d.is_users and not captures else None
        form = len(d.tensors), d.keywords, d.defaults, d.static, d.mutated, not d.elementwise
        self.configure(
            *form, self.captures.guards.native, self.captures.makers, self.versions, _RETRIED
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.root.operator and self.definition is self.root.definition:  # it may go by its name
            return _core.dispatcher_of, (self.root.operator,)
        return type(self), (self.definition,)

    @functools.cached_property
    def stored(self) -> StoredCalls:
        return StoredCalls(self.definition, self.promotion, self.captures)

    @functools.cached_property
    def functional(self) -> Self:
        d = self.definition
        return self.like(replace(d, name=d.twin_name, mutates=())) if d.mutates else self

    def like(self, definition: Definition, captures: Captures | None = None) -> Self:
        """An engine of the same kind, for a changed definition."""
        kind: Any = type(self)
        other: Self = kind(definition, captures or self.captures)
        other.root = self.root
        return other

    def under(self, version: Captures) -> Self:
        if version is self.captures:
            return self
        if (found := version.engines.get(self)) is None:
            d = (
                self.definition
                if version.operands is None
                else self.definition.taking(version.operands)
            )
            found = version.engines.setdefault(self, self.like(d, version))
        return cast(Self, found)

    def current(self) -> Self:
        """The version that has the present values of all that the body captures compiled in."""
        if not self.definition.is_users:
            return self
        version, _ = self.captures.history.find(False)
        if is_tracing():
            prepare(current()).reads.relied.append(version)
        return self.under(version)

    def in_version(
        self, tensors: list[Any], options: dict[str, Any], run: Callable[[Self, list[Any]], T]
    ) -> T:
        """`run` gets the version for a call, and that one's tensors."""
        if self.versions is None:
            return run(self, tensors)
        history, homes = self.captures.history, _homes(tensors)
        is_watched = any(
            SNAPSHOTS[x].is_watched(tensors) for x, _ in homes if x in TENSOR_FRAMEWORKS
        )
        is_foreign = any(overrides_numpy(x) and not framework_of(x) for x in tensors)
        while not (is_watched or is_foreign or is_tracing() or "dtype" in options):
            version, captured = history.find(True, arguments := tuple(tensors))
            self.versions[:] = (self.under(x) for x in history.versions[True] if not x.locks)
            if not _homes(captured) <= (homes or {(None, False)}):
                break
            with suppress(Outgrown), calling_with(arguments), holding(version.locks):
                operands = version.guards.check(arguments) if version.locks else captured
                if operands is not None:
                    return run(self.under(version), [*tensors, *operands])
        return run(self.current(), tensors)

    @abstractmethod
    def in_python(self, tensors: list[Any], keywords: dict[str, Any]) -> None:
        """Runs the body itself on a call that has failed, for the values in its error."""

    @property
    def as_function(self) -> Any:
        """The `FunctionEngine` of the same calls. It has a program for each rank."""
        return self

    @functools.cached_property
    def traced_for_gpu(self) -> Self:
        return self.like(self.definition.unrecorded(on_gpu=True))

    @property
    def on_gpu(self) -> Any:
        """The `FunctionEngine` that its calls on a GPU are traced by."""
        return self.as_function.traced_for_gpu

    @functools.cached_property
    def schemas(self) -> list[Schema]:
        return schemas_of(self.definition, *self.current()._outline())  # noqa: SLF001

    @abstractmethod
    def _outline(self) -> tuple[int, bool]:
        """How many results the body has, and whether the first has the first tensor's shape."""

    def _guessed_dtypes(self) -> tuple[DType, ...]:
        return self.definition.dtypes or (FLOAT32, INT64, BOOL, COMPLEX64)

    @abstractmethod
    def source(self, on_gpu: bool, dtype: Any, keywords: dict[str, Any]) -> str: ...

    @abstractmethod
    def show(self, stage: str, dtype: Any) -> str:
        """The "graph" or the "kernels", as text."""

    def _sample_dtype(self, dtype: Any) -> DType:
        allowed = self.definition.dtypes or (FLOAT32,)
        return (
            as_dtype(dtype) if dtype is not None else FLOAT32 if FLOAT32 in allowed else allowed[0]
        )

    def _sample_keywords(self, keywords: dict[str, Any]) -> tuple[Argument, ...]:
        """The keywords of an imagined call. A run-time one that has no value counts as a float."""
        definition = self.definition
        required = {name: 0.0 for name in definition.keywords if name not in definition.static}
        _, keywords = definition.bind(definition.tensors, required | definition.defaults | keywords)
        return tuple(
            Static(v) if self.is_static(k, v) else describe_scalar(v) for k, v in keywords.items()
        )

    @abstractmethod
    def inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        """Adds a call to the body that is being traced."""

    @abstractmethod
    def run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        """Runs a call that the native core did not take as it came. Never mutates."""

    @abstractmethod
    def program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program: ...

    def operands(self, tensors: list[Any], keywords: dict[str, Any]) -> list[Any]:
        values = zip((*tensors, *keywords.values()), self.described(tensors, keywords), strict=True)
        return [value for value, argument in values if isinstance(argument, Operand)]

    def traced_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Traced:
        shapes = [tuple(getattr(x, "shape", ())) for x in self.operands(tensors, keywords)]
        return self.tracer.traced(self.described(tensors, keywords), shapes)

    def graph_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Graph:
        return self.traced_for(tensors, keywords).graph

    def described(self, tensors: list[Any], keywords: dict[str, Any]) -> tuple[Argument, ...]:
        return (*map(describe_tensor, tensors), *self._sample_keywords(keywords))

    def following(self, promotion: Promotion) -> Self:
        """This operator as a caller with these rules sees it."""
        own = self.definition.promotion
        if own is ANY_TORCH_CALL and self.origin is not self and promotion is not NUMPY:
            return cast(Self, self.origin).following(promotion)
        if own:  # of its caller's state, an `aten::` operator takes only the default dtype
            promotion = promotion.as_torch() if own is TORCH else own
        elif promotion is TORCH:
            promotion = ANY_TORCH_CALL
        if promotion is self.promotion:
            return self
        if promotion not in self._others:
            other = self.like(replace(self.definition, promotion=promotion))
            other.origin = self
            self._others.setdefault(promotion, other)
        return self._others[promotion]

    def for_each_caller(self) -> list[Self]:
        """This operator under each set of rules that it has met."""
        return [self, *(x for own in self._others.values() for x in own.for_each_caller())]

    def for_caller(self, tensors: Sequence[Any]) -> Self:
        name = next(filter(None, map(framework_of, tensors)), None)
        if name not in TENSOR_FRAMEWORKS:
            return self
        return self.following(ADAPTERS[name].rules_for(tensors))

    def specialise(
        self,
        codes: bytes,
        statics: list[Any],
        shapes: Any,
        promotion: Promotion | None,
        device: Device | None,
    ) -> Compiled:
        """The code for a call that the native core describes. If the body changes objects and
        then fails, only Python can leave them as they should be."""
        try:
            found = self._code(codes, statics, shapes, promotion, device)
        except Exception as error:
            if not self.captures.has_changes or is_refusal(error):
                raise
            raise unfinished(error) from error.__cause__
        return replace(found, unfinish=unfinished) if self.captures.has_changes else found

    def _code(
        self,
        codes: bytes,
        statics: list[Any],
        shapes: Any,
        promotion: Promotion | None,
        device: Device | None,
    ) -> Compiled:
        own, count = (
            self.following(promotion) if promotion else self,
            len(self.definition.signature.parameters),
        )
        arguments, outs = decode(codes, statics, count)
        if device is None:
            return own.compiled(arguments, shapes, outs)
        twin = own.on_gpu
        backend = Cuda(on_host(codes[:count]), twin.definition.allow_tf32, device)
        found: Compiled = twin.link(twin.tracer.traced(arguments, shapes), outs, backend)
        return found

    @abstractmethod
    def compiled(
        self, arguments: tuple[Argument, ...], shapes: Any, outs: tuple[DType, ...]
    ) -> Compiled:
        """For the CPU."""

    def _bound_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """A call's tensors, its keywords, and the options that are not the body's."""
        definition = self.definition
        own = definition.signature.parameters
        options = {k: kwargs.pop(k) for k in self.options if k in kwargs and k not in own}
        count = len(definition.tensors)
        if len(args) > count and "out" not in options and isinstance(args[count], np.ndarray):
            args, options["out"] = args[:count], args[count:]  # as in np.add(a, b, out)
        return *definition.bind(args, kwargs), options

    def observed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> ObservedCall | None:
        d = self.definition
        tensors, keywords, options = self._bound_call(args, kwargs)
        if not d.recorded or _is_inside_a_body(tensors, keywords):
            return None
        tensors, keywords = self.plain(tensors, keywords)
        optional = {
            n for n, parameter in d.signature.parameters.items() if parameter.default is None
        }
        given = [
            Given(n, Role.TENSOR, t, n in optional) for n, t in zip(d.tensors, tensors, strict=True)
        ]
        for name, value in keywords.items():
            role = keyword_role(self.is_static(name, value), value, d.defaults.get(name))
            given.append(Given(name, role, value, name in optional))
        out = options.get("out")
        outs = [x for x in (out if isinstance(out, tuple) else [out]) if hasattr(x, "shape")]
        given += [Given("out", Role.TENSOR, x) for x in outs]
        suffix = "_" if in_place else ".out" if outs else ""
        return ObservedCall(
            d.qualified_name + suffix, given, self.current().for_caller(tensors), tensors, keywords
        )

    def _tracked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The short way for a call that the native core left only because it needs a gradient."""
        d, track = self.definition, args and TRACKERS.get(type(args[0]))
        if not track or len(args) != len(d.tensors) or d.mutates or is_tracing():
            return NotImplemented
        keywords = d.defaults | kwargs if d.keywords or kwargs else kwargs
        if keywords.keys() != {*d.keywords} or not _PLAIN.issuperset(map(type, keywords.values())):
            return NotImplemented
        for own in (self,) if self.versions is None else self.versions:
            if (captured := () if own is self else own.captures.guards.check(args)) is not None:
                try:
                    result = track(own, (*args, *captured), {k: keywords[k] for k in d.keywords})
                except _RETRIED:
                    break
                return result if result is NotImplemented else own.packed(result)
        return NotImplemented

    def call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> Any:
        if not in_place and (result := self._tracked(args, kwargs)) is not NotImplemented:
            return result
        definition = self.definition
        tensors, keywords, options = self._bound_call(args, kwargs)
        if is_tracing() and current().foreign and any(map(framework_of, tensors)):
            tensors, keywords = current().foreign.converted(tensors, keywords)

        if _is_inside_a_body(tensors, keywords):
            if (options or definition.mutated or in_place) and (
                current().elementwise or options.keys() - {"out"}
            ):
                remedy = "its `.functional` twin" if definition.mutates else "it plainly"
                raise ArgumentError(
                    located(f"{definition.name}: inside an operator, call {remedy}")
                )
            if definition.recorded:
                current().reached.add(definition.qualified_name)
            return self._inline_and_write(tensors, keywords, options.get("out"), in_place)

        def run(own: Self, every: list[Any]) -> Any:
            result = own.call(every, keywords, dict(options), in_place)
            return result if in_place or definition.mutates else own.packed(result)

        try:
            return self.in_version(tensors, options, run)
        except Unfinished as caught:
            error = caught
        finish(error, lambda: self.in_python(tensors, keywords))

    def packed(self, result: Any) -> Any:
        """In the kind of tuple that the body returns."""
        items = result if type(result) is tuple else (result,)
        make = self.captures.makers.get(len(items))
        return make(items) if make and self.definition.is_users else result

    def call(
        self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any], in_place: bool
    ) -> Any:
        definition = self.definition
        updated = definition.mutated or ((0,) if in_place else ())
        if definition.is_users and not (options or in_place):  # a new version has not seen the call
            if (result := self.try_call(tuple(tensors), keywords)) is not NotImplemented:
                return result
        not_arrays = [
            definition.tensors[k]
            for k in updated
            if not hasattr(tensors[k], "__array_ufunc__") and not framework_of(tensors[k])
        ]
        tensors, keywords = self.plain(tensors, keywords)
        out = options.get("out")
        things = (*tensors, *keywords.values(), *(out if isinstance(out, tuple) else [out]))
        framework = next(filter(None, map(framework_of, things)), None)
        run = ADAPTERS[framework].run if framework else type(self).run
        if not updated:
            return run(self, tensors, keywords, options)
        if "out" in options or (in_place and definition.mutates):
            raise ArgumentError(f"{definition.name} already writes to its arguments")
        for name in not_arrays:
            raise ArgumentError(f"{definition.name}: {name} is updated, so it must be an array")
        options["out"] = tuple(tensors[index] for index in updated)
        results = run(
            self.functional, tensors, keywords, {**options, "partial": bool(definition.mutates)}
        )
        if in_place:
            return results
        further = results[len(updated) :] if isinstance(results, tuple) else ()
        return further if len(further) > 1 else further[0] if further else None

    def _inline_and_write(
        self, tensors: list[Any], keywords: dict[str, Any], out: Any, in_place: bool
    ) -> Any:
        mutated = self.definition.mutated
        if (out is not None) + bool(mutated) + in_place > 1:
            raise ArgumentError(located(f"{self.definition.name} already writes to its arguments"))
        result = self.inline(tensors, keywords)
        outs = [tensors[k] for k in mutated or [0] * in_place] if out is None else as_tuple(out)
        results = list(as_tuple(result))
        for k, target in enumerate(outs):
            results[k] = results[k] if target is None else overwrite(target, results[k])
        results = results[len(mutated) :]
        return (
            (tuple if mutated else tuple_like(result))(results)
            if len(results) > 1 or (isinstance(result, tuple) and not outs)
            else next(iter(results), None)
        )

    def plain(
        self, tensors: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turns lists into arrays, and checks that keywords are scalars."""
        name = self.definition.name
        with own_errors(name):
            tensors = [
                t
                if isinstance(t, int | float | complex | np.number | np.bool_ | None)
                or overrides_numpy(t)
                or framework_of(t)
                or is_symbolic(t)
                else np.asarray(t)
                for t in tensors
            ]
        floats = any(
            getattr(getattr(t, "dtype", None), "kind", "f") not in "biu"
            for t in tensors
            if not isinstance(t, int)
        )
        keywords = dict(keywords)
        for key, value in keywords.items():
            if not self.is_static(key, value):
                value = keywords[key] = plain_number(value, floats)
                if (
                    not is_number(value)
                    and not is_symbolic(value)
                    and tuple(getattr(value, "shape", [1])) != ()
                ):
                    raise ArgumentError(
                        f"{name}: keyword {key} must be a number, bool, string, None, dtype or "
                        f"tuple, not {type(value).__name__}. Arrays go by position"
                    )
        return [plain_number(tensor, floats) for tensor in tensors], keywords

    def is_static(self, keyword: str, value: Any) -> bool:
        return keyword in self.definition.static or specialises(value)

    def as_arrays(self, tensors: list[Any]) -> list[Any]:
        def plain(tensor: Any) -> Any:
            if tensor is None or isinstance(tensor, int | float | complex):
                return tensor
            if hasattr(tensor, "mask") and isinstance(tensor, np.ndarray):
                raise ArgumentError(f"{self.definition.name} would ignore a masked array's mask")
            array = np.asarray(tensor)
            array = array.astype(as_dtype(array.dtype).numpy, copy=False)
            return array[()] if isinstance(tensor, np.generic) else array

        with own_errors(self.definition.name):
            return list(map(plain, tensors))

    def _run_on_arrays(
        self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Runs a call on NumPy's arrays that has no option but `out`."""
        outs = () if (out := options.get("out")) is None else out if type(out) is tuple else (out,)
        for x in (x for x in outs if not isinstance(x, np.ndarray | None)):
            problem = f"an output must be an array, not {type(x).__name__}"
            raise ArgumentError(f"{self.definition.name}: {problem}")
        args = tuple(self.as_arrays(tensors))
        return self.run_on_memory(args, keywords, outs, options.get("partial", False))

    def run_on_memory(
        self,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        outs: tuple[Any, ...],
        only_some: bool,
        place: tuple[Device, int, int] | None = None,
        assign: Callable[[Any, Any], Any] = copy_to,
    ) -> Any:
        """Through a copy, if it must. `place` has a GPU, its index and a stream."""
        name = self.definition.name
        if outs:
            result = self.try_call(args, {**keywords, "out": outs}, only_some, place)
            if result is not NotImplemented:
                return result
        # The outputs overlap an input, or are not for the kernels to write to as they are.
        result = self.try_call(args, {**keywords, "out": None}, False, place)
        if result is NotImplemented:
            with own_errors(name):
                np.broadcast_shapes(*(getattr(x, "shape", ()) for x in args))
            raise ArgumentError(f"{name}: a keyword's dtype is not supported")
        results = result if type(result) is tuple else (result,)
        return write_outputs(name, self.promotion, results, outs, only_some or not outs, assign)
