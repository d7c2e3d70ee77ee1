"""Traces an FX graph of PyTorch's operators into the current trace."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.symbol import SymT, symbol_is_type

from opsmith.errors import InvalidValueError, TraceError
from opsmith.frameworks.torch import experts, fakes
from opsmith.frameworks.torch.bodies import BODIES
from opsmith.frameworks.torch.registration import registered
from opsmith.frameworks.torch.traced_operators import CALLBACK
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, has_values, lift
from opsmith.ir.dtypes import BOOL, INT64, as_dtype
from opsmith.library.aten import resampling
from opsmith.library.library import aten
from opsmith.library.names import runners_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# They give no value.
CHECKS = "_assert_scalar", "_assert_async"
_ASSERTIONS = (*CHECKS, "_assert_tensor_metadata", "sym_constrain_range_for_size")


def _traced(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda *args: (getattr(fn, name) if has_values(args) else plain)(*args)


def _chosen(test: Any, yes: Any, no: Any) -> Any:
    return fn.where(test, yes, no) if isinstance(test, Value) else yes if test else no


_SYMPY: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv},
    **{"CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod},
    **{"Max": _traced(max, "maximum"), "Min": _traced(min, "minimum")},
    **{"IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv, "FloatPow": operator.pow},
    **{
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "And": operator.and_,
        "Or": operator.or_,
    },
    **{"StrictLessThan": operator.lt, "LessThan": operator.le},
    **{"StrictGreaterThan": operator.gt, "GreaterThan": operator.ge},
}
_UNARY: dict[str, Callable[..., Any]] = {
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
    "Identity": lambda x: x,
    "Not": lambda x: ~lift(x),
}
_ROUNDINGS = {
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "RoundToInt": "round",
}


def _is_data(symbol: Any) -> bool:
    """Whether it depends on the data, as `x.item()` does."""
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def _rounded(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """A size that went through floats. Unless it is one size scaled, the trace fixes its sizes."""
    factor, rest = expression.args[0].as_coeff_Mul()
    if (
        expression.func.__name__ in ("TruncToInt", "FloorToInt")
        and not any(map(_is_data, expression.free_symbols))
        and rest.func.__name__ == "ToFloat"
        and factor > 0
    ):
        size = as_dim(evaluate(rest.args[0], symbols))
        return from_dim(resampling.scaled(size, float(factor)))
    if any(map(_is_data, expression.free_symbols)):
        rounding = getattr(fn, _ROUNDINGS[expression.func.__name__])
        whole = astype(rounding(lift(evaluate(expression.args[0], symbols))), INT64)
        return from_dim(regions.size_of(whole, "item"))
    fixed = {x: operator.index(evaluate(x, symbols)) for x in expression.free_symbols}
    return int(expression.subs(fixed))


def evaluate(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """One of PyTorch's symbolic numbers, as a body's own size or number."""
    if expression in symbols:
        return symbols[expression]
    if expression.is_Integer or expression.is_Float:
        return (int if expression.is_Integer else float)(expression)
    if expression.is_Boolean and expression.is_Atom and not expression.is_Symbol:
        return bool(expression)
    if (name := type(expression).__name__) in _ROUNDINGS:
        return _rounded(expression, symbols)
    args = [evaluate(arg, symbols) for arg in expression.args]
    if name == "ExprCondPair":
        return args
    if name == "Piecewise":  # whose last condition is True
        return reduce(lambda rest, x: _chosen(x[1], x[0], rest), args[-2::-1], args[-1][0])
    if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] > 0:
        return reduce(operator.mul, args[:1] * args[1])
    if name in _UNARY:
        return _UNARY[name](*args)
    if name not in _SYMPY:
        raise TraceError(f"the size {expression} is not supported")
    return reduce(_SYMPY[name], args)


def name_of(target: Any) -> str:
    return str(target._schema.name.partition("::")[2]) if hasattr(target, "_schema") else ""


def _inline_registered(target: Any, *args: Any, **kwargs: Any) -> Any:
    tensors, keywords = registered[target].unpack(args, kwargs)
    return registered[target].engine(*tensors, **keywords)


def lowering(target: Any) -> Callable[..., Any] | None:
    if target is operator.getitem:
        return lambda items, index: items[index]
    if target in registered:
        return partial(_inline_registered, target)
    if target is CALLBACK:
        return lambda index, *tensors: current().python.callbacks[index](*tensors)
    if target in BODIES:
        return BODIES[target]
    if own_rule := experts.LOWERINGS.get(str(target)):
        return own_rule
    if getattr(target, "namespace", None) != "aten":
        return None
    name = name_of(target)
    if name in _ASSERTIONS:
        return lambda *args, **kwargs: None
    own = f"aten::{name}.{target._overloadname}"
    if (
        target._schema.is_mutable
        or is_random(target)
        or not (runner := runners_of(aten()).get(own.removesuffix(".default")))
    ):
        return None
    return partial(_call, runner)


def is_random(target: Any) -> bool:
    """Attention and dropout are only when they are told to be, and refuse that themselves."""
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return is_seeded and name_of(target) not in ("scaled_dot_product_attention", "dropout")


def computes_nothing(target: Any) -> bool:
    """A view, or a factory that reads no data."""
    if getattr(target, "namespace", None) != "aten":
        return False
    is_factory = any(argument.name == "pin_memory" for argument in target._schema.arguments)
    return (
        target.is_view
        or name_of(target) == "_unsafe_view"
        or (is_factory and name_of(target) != "_to_copy")
    )


def traced_device() -> str:
    """Where PyTorch takes the body's tensors to be."""
    return "cuda" if current().on_gpu and torch.backends.cuda.is_built() else "cpu"  # type: ignore[no-untyped-call]


