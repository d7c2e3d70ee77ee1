"""`@ops.jit`: functions that write to their arguments, and loop."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from opsmith.backends.cpu.backend import code_of
from opsmith.backends.cpu.loaded import Loaded
from opsmith.backends.cpu.procedure import ProcedureWriter
from opsmith.errors import ArgumentError, InvalidValueError, OpsmithError, TraceError
from opsmith.frontend import python_calls
from opsmith.frontend.promotion import Promotion
from opsmith.frontend.staging.reads import Expected, Getter, Key
from opsmith.frontend.staging.results import with_leaves
from opsmith.frontend.trace import Frozen, is_tracing
from opsmith.operators.declared_types import read_annotations
from opsmith.operators.definition import Names, allowed_dtypes, listed, names_of
from opsmith.operators.explain import Explanation, explain_procedure
from opsmith.operators.jit_calls import JitCall, Options
from opsmith.operators.jit_graphs import Graphed
from opsmith.operators.jit_tensors import NeedsGraph, Tensors, framework_among
from opsmith.operators.procedures import TracedProcedure, trace_procedure
from opsmith.passes.schedule import schedule, written_operands

_MOST_VARIANTS = 64
_NOT_NEEDED = {
    "mutates": "Write to the argument itself.",
    "rewrites": "Put that part in an ops.compile function, and call it.",
    "framework": "Put that part in an ops.compile function, and call it.",
    "parallel": "It uses threads by itself.",
    "cache": "The cache is always on.",
}


def _holds(expected: Sequence[Expected], arguments: tuple[Any, ...]) -> bool:
    try:
        for item in expected:
            if not item.holds(item.get(arguments)):
                return False
    except (LookupError, AttributeError, ValueError):  # it is gone
        return False
    return True


@dataclass(frozen=True)
class _Variant:
    expected: list[Expected]
    getters: list[Getter]
    loaded: Loaded
    framework: str | None
    rules: Promotion
    written: set[int]
    is_plain: bool  # its operands are NumPy's own
    takes_arguments: bool  # and they are just the call's arguments

    def run(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any] | None:
        if self.expected and not _holds(self.expected, arguments):
            return None
        if self.takes_arguments:
            return self.loaded.run([*arguments])
        try:
            things = [get(arguments) for get in self.getters]
        except (LookupError, AttributeError, ValueError):
            return None
        if self.is_plain:
            return self.loaded.run(things)
        tensors = Tensors(name, self.framework)
        if tensors.rules() is not self.rules or framework_among(arguments) != self.framework:
            return None
        arrays = list(map(tensors.array, things))
        try:
            found = self.loaded.run(arrays, self.framework == "torch")
        finally:
            for k in self.written:
                tensors.note_written(things[k])
        return found and (with_leaves(found[0], tensors.result),)


class Jit(Frozen):
    """A function that does what it does in Python, as compiled code."""

    def __init__(self, options: Options) -> None:
        functools.update_wrapper(self, options.function, updated=())
        self.py_func, self._options = options.function, options
        self._variants: dict[tuple[Any, ...], list[_Variant]] = {}  # for each way to pass arguments
        self._graphs: dict[tuple[Any, ...], list[Graphed]] = {}
        self._varying: dict[Key, bool] = {}  # False for a number that the body needs fixed

    def __repr__(self) -> str:
        return f"<jit function {self._options.name}{inspect.signature(self.py_func)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_importable = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_importable else (Jit, (self._options,))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return python_calls.stand_in(self.py_func)(*args, **kwargs)
        form, arguments = (len(args), *kwargs), (*args, *kwargs.values())
        name = self._options.name
        try:
            for variant in self._variants.get(form, ()):
                if found := variant.run(name, arguments):
                    return found[0]
            if self._graphs.get(form):
                with_leaves(arguments, Tensors(name, framework_among(arguments)).array)
            found = self._new_variant(form, arguments).run(name, arguments)
        except NeedsGraph:
            return self._run_as_graph(form, arguments)
        if not found:
            raise TraceError(f"{name}: something that it reads is a new object each time")
        return found[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, loops and calls of NumPy that this call would run. It runs nothing."""
        traced, _ = self._traced((len(args), *kwargs), (*args, *kwargs.values()), True)
        return explain_procedure(self._options.name, schedule(traced.procedure), traced.examples)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The C++ of this call's statements. Their large kernels are compiled apart."""
        traced, _ = self._traced((len(args), *kwargs), (*args, *kwargs.values()), True)
        return ProcedureWriter(schedule(traced.procedure), code_of).source()

    def _traced(
        self, form: tuple[Any, ...], arguments: tuple[Any, ...], is_shown: bool = False
    ) -> tuple[TracedProcedure, Tensors]:
        """A captured number is compiled in until it changes, and from then on is an operand."""
        changed = {
            item.key
            for variant in self._variants.get(form, ())[:1]
            for item in variant.expected
            if item.key and item.key not in self._varying and not _holds([item], arguments)
        }
        tensors = Tensors(self._options.name, framework_among(arguments))
        for varies in (True, False):
            self._varying |= dict.fromkeys(changed, varies)
            varying = frozenset(key for key, own in self._varying.items() if own)
            try:
                call = JitCall(self._options, arguments, form[1:], varying)
                return trace_procedure(call, tensors.rules(), tensors.array), tensors
            except OpsmithError:
                if not changed or not varies:
                    raise
            except NeedsGraph:
                if not is_shown:
                    raise
                raise ArgumentError(
                    f"{self._options.name}: pass it tensors on the CPU that need no gradient"
                ) from None
        raise AssertionError

    def _new_variant(self, form: tuple[Any, ...], arguments: tuple[Any, ...]) -> _Variant:
        traced, tensors = self._traced(form, arguments)
        procedure = traced.procedure
        things = (get(arguments) for get in traced.getters)
        is_plain = all(tensors.array(x) is x for x in things) and not tensors.framework
        places = [getattr(get, "place", None) for get in traced.getters]
        variant = _Variant(
            traced.expected,
            traced.getters,
            Loaded(self._options.name, schedule(procedure), traced.key),
            tensors.framework,
            tensors.rules(),
            written_operands(procedure),
            is_plain,
            is_plain and places == list(range(len(arguments))),
        )
        self._variants[form] = [variant, *self._variants.get(form, ())][:_MOST_VARIANTS]
        return variant

    def _run_as_graph(self, form: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
        known = self._graphs.get(form, [])
        for graph in known:
            if _holds(graph.expected, arguments):
                return graph.run(arguments)
        graph = Graphed(JitCall(self._options, arguments, form[1:]))
        result = graph.run(arguments)
        self._graphs[form] = [graph, *known][:_MOST_VARIANTS]
        return result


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
        function = getattr(function, "py_func", function)
        _, own_name = names_of(function, name)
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
            )
        )

    return decorate if function is None else decorate(function)
