"""An operator's derivatives, backward and forward. Each is an operator, and so has its own."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.autodiff.gradients import gradients, gradients_and_uses
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.ambient import Ambient, restored
from opsmith.frontend.tracing.body import as_output
from opsmith.frontend.tracing.value import Value, as_tuple, constant
from opsmith.ir.dtypes import BOOL
from opsmith.operators.definition import CustomGradient, define, with_parameters
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.ufunc_engine import engine_for


class Unused(Enum):
    """What a backward operator gives for a tensor that the call has not used."""

    ZEROS = auto()
    MARKED = auto()  # a bool in place of its gradient, if no call of this trace uses it
    FLAGGED = auto()  # that too. If the data decide, a bool for each tensor follows the gradients.


def _with_uses(found: Sequence[Value], uses: Sequence[Value], unused: Unused) -> tuple[Value, ...]:
    pairs = zip(found, uses, strict=True)
    marked = (constant(False, BOOL) if use.node.number == 0 else x for x, use in pairs)
    has_flags = unused is Unused.FLAGGED and any(x.node.number is None for x in uses)
    return *marked, *(uses if has_flags else ())


def _fresh(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _derived(
    engine: GraphEngine,
    body: Callable[..., Any],
    role: str,
    extra: Sequence[str],
    elementwise: bool,
) -> GraphEngine:
    """An operator that takes the `extra` tensors after those of `engine`."""
    d = engine.definition
    names = [_fresh(name, list(d.signature.parameters)) for name in extra]
    with_parameters(body, (*d.tensors, *names), map(d.signature.parameters.__getitem__, d.keywords))
    definition = define(body, f"{d.qualified_name}_{role}", static=d.static)
    definition = definition.unrecorded(
        elementwise=elementwise, promotion=d.promotion, allow_tf32=d.allow_tf32, fixed=d.fixed
    )
    return engine_for(definition, engine.captures)


def _make(
    engine: GraphEngine, wanted: tuple[int, ...], results: int, elementwise: bool, unused: Unused
) -> GraphEngine:
    count = len(engine.definition.tensors)

    def body(*tensors: Any, **keywords: Any) -> tuple[Value, ...]:
        current().differentiating += 1
        # Inlined in another body, two arguments may be one value, or one may come from the other.
        own = list(tensors[:count])
        for k in wanted:
            if elementwise:
                own[k] = Value(
                    current().expand(own[k].node, *(x.node for x in tensors)), own[k].weak
                )
            (own[k],) = overridden([own[k]], [own[k]], lambda g: (g,))
            current().reads.name_like(own[k], tensors[k])  # for `is`
        result = engine.inline(list(own), keywords)
        outputs = [
            Value(as_output(x)) for x in (result if isinstance(result, tuple) else (result,))
        ]
        # The last results may be flags, which differ from trace to trace, and have no cotangents.
        # An integer may also have stood in for a result that the caller made itself.
        cotangents = [g if g is None or g.type.kind in "fc" else None for g in tensors[count:]]
        given = outputs[:results], cotangents[: len(outputs)], [own[k] for k in wanted]
        with restored(Ambient()):  # a rule of the user's runs outside autocast
            if unused is Unused.ZEROS:
                return gradients(*given)
            return _with_uses(*gradients_and_uses(*given), unused)

    grads = [f"grad{k}" if results > 1 else "grad" for k in range(results)]
    return _derived(engine, body, "backward", grads, elementwise)


def backward_of(
    engine: GraphEngine,
    wanted: tuple[int, ...],
    results: int,
    elementwise: bool = False,
    unused: Unused = Unused.ZEROS,
) -> GraphEngine:
    """It takes the tensors, a cotangent or None for each result, and the keywords. It returns the
    gradients of the `wanted` tensors. An elementwise one leaves them at the broadcast shape."""
    key = (wanted, results, elementwise, unused, CustomGradient.changes)
    if key not in engine.backwards:
        engine.backwards[key] = _make(engine, wanted, results, elementwise, unused)
    return engine.backwards[key]


def forward_of(engine: GraphEngine, wanted: tuple[int, ...]) -> GraphEngine:
    """It takes the tensors, a tangent for each `wanted` one, and the keywords. It returns the
    tangents of the results. The backward pass is linear in its cotangents, and this is the
    gradient of that pass with respect to them."""
    count, elementwise = len(engine.definition.tensors), engine.definition.elementwise

    def body(*tensors: Any, **keywords: Any) -> Any:
        results = as_tuple(engine.inline(list(tensors[:count]), keywords))
        zeros = [fn.zeros_like(Value(as_output(x))) for x in results]
        backward = backward_of(engine, wanted, len(zeros), elementwise)
        cotangents = tuple(range(count, count + len(zeros)))
        transposed = backward_of(backward, cotangents, len(wanted), elementwise)
        return transposed.inline([*tensors[:count], *zeros, *tensors[count:]], keywords)

    if (key := (wanted, CustomGradient.changes)) not in engine.backwards:
        tangents = [f"tangent{k}" for k in wanted]
        engine.backwards[key] = _derived(engine, body, "forward", tangents, elementwise)
    return engine.backwards[key]