def _call(runner: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        runner.name == "aten::_to_copy"
        and (device := kwargs.get("device"))
        and device.type != traced_device()
    ):
        raise TraceError("a tensor cannot move to another device inside an operator")
    if kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        del kwargs["memory_format"]  # a graph's values have no order in memory
    values = runner.bound(args, kwargs)
    return runner.traced(values) if runner.kernels.body().is_plain else runner.run(values)


def _in_storage(
    fake: torch.Tensor, x: Value, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """The arguments of as_strided, for `x` in the order that PyTorch has it in memory."""
    order = fakes.memory_order(fake)
    if not fake.permute(order).is_contiguous() or (
        storage_offset is not None and fakes.hint(fake.storage_offset())
    ):
        raise TraceError("as_strided may reach elements that are not in its input")
    return x.transpose(order), size, stride, storage_offset


def bind_sizes(fake: Any, value: Any, symbols: dict[Any, Any]) -> None:
    """Notes which symbols a tensor's sizes, or a number, give."""
    pairs = (
        zip(fake.shape, value.shape, strict=True)
        if isinstance(fake, torch.Tensor)
        else [(fake, value)]
    )
    for size, own in pairs:
        if isinstance(size, SYMBOLIC):
            symbols.setdefault(size.node.expr, own)


def _checked(node: fx.Node, result: Any) -> Any:
    """A difference from PyTorch would otherwise show only as wrong numbers."""
    fake = node.meta.get("val")
    if isinstance(fake, torch.Tensor):
        result = Value(lift(result).node)
        rank = result.ndim if current().elementwise else fake.dim()
        if (result.type, result.ndim) != (as_dtype(fake.dtype), rank):
            raise TraceError(
                f"{node.target} should give {fake.dtype} of rank {fake.dim()}, not {result}"
            )
    return result


def value_of(node: fx.Node, values: Mapping[fx.Node, Any], symbols: Mapping[Any, Any]) -> Any:
    fake = node.meta.get("val")
    return (
        evaluate(fake.node.expr, symbols) if isinstance(fake, SYMBOLIC) else values.get(node, fake)
    )


def run_nodes(
    nodes: Iterable[fx.Node], values: dict[fx.Node, Any], symbols: Mapping[Any, Any]
) -> None:
    """Adds each node's value to `values`. A size comes from its expression, not from its node."""
    value = partial(value_of, values=values, symbols=symbols)
    with current().following(TORCH):
        for node in nodes:
            if isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
                continue
            if (lower := lowering(node.target)) is None:
                raise TraceError(f"{node.target} is not supported")
            if name_of(node.target) in CHECKS:
                condition, message, *_ = *fx.node.map_arg(node.args, value), "an assertion failed"
                is_tensor = name_of(node.target) == "_assert_async"
                holds = astype(lift(condition), BOOL) if is_tensor else condition
                insist(holds, str(message), RuntimeError if is_tensor else InvalidValueError)
            elif name_of(node.target) not in _ASSERTIONS:
                given: Any = fx.node.map_arg((node.args, node.kwargs), value)
                args, kwargs = given
                if name_of(node.target).startswith("as_strided"):
                    args, kwargs = (
                        _in_storage(node.all_input_nodes[0].meta["val"], *args, **kwargs),
                        {},
                    )
                values[node] = _checked(node, lower(*args, **kwargs))


def unsupported(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    calls = (node for node in nodes if node.op == "call_function")
    return [
        n
        for n in calls
        if not isinstance(n.meta.get("val"), (*SYMBOLIC, int, float)) and lowering(n.target) is None
    ]
