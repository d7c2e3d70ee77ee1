"""`@ops.jit`: functions that write to their arguments, and loop."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, overload

from opsmith import _core
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.capture import portable, table
from opsmith.frontend.tracing.trace import Frozen
from opsmith.operators.declared_types import read_annotations
from opsmith.operators.definition import Names, allowed_dtypes, listed, names_of
from opsmith.operators.explain import Explanation
from opsmith.operators.jit.calls import Options
from opsmith.operators.jit.engine import JitEngine

_NOT_NEEDED = {
    "mutates": "Write to the argument itself.",
    "rewrites": "Put that part in an ops.compile function, and call it.",
    "framework": "Put that part in an ops.compile function, and call it.",
    "parallel": "It uses threads by itself.",
    "cache": "The cache is always on.",
}


class Jit(_core.Handle, Frozen):
    """A function that does what it does in Python, as compiled code."""

    def __init__(self, options: Options) -> None:
        super().__init__(JitEngine(options))
        functools.update_wrapper(self, options.function, updated=())
        self.py_func = options.function

    def __repr__(self) -> str:
        return f"<jit function {options_of(self).name}{inspect.signature(self.py_func)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_importable = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_importable else (Jit, (options_of(self),))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, loops and calls of NumPy that this call would run. It runs nothing."""
        return _engine_of(self).explain(args, kwargs)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The C++ of this call's statements. Their large kernels are compiled apart."""
        return _engine_of(self).source(args, kwargs)


def _engine_of(function: Jit) -> JitEngine:
    engine: JitEngine = _core.dispatcher_of(function)
    return engine


def options_of(function: Jit) -> Options:
    return _engine_of(function).options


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
