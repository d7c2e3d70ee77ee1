"""`@ops.compile`: whole tensor functions."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, overload

from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.frontend.tracing.rewrites import Rewrite
from opsmith.operators.declared_types import Overload, read_annotations
from opsmith.operators.definition import Names, define
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.explain import Explanation
from opsmith.operators.operator import Operator, engine_of


class Function(Operator[FunctionEngine]):
    """A tensor function that runs as few kernels as it can."""

    @property
    def overloads(self) -> list[Overload]:
        """One for each combination of the dtype variables."""
        return self._engine.tracer.signature.overloads()

    def precompile(self, **keywords: Any) -> None:
        """Compiles every overload now, for these keywords and the others' defaults."""
        engine_of(self).tracer.signature.overloads()  # refuses too many
        engine_of(self).precompile(keywords)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels that this call would run. It compiles and runs nothing."""
        return engine_of(self).explain(args, kwargs)


@overload
def compile(function: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def compile(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Any = None,
    mutates: Names = (),
    static: Names = (),
    strict: bool = False,
    rewrites: Iterable[Rewrite] = (),
    framework: str | None = None,
    allow_tf32: bool = False,
) -> Any:
    """Turns a function of tensors into an operator that runs as few kernels as it can.

    Annotate tensors with `ops.Tensor`, or leave them to the call. `rewrites` are applied to the
    traced body in order. `framework` is "torch" or "paddle" for a body that is written in one.
    `allow_tf32` lets a float32 matmul on CUDA round its factors to 10 bits. The other options
    are those of `ufunc`.
    """
    scope, rewrites = dict(sys._getframe(1).f_locals), tuple(rewrites)
    if not all(isinstance(rewrite, Rewrite) for rewrite in rewrites):
        raise ArgumentError("rewrites= takes a list of ops.Rewrite")
    if framework not in (None, "numpy", *TENSOR_FRAMEWORKS):
        raise InvalidValueError(f"framework= is 'torch' or 'paddle', not {framework!r}")
    framework = framework if framework in TENSOR_FRAMEWORKS else None

    def decorate(function: Callable[..., Any]) -> Function:
        definition = define(function, name, dtypes, mutates, static, strict)
        definition = replace(
            definition,
            annotations=read_annotations(function, scope),
            rewrites=rewrites,
            framework=framework,
            allow_tf32=bool(allow_tf32),
        )
        return Function(FunctionEngine(definition))

    return decorate if function is None else decorate(function)
