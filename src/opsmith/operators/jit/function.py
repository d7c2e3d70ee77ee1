"""`@ops.jit`: functions that write to their arguments, and loop."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, overload

from opsmith import _core
from opsmith.backends.cpu.backend import code_of
from opsmith.backends.cpu.procedure import ProcedureWriter
from opsmith.errors import ArgumentError, InvalidValueError, TraceError
from opsmith.frontend.capture import calls, portable, structures, table
from opsmith.frontend.capture.reads import calling_with
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.versions import IMPERATIVE, History
from opsmith.frontend.tracing.memory import as_graph
from opsmith.frontend.tracing.trace import Frozen, is_tracing
from opsmith.operators import observers
from opsmith.operators.declared_types import read_annotations
from opsmith.operators.definition import Names, allowed_dtypes, listed, names_of
from opsmith.operators.explain import Explanation, explain_procedure
from opsmith.operators.jit.calls import JitCall, Options
from opsmith.operators.jit.examples import example_of
from opsmith.operators.jit.graphs import Graphed
from opsmith.operators.jit.on_gpu import OnGpu
from opsmith.operators.jit.procedures import TracedProcedure, trace_procedure
from opsmith.operators.jit.tensors import GpuTensors, NeedsGraph, Tensors, framework_among
from opsmith.operators.jit.variants import NewCall, Variant
from opsmith.passes.schedule import schedule

_MOST_VARIANTS = 64
_NOT_NEEDED = {
    "mutates": "Write to the argument itself.",
    "rewrites": "Put that part in an ops.compile function, and call it.",
    "framework": "Put that part in an ops.compile function, and call it.",
    "parallel": "It uses threads by itself.",
    "cache": "The cache is always on.",
}


class Jit(_core.Procedures, Frozen):
    """A function that does what it does in Python, as compiled code."""

    def __init__(self, options: Options) -> None:
        self._native: list[tuple[Any, ...]] = []  # the variants that the base class runs by itself
        super().__init__(self._native)
        functools.update_wrapper(self, options.function, updated=())
        self.py_func, self._options = options.function, options
        self._variants: dict[tuple[Any, ...], list[Variant]] = {}  # for each way to pass arguments
        self._graphs: dict[tuple[Any, ...], Graphed] = {}
        self._gpus: dict[tuple[Any, ...], OnGpu] = {}
        self._history = History(IMPERATIVE)

    def __repr__(self) -> str:
        return f"<jit function {self._options.name}{inspect.signature(self.py_func)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_importable = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_importable else (Jit, (self._options,))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return _called(self, args, kwargs)
        form: tuple[Any, ...] = (len(args), *kwargs)
        name, arguments = self._options.name, (*args, *kwargs.values())
        try:
            if tensors := GpuTensors.among(name, arguments):
                if form in self._graphs:
                    structures.with_leaves(arguments, tensors.array)
                return self._on_gpu(form, arguments).run(tensors, arguments)
            for variant in self._variants.get(form, ()):
                if (found := variant.run(name, arguments)) is not NotImplemented:
                    return found
            if form in self._graphs:
                structures.with_leaves(arguments, Tensors(name, framework_among(arguments)).array)
            found = self._run_new(form, arguments)
        except NeedsGraph as signal:
            if form not in self._graphs:
                self._graphs[form] = Graphed(JitCall(self._options, len(arguments), form[1:]))
            with as_graph(*signal.args):
                return self._graphs[form].run(arguments)
        if found is NotImplemented:
            raise TraceError(f"{name}: something that it reads is a new object each time")
        return found

    def _on_gpu(self, form: tuple[Any, ...], arguments: tuple[Any, ...]) -> OnGpu:
        if form not in self._gpus:
            self._gpus[form] = OnGpu(JitCall(self._options, len(arguments), form[1:]))
        return self._gpus[form]

    def _call_recorded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The native core sends each call here while a recording is open."""
        if is_tracing():
            return _called(self, args, kwargs)
        with Tensors(self._options.name, framework_among((args, kwargs))).unrecorded():
            result = self._call_slowly(args, kwargs)
            self._record(args, kwargs)
        return result

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        jit = (
            self._options,
            example_of(self._options, args, kwargs),
            framework_among((args, kwargs)),
        )
        observers.notify(observers.ObservedCall(self._options.qualified_name, [], jit=jit))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, loops and calls of NumPy that this call would run. It runs nothing."""
        form, arguments = (len(args), *kwargs), (*args, *kwargs.values())
        if tensors := GpuTensors.among(self._options.name, arguments):
            with suppress(NeedsGraph):  # refused below
                return self._on_gpu(form, arguments).explain(tensors, arguments)
        traced, _ = self._traced(form, arguments, True)
        return explain_procedure(self._options.name, schedule(traced.procedure), traced.examples)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The C++ of this call's statements. Their large kernels are compiled apart."""
        traced, _ = self._traced((len(args), *kwargs), (*args, *kwargs.values()), True)
        return ProcedureWriter(schedule(traced.procedure), code_of).source()

    def _traced(
        self, form: tuple[Any, ...], arguments: tuple[Any, ...], is_shown: bool = False
    ) -> tuple[TracedProcedure, Tensors]:
        for newest in self._variants.get(form, ())[:1]:
            self._history.note_changes(newest.captures, arguments)
        tensors = Tensors(self._options.name, framework_among(arguments))
        call = JitCall(self._options, len(arguments), form[1:])
        try:
            with calling_with(arguments):
                return trace_procedure(call, self._history, tensors.rules(), tensors.array), tensors
        except NeedsGraph:
            if not is_shown:
                raise
            raise ArgumentError(
                f"{call.name}: pass it tensors on the CPU that need no gradient"
            ) from None

    def _run_new(self, form: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
        """Runs a variant from the disk cache, or else traces one."""
        name = self._options.name
        call = NewCall(JitCall(self._options, len(arguments), form[1:]), arguments)
        for variant in call.stored(self._history):
            found = None  # it is kept if it raises, too
            try:
                if (found := variant.run(name, arguments)) is not NotImplemented:
                    return found
            finally:
                if found is not NotImplemented:
                    self._keep(form, variant)
        self._keep(form, variant := call.compiled(self._traced(form, arguments)[0]))
        return variant.run(name, arguments)

    def _keep(self, form: tuple[Any, ...], variant: Variant) -> None:
        self._variants[form] = [variant, *self._variants.get(form, ())][:_MOST_VARIANTS]
        if (own := variant.native(form)) is not None:
            self._native[:] = [own, *self._native][:_MOST_VARIANTS]


def options_of(function: Jit) -> Options:
    return function._options  # noqa: SLF001 (users see none of it)


def _called(function: Jit, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a body, it is a helper like any other."""
    return calls.call(current().reads.adopt(function.py_func, "self"), *args, **kwargs)


table.instances(_called, Jit)
portable.DEFINITIONS[Jit] = operator.attrgetter("py_func")


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jit: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Any = None,
    static: Names = (),
    strict: bool = True,
    allow_tf32: bool = False,
    **others: Any,
) -> Any:
    """Compiles a function that may write to its arguments, and loop. It does what it does without
    the decorator, or is refused with the line and the reason.

    Numbers that `static` names are compiled in. The other options are those of `compile`.
    """
    scope = dict(sys._getframe(1).f_locals)
    for option in others:
        raise ArgumentError(f"jit takes no {option}=. {_NOT_NEEDED.get(option, '')}".rstrip())

    def decorate(function: Callable[..., Any]) -> Jit:
        if hasattr(function, "py_func") and not inspect.isfunction(function):  # as a wrapper is
            function = function.py_func
        namespace, own_name = names_of(function, name)
        for item in set(listed(static)) - inspect.signature(function).parameters.keys():
            raise InvalidValueError(f"{own_name}: static= names {item!r}, which is no parameter")
        allowed, annotations = allowed_dtypes(own_name, dtypes), read_annotations(function, scope)
        return Jit(
            Options(
                function,
                own_name,
                allowed,
                listed(static),
                bool(strict),
                annotations,
                bool(allow_tf32),
                namespace,
            )
        )

    return decorate if function is None else decorate(function)
