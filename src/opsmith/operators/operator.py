"""The object that users hold. It has the public members, and its engine does the work."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from opsmith import _core
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.capture import natives, portable, table
from opsmith.frontend.tracing.trace import Frozen
from opsmith.operators.definition import CustomGradient, Definition
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.schema.model import Schema

E = TypeVar("E", bound=GraphEngine)


class Operator(_core.Handle, Frozen, Generic[E]):
    __name__: str
    __qualname__: str

    def __init__(self, engine: E) -> None:
        super().__init__(engine)
        function, engine.operator = engine.definition.function, self
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", engine.definition.name)

    @property
    def _engine(self) -> E:
        return engine_of(self).current()

    def __repr__(self) -> str:
        definition = engine_of(self).definition
        return f"<operator {definition.qualified_name}{definition.signature}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        importable: Any = functools.reduce(
            lambda at, key: getattr(at, key, None), name.split("."), module
        )
        engine = _Made(type(self._engine), self._engine.definition)
        if importable is not self:
            return type(self), (engine,)
        if self.__module__ != "__main__":
            return name
        try:  # another process has another __main__
            import cloudpickle  # type: ignore[import-untyped]
        except ImportError:
            return name
        return _unpickled, (cloudpickle.dumps(_Made(type(self), engine)),)

    @functools.cached_property
    def functional(self) -> Self:
        """The twin of a `mutates=` operator, which returns the new values and writes to nothing."""
        root: Any = engine_of(self)
        return (
            type(self)(type(root)(root.functional.definition)) if root.definition.mutates else self
        )

    @property
    def schemas(self) -> list[Schema]:
        """Each variant's signature, in PyTorch's notation."""
        return engine_of(self).schemas

    def defvjp(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the gradient. `function` takes a cotangent for each result, then the body's own
        arguments. It returns a gradient, or None, for each tensor. This works as a decorator."""
        if not callable(function):
            raise ArgumentError(f"defvjp takes a function, not {function!r:.60}")
        self._engine.definition.gradient.function = function
        CustomGradient.changes += 1
        return function

    def source(self, target: str = "cpu", dtype: Any = None, **keywords: Any) -> str:
        """One self-contained translation unit, for tensors of `dtype` (float32 if allowed)."""
        if target not in ("cpu", "cuda"):
            raise InvalidValueError(f"the target must be 'cpu' or 'cuda', not {target!r}")
        return self._engine.source(target == "cuda", dtype, keywords)


def engine_of(operator: Operator[E]) -> E:
    engine: E = _core.dispatcher_of(operator)
    return engine


def _called(operator: Any, args: Any, kwargs: dict[str, Any], in_place: bool = False) -> Any:
    """In a body. The native core would not tell that what the operator relies on."""
    args, kwargs = natives.plain_arguments(args, kwargs, is_lenient=True)
    engine, writes = engine_of(operator), in_place or "out" in kwargs
    return natives.run(
        engine.call_slowly, (args, kwargs, in_place), {}, writes or bool(engine.definition.mutates)
    )


def _users_definition(operator: Any) -> Definition | None:
    return own if (own := engine_of(operator).definition).is_users else None


portable.DEFINITIONS[Operator] = _users_definition
table.instances(_called, Operator)
table.METHODS[_core.Handle, "inplace"] = lambda _, args, kwargs: _called(
    args[0], args[1:], kwargs, True
)


# A Dask worker gets the same operator with each of its tasks, and should trace it once.
@functools.lru_cache(maxsize=64)
def _unpickled(content: bytes) -> Any:
    return pickle.loads(content)


class _Made:
    """Unpickles as `kind(argument)`."""

    def __init__(self, kind: type, argument: Any) -> None:
        self._parts = kind, (argument,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts
