"""The calls of a pure body, which `ufunc` and `compile` trace as a Graph."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import numpy as np

from opsmith.backends.cuda.devices import Device
from opsmith.backends.protocol import Backend, Program
from opsmith.errors import ArgumentError, Unfinished, own_errors
from opsmith.frontend.array.writes import overwrite
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.registry import (
    ADAPTERS,
    SNAPSHOTS,
    TENSOR_FRAMEWORKS,
    TRACKERS,
    framework_of,
    is_on_gpu,
)
from opsmith.frontend.tracing.trace import is_tracing, located
from opsmith.frontend.tracing.value import as_tuple, has_values, tuple_like
from opsmith.ir.dtypes import BOOL, COMPLEX64, FLOAT32, INT64, DType, as_dtype
from opsmith.operators.engine.arguments import (
    is_number,
    plain_number,
)
from opsmith.operators.engine.dispatcher import Dispatcher
from opsmith.operators.engine.engine import BoundCall
from opsmith.operators.engine.outputs import copy_to, write_outputs
from opsmith.operators.engine.tracer import Traced
from opsmith.operators.engine.versions import in_version
from opsmith.operators.observers import Given, ObservedCall, Role, keyword_role
from opsmith.operators.schemas import schemas_of
from opsmith.schema.model import Schema

T = TypeVar("T")
_PLAIN = frozenset((int, float, bool, str, type(None)))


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


@dataclass
class TensorCall(BoundCall):
    tensors: list[Any]
    keywords: dict[str, Any]
    options: dict[str, Any]  # the keywords that are not the body's
    in_place: bool


class GraphEngine(Dispatcher[TensorCall]):
    """Its subclasses differ in what they make of a trace: one kernel, or a program."""

    options: tuple[str, ...] = ("out",)  # keywords that a call may have besides the body's

    def in_version(
        self, tensors: list[Any], options: dict[str, Any], run: Callable[[Self, list[Any]], T]
    ) -> T:
        """`run` gets the version for a call, and that one's tensors. It gives NotImplemented if
        that version `is_outgrown_by` them."""
        if (versions := self.versions) is None:
            return run(self, tensors)
        history, homes = self.history, _homes(tensors)
        is_watched = any(
            SNAPSHOTS[x].is_watched(tensors) for x, _ in homes if x in TENSOR_FRAMEWORKS
        )
        foreign = [x for x in tensors if overrides_numpy(x) and not framework_of(x)]
        is_foreign = not all(isinstance(x, np.ndarray) for x in foreign)
        if is_watched or is_foreign or is_tracing() or "dtype" in options:
            return run(self.current(), tensors)

        def in_this(version: Captures, captured: list[Any]) -> T:
            versions[:] = (self.under(x) for x in history.versions[True] if not x.locks)
            if _homes(captured) <= (homes or {(None, False)}) and not (foreign and captured):
                return run(self.under(version), [*tensors, *captured])
            return run(self.current(), tensors)

        return cast(T, in_version(history, tuple(tensors), in_this))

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

    @abstractmethod
    def inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        """Adds a call to the body that is being traced."""

    @abstractmethod
    def run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        """Runs a call that the native core did not take as it came. Never mutates."""

    @abstractmethod
    def program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program: ...

    def bind_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> TensorCall:
        definition = self.definition
        own = definition.signature.parameters
        options = {k: kwargs.pop(k) for k in self.options if k in kwargs and k not in own}
        count = len(definition.tensors)
        if len(args) > count and "out" not in options and isinstance(args[count], np.ndarray):
            args, options["out"] = args[:count], args[count:]  # as in np.add(a, b, out)
        tensors, keywords = definition.bind(args, kwargs)
        if is_tracing() and current().foreign and any(map(framework_of, tensors)):
            tensors, keywords = current().foreign.converted(tensors, keywords)
        is_traced = _is_inside_a_body(tensors, keywords)
        return TensorCall(is_traced, tensors, keywords, options, in_place)

    def observed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> ObservedCall | None:
        d, call = self.definition, self.bind_call(args, kwargs, in_place)
        if not d.recorded or call.is_traced:
            return None
        tensors, keywords = self.plain(call.tensors, call.keywords)
        optional = {
            n for n, parameter in d.signature.parameters.items() if parameter.default is None
        }
        given = [
            Given(n, Role.TENSOR, t, n in optional) for n, t in zip(d.tensors, tensors, strict=True)
        ]
        for name, value in keywords.items():
            role = keyword_role(self.is_static(name, value), value, d.defaults.get(name))
            given.append(Given(name, role, value, name in optional))
        out = call.options.get("out")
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
                except Unfinished:
                    break
                return own.packed(result)
        return NotImplemented

    def call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> Any:
        if not in_place and (result := self._tracked(args, kwargs)) is not NotImplemented:
            return result
        return super().call_slowly(args, kwargs, in_place)

    def trace_call(self, call: TensorCall) -> Any:
        definition, options = self.definition, call.options
        if (options or definition.mutated or call.in_place) and (
            current().elementwise or options.keys() - {"out"}
        ):
            remedy = "its `.functional` twin" if definition.mutates else "it plainly"
            raise ArgumentError(located(f"{definition.name}: inside an operator, call {remedy}"))
        if definition.recorded:
            current().reached.add(definition.qualified_name)
        return self._inline_and_write(
            call.tensors, call.keywords, options.get("out"), call.in_place
        )

    def run_call(self, call: TensorCall) -> Any:
        def run(own: Self, every: list[Any]) -> Any:
            options, is_version = dict(call.options), own is not self
            result = own.call(every, call.keywords, options, call.in_place, is_version)
            return result if call.in_place or self.definition.mutates else own.packed(result)

        return self.in_version(call.tensors, call.options, run)

    def packed(self, result: Any) -> Any:
        """In the kind of tuple that the body returns."""
        items = result if type(result) is tuple else (result,)
        make = self.captures.makers.get(len(items))
        return (
            make(items)
            if make and self.definition.is_users and result is not NotImplemented
            else result
        )

    def call(
        self,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        in_place: bool,
        may_decline: bool,
    ) -> Any:
        """If it `may_decline`, it gives NotImplemented for a call that outgrows this version."""
        definition = self.definition
        updated = definition.mutated or ((0,) if in_place else ())
        if definition.is_users and not (options or in_place):  # a new version has not seen the call
            result = self.try_call(tuple(tensors), keywords, False, None, may_decline)
            if result is not NotImplemented:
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
        run = ADAPTERS[framework].run if framework else GraphEngine.run_in_numpy
        if not updated:
            return run(self, tensors, keywords, options, may_decline)
        if "out" in options or (in_place and definition.mutates):
            raise ArgumentError(f"{definition.name} already writes to its arguments")
        for name in not_arrays:
            raise ArgumentError(f"{definition.name}: {name} is updated, so it must be an array")
        options["out"] = tuple(tensors[index] for index in updated)
        options["partial"] = bool(definition.mutates)
        results = run(self.functional, tensors, keywords, options, may_decline)
        if in_place or results is NotImplemented:
            return results
        further = results[len(updated) :] if isinstance(results, tuple) else ()
        return further if len(further) > 1 else further[0] if further else None

    def run_in_numpy(
        self,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        if may_decline and self.is_outgrown_by(tensors, keywords):
            return NotImplemented
        return self.run(tensors, keywords, options)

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
