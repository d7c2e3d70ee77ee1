"""`@ops.jit`: functions that write to their arguments, and loop."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, overload

from opsmith import _core
from opsmith.errors import ArgumentError
from opsmith.frontend.capture import portable, table
from opsmith.frontend.tracing.trace import Frozen
from opsmith.operators.declared_types import read_annotations
from opsmith.operators.definition import Definition, Names, define_procedure
from opsmith.operators.explain import Explanation
from opsmith.operators.jit.procedure_engine import ProcedureEngine

_NOT_NEEDED = {
    "mutates": "Write to the argument itself.",
    "rewrites": "Put that part in an ops.compile function, and call it.",
    "framework": "Put that part in an ops.compile function, and call it.",
    "parallel": "It uses threads by itself.",
    "cache": "The cache is always on.",
}


class Jit(_core.Handle, Frozen):
    """A function that does what it does in Python, as compiled code."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(ProcedureEngine(definition))
        functools.update_wrapper(self, definition.function, updated=())
        self.py_func = definition.function

    def __repr__(self) -> str:
        return f"<jit function {definition_of(self).name}{inspect.signature(self.py_func)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_importable = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_importable else (Jit, (definition_of(self),))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, loops and calls of NumPy that this call would run. It runs nothing."""
        return _engine_of(self).explain(args, kwargs)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The C++ of this call's statements. Their large kernels are compiled apart."""
        return _engine_of(self).source(args, kwargs)


def _engine_of(function: Jit) -> ProcedureEngine:
    engine: ProcedureEngine = _core.dispatcher_of(function)
    return engine


def definition_of(function: Jit) -> Definition:
    return _engine_of(function).definition


table.instances(lambda own, args, kwargs: _engine_of(own).call_slowly(args, kwargs, False), Jit)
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
        definition = define_procedure(function, name, dtypes, static, strict)
        annotations = read_annotations(function, scope)
        return Jit(replace(definition, annotations=annotations, allow_tf32=bool(allow_tf32)))

    return decorate if function is None else decorate(function)
