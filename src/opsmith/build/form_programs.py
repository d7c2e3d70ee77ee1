"""Traces and compiles a built-in operator at the ranks of a form, with every integer unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from opsmith.build.forms import Integers
from opsmith.build.platforms import Device
from opsmith.build.requests import Unbuildable
from opsmith.build.signatures import Signature, backend_for, with_program
from opsmith.errors import OpsmithError
from opsmith.frontend.tracing.body import as_output
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.sizes import Dim, Symbol
from opsmith.library.overloads import Kernels
from opsmith.library.patterns import Found, as_given, counted_by, flattened
from opsmith.operators.definition import define, with_parameters
from opsmith.operators.engine import arguments
from opsmith.operators.engine.function_engine import FunctionEngine


@dataclass(frozen=True)
class Operand:
    index: int
    dtype: DType
    shape: tuple[int | str, ...] | None  # sizes or their names; None for a number


@dataclass(frozen=True)
class Integer:
    index: int


@dataclass(frozen=True)
class Tensors:
    items: tuple[Operand | None, ...]


class Job(NamedTuple):
    kernels: Kernels
    values: tuple[Any, ...]  # for the body, with the three classes above for what is passed
    operands: tuple[Operand, ...]
    integers: tuple[Integers, ...]
    example: int
    only_copies: bool
    targets: tuple[DType | None, ...]  # of the results that are written to an input
    device: Device


def _value(given: Any, inputs: tuple[Value, ...]) -> Any:
    if isinstance(given, Tensors):
        return [_value(item, inputs) for item in given.items]
    if isinstance(given, tuple):
        return tuple(_value(item, inputs) for item in given)
    if isinstance(given, Integer):
        return from_dim(inputs[-1].node.shape[given.index])
    return inputs[given.index] if isinstance(given, Operand) else given


def _attempt(job: Job, counts: int) -> tuple[Signature, bool]:
    """With so many sizes that depend on the data. If it needs more, it only finds the next."""
    body, group = job.kernels.body(), job.kernels.group
    lengths: list[int | None] = []

    def run(*inputs: Value) -> tuple[Value, ...]:
        known: Iterator[Dim] = iter(inputs[-1].node.shape[len(job.integers) :])
        current().data_sizes.counter = lambda number, _: counted_by(next(known, None), number)
        values = [
            as_given(a, _value(x, inputs)) for a, x in zip(body.arguments, job.values, strict=True)
        ]
        try:
            result = values[0] if job.only_copies else body(values)
        except Found as found:
            return (Value(found.args[0].node),)
        parts = [result] if len(group.results) == 1 else result
        parts = [list(x) if isinstance(x, tuple | list) else x for x in parts]
        lengths[:] = (len(x) if isinstance(x, list) else None for x in parts)
        return tuple(Value(as_output(lift(x))) for x in flattened(parts))

    sizes = {n: Symbol(n, 0) for x in job.operands for n in x.shape or () if isinstance(n, str)}
    passed = [*job.integers, *[Integers(least=0)] * counts]
    integers = {Symbol(f"i{k}", x.least): x.example or job.example for k, x in enumerate(passed)}
    shapes = [
        tuple(sizes[n].size if isinstance(n, str) else n for n in x.shape or ())
        for x in job.operands
    ]
    operands = [arguments.Operand(x.dtype, not x.shape, x.shape is None) for x in job.operands]
    names = [*(f"input{x.index}" for x in job.operands), "integers"]
    definition = define(with_parameters(run, names, []), str(group.signature.name))
    on_gpu, is_bare = job.device == "cuda", job.device == "bare"
    engine = FunctionEngine(definition.unrecorded(promotion=TORCH, on_gpu=on_gpu, is_bare=is_bare))
    trace = engine.tracer.for_any(
        (*operands, arguments.Operand(BOOL, False)),
        dict(zip(names, [*shapes, tuple(x.size for x in integers)], strict=True)),
        dict.fromkeys(sizes.values(), job.example) | integers,
    )
    dtypes = natural = tuple(node.dtype for node in trace.graph.outputs)
    if lengths and len(natural) == len(job.targets):
        dtypes = tuple(target or own for target, own in zip(job.targets, natural, strict=True))
    signature = Signature(
        ranks=tuple(len(node.shape) for node in trace.graph.outputs),
        inputs=len(names),
        outputs=dtypes,
        results=tuple(lengths),
        promotion=TORCH.name,
        reached=trace.graph.reached,
    )
    backend = backend_for(job.device, engine, (*(x.shape is None for x in job.operands), False))
    program = engine.program(trace, dtypes * (dtypes != natural), backend)
    return with_program(signature, program), not lengths


@lru_cache(maxsize=4096)  # an operator's variants come one after another, and share these
def _outcome(job: Job) -> list[Signature] | OpsmithError:
    finders: list[Signature] = []
    while True:
        try:
            signature, finds = _attempt(job, len(finders))
        except OpsmithError as error:
            return error.with_traceback(None)
        if not finds:
            return [signature, *finders]
        if job.device == "cuda":
            return Unbuildable("the size of its result depends on the data, which a GPU holds")
        finders.append(signature)


def compiled(job: Job) -> list[Signature]:
    """The program, and then a finder for each size that depends on the data. They lack items."""
    if isinstance(outcome := _outcome(job), OpsmithError):
        raise outcome
    return outcome
