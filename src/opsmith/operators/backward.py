"""The backward pass of an operator, which is an operator too, and so has one of its own."""

from collections.abc import Sequence
from typing import Any

from opsmith.frontend.ambient import Ambient, restored
from opsmith.frontend.body import as_output
from opsmith.frontend.gradients import gradients
from opsmith.frontend.markers import overridden
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value
from opsmith.operators.definition import CustomGradient, define, with_parameters
from opsmith.operators.engine import Engine
from opsmith.operators.function_engine import FunctionEngine
from opsmith.operators.ufunc_engine import UfuncEngine


def _fresh(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _make(engine: Engine, wanted: tuple[int, ...], results: int, elementwise: bool) -> Engine:
    d, count = engine.definition, len(engine.definition.tensors)

    def body(*tensors: Any, **keywords: Any) -> tuple[Value, ...]:
        current().differentiating += 1
        # Inlined in another body, two arguments may be one value, or one may come from the other.
        own = list(tensors[:count])
        for k in wanted:
            (own[k],) = overridden([own[k]], [own[k]], lambda g: (g,))
        result = engine.inline(list(own), keywords)
        outputs = [
            Value(as_output(x)) for x in (result if isinstance(result, tuple) else (result,))
        ]
        with restored(Ambient()):  # a rule of the user's runs outside autocast
            return gradients(outputs, tensors[count:], [own[k] for k in wanted])

    taken = list(d.signature.parameters)
    grads = [_fresh(f"grad{k}" if results > 1 else "grad", taken) for k in range(results)]
    with_parameters(body, (*d.tensors, *grads), map(d.signature.parameters.__getitem__, d.keywords))
    definition = define(body, f"{d.qualified_name}_backward", static=d.static)
    definition = definition.unrecorded(promotion=d.promotion, allow_tf32=d.allow_tf32)
    return (UfuncEngine if elementwise else FunctionEngine)(definition, engine.captures)


def backward_of(
    engine: Engine, wanted: tuple[int, ...], results: int, elementwise: bool = False
) -> Engine:
    """It takes the tensors, a cotangent or None for each result, and the keywords. It returns the
    gradients of the `wanted` tensors. An elementwise one leaves them at the broadcast shape."""
    key = (wanted, results, elementwise, CustomGradient.changes)
    if key not in engine.backwards:
        engine.backwards[key] = _make(engine, wanted, results, elementwise)
    return engine.backwards[key]
