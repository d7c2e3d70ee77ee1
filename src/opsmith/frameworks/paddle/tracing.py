"""Bodies that are written in Paddle's operations: `framework="paddle"`."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.convert_call_func import convert_call

from opsmith.errors import TraceError
from opsmith.frameworks.paddle.lowerings import ON_NUMBERS, ON_TENSORS, tensor
from opsmith.frameworks.paddle.reachable import guard_all
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_tuple, lift
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.engine.outputs import from_tuple

_tracing = threading.Lock()  # Paddle's static mode belongs to the whole process
_ENDS = ("pd_op.data", "builtin.parameter", "builtin.shadow_output", "builtin.set_parameter")


def _spec(value: Value, index: int) -> Any:
    # Paddle would show the body an open size as -1. Each new shape is traced again instead, which
    # compiles nothing: our own values keep their symbols.
    shape: Any = list(map(current().shapes.pinned, value.node.shape))
    dtype = TORCH.default(value.type) if value.weak else value.type
    return paddle.static.InputSpec(shape, getattr(paddle, dtype.name), f"x{index}")


def _own_name(operation: Any) -> str:
    name: str = operation.name().partition(".")[2]
    return "split_in_sections" if operation.name() == "pd_op.split" else name  # not `builtin.split`


def _lowered(operation: Any, operands: list[Any]) -> tuple[Any, ...]:
    name, attributes = _own_name(operation), operation.attrs()
    if name in ON_NUMBERS:
        result = ON_NUMBERS[name](*operands, **attributes)
    else:
        result = ON_TENSORS[name](*map(tensor, operands), **attributes)
    if isinstance(result, Value) and result.type is not (
        dtype := as_dtype(operation.result(0).dtype)
    ):
        result = result.astype(dtype)  # Paddle's own word on the dtype counts
    return result if isinstance(result, tuple) else (result,)


def trace_body(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lets Paddle trace `function`, and imports the program. A number is a 0-d tensor to it."""
    values = dict(enumerate((*args, *kwargs.values())))
    given = {index: value for index, value in values.items() if isinstance(value, Value)}

    def run(tensors: list[Any]) -> Any:
        whole = list((values | dict(zip(given, tensors, strict=True))).values())
        converted = convert_call(function)  # type: ignore[no-untyped-call]
        return converted(*whole[: len(args)], **dict(zip(kwargs, whole[len(args) :], strict=True)))

    specs = [_spec(value, index) for index, value in given.items()]
    with _tracing, current().resumed(False):
        static = paddle.jit.to_static(
            paddle.jit.not_to_static(run), [specs], full_graph=True, backend=None
        )
        program = static.concrete_program
    guard_all(function, *kwargs.values())
    operations = list(program.main_program.global_block().ops)
    inner = [operation for operation in operations if operation.name() not in _ENDS]
    if lacking := [
        op.name() for op in inner if _own_name(op) not in ON_NUMBERS.keys() | ON_TENSORS
    ]:
        names = ", ".join(dict.fromkeys(lacking))
        raise TraceError(f"{function.__name__} uses what is not supported: {names}")

    known = {
        symbol.id: lift(captured) for captured, symbol in zip(*program.parameters, strict=True)
    }
    for operation in (operation for operation in operations if operation.name() == "pd_op.data"):
        known[operation.result(0).id] = given[int(operation.attrs()["name"][1:])]
    for operation in inner:
        operands = [
            known.get(x.id) if x.initialized() else None for x in operation.operands_source()
        ]
        results = (result.id for result in operation.results())
        known.update(zip(results, _lowered(operation, operands), strict=False))
    if any(symbol.id not in known for symbol in as_tuple(program.outputs)):
        raise TraceError(f"{function.__name__} returns a secondary result of an operation")
    return from_tuple([tensor(known[symbol.id]) for symbol in as_tuple(program.outputs)])
