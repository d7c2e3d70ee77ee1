"""Calls on JAX's arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from opsmith.errors import ArgumentError, own_errors
from opsmith.frameworks.jax.primitive import Call, bind, operand, outgrows
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.promotion import Promotion, jax_rules
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.engine.arguments import Argument, Operand, Static, describe_scalar
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple


def _passed(name: str, value: Any, may_be_number: bool) -> tuple[Operand, Any]:
    """How the body sees a value, and the array that carries it."""
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        form = describe_scalar(value)
        return form, np.array([value], form.dtype.numpy).view(np.uint8)
    if framework_of(value) not in ("jax", None):
        raise ArgumentError(f"{name}: cannot mix jax and {framework_of(value)} arrays; convert one")
    with own_errors(name):
        array = value if framework_of(value) else jnp.asarray(value)
    # Under `jit`, a Python number has become a weakly typed array.
    if may_be_number and not array.ndim and jax.typeof(array).weak_type:
        return Operand(as_dtype(array.dtype), scalar=True, weak=True), array
    return operand(array), array


class JaxAdapter:
    def rules_for(self, tensors: Sequence[Any]) -> Promotion:
        return jax_rules(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)

    def to_array(self, tensor: Any) -> NDArray[Any]:
        if isinstance(tensor, jax.core.Tracer):
            raise ArgumentError("an array that JAX is tracing has no values; pass it as a tensor")
        return np.asarray(tensor)

    def run(
        self,
        engine: GraphEngine,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        name = engine.definition.name
        if options.keys() - {"out"} or options.get("out") is not None:
            return self._run_in_numpy(engine, tensors, keywords, options, may_decline)
        has_typed = any(
            framework_of(x) and (x.ndim or not jax.typeof(x).weak_type) for x in tensors
        )
        passed: list[tuple[Argument, Any]] = [
            (Static(None), None) if x is None else _passed(name, x, has_typed) for x in tensors
        ]
        for key, value in keywords.items():
            if not engine.is_static(key, value):
                passed.append(_passed(name, value, True))
            elif isinstance(value, jax.core.Tracer):
                raise ArgumentError(f"{name}: keyword {key} is static, so JAX must not trace it")
            else:
                passed.append((Static(value.item() if framework_of(value) else value), None))
        call = Call(engine.following(self.rules_for(tensors)), tuple(form for form, _ in passed))
        arrays = [x for _, x in passed if x is not None]
        with jax.ensure_compile_time_eval():  # or a body's work on constants would join JAX's trace
            if may_decline and outgrows(call, call.shapes(arrays)):
                return NotImplemented
        return from_tuple(bind(call, arrays))

    def _run_in_numpy(
        self,
        engine: GraphEngine,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        """NumPy's options, with its arrays as any outputs."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in (*tensors, *keywords.values()))
        if is_traced or any(map(framework_of, as_tuple(options.get("out")))):
            raise ArgumentError(
                f"{engine.definition.name}: JAX's arrays cannot be written to, and under its "
                "transformations a call takes no option; use the functional variant"
            )

        def plain(x: Any) -> Any:
            return np.asarray(x) if framework_of(x) else x

        return engine.run_in_numpy(
            list(map(plain, tensors)),
            {k: plain(x) for k, x in keywords.items()},
            options,
            may_decline,
        )


adapter = JaxAdapter()
