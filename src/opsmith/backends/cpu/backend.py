"""The CPU's back end."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from opsmith import settings
from opsmith.backends.cpu import expressions, units
from opsmith.backends.cpu.compiler import in_parallel
from opsmith.backends.cpu.loader import load
from opsmith.backends.cpu.table import Table
from opsmith.backends.cpu.units import (
    DirectConv,
    Gemm,
    NarrowGemm,
    Quantised,
    Softmax,
    Sparse,
    Template,
    Unit,
    Unpack,
    Winograd,
)
from opsmith.backends.protocol import Compiled, Program, StepCode
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution, Correlation
from opsmith.ir.dtypes import UINT16, DType
from opsmith.ir.indexed import Columns, GroupedMatmul, Routine, TakeAlong
from opsmith.ir.sparse import SparseProduct
from opsmith.ir.structural import Anchor, Attention, Take
from opsmith.native_tables import constant
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Access, Kernel, Product, Standalone
from opsmith.passes.panels import PACKED_BYTES
from opsmith.passes.plan import Plan, Step

Job = tuple[str, tuple[str, ...]]  # a source, and further flags for its compiler
_SMALL_K = constant("kSmallK", "abi.h")
_LONG_ROW = constant("kLongRow", "abi.h")
_LIGHT = 40  # instructions, past which a buffer's cost is not worth compiling a second loop


def _attention(op: Attention, dtypes: Sequence[DType]) -> list[Unit]:
    _, keys, values, *mask, result = dtypes
    is_lossy = bool(op.precision and op.precision.is_lossy)
    softmax = Softmax(result, mask[0] if mask else None, op.scale, op.causal, is_lossy)
    first = NarrowGemm(keys, packs=True) if op.precision else Gemm(keys, result)
    return [
        softmax,
        first,
        first if is_lossy else Gemm(values, result),
    ]


def _routine(op: Routine, dtypes: Sequence[DType]) -> list[Unit]:
    return [Template(op, UINT16 if dtypes[-2].is_half else dtypes[-2])]


# What the driver of each operation that stands alone gets. Take's needs only an element's size.
_STANDALONE: dict[type[Anchor], Callable[[Any, Sequence[DType]], Sequence[Unit | int]]] = {
    Attention: _attention,
    Correlation: lambda op, dtypes: [
        Gemm(dtypes[0], dtypes[0].compute),
        0 if op.groups == 1 else DirectConv(dtypes[0], dtypes[0]),
    ],
    Columns: lambda op, dtypes: [Unpack(op.bits, op.group, dtypes[0], dtypes[-1])],
    SparseProduct: lambda op, dtypes: [Sparse(op.combine, dtypes[0], dtypes[-1])],
    Take: lambda op, dtypes: [dtypes[0].size],
    TakeAlong: lambda op, dtypes: [dtypes[0].size],
}


def load_units(items: Sequence[Unit], *first: Job) -> list[int]:
    """The address of each, after those of any other sources. Equal ones share their code, and
    several compile at once."""
    jobs = [*first, *((units.source({"entry": unit}), ()) for unit in items)]
    distinct = list(dict.fromkeys(jobs))
    if settings.debug():
        print(*(units.generated_part(text) for text, _ in distinct), sep="\n", file=sys.stderr)
    if len(distinct) < 2:
        return [load(*job) for job in distinct] * len(jobs)
    with in_parallel(lambda job: load(*job), distinct) as loaded:
        addresses = dict(zip(distinct, loaded, strict=True))
    return [addresses[job] for job in jobs]


def _microkernels(kernel: Product, step: Step) -> list[Unit | int]:
    dtype = step.reads[1].dtype
    if kernel.dots and isinstance(kernel.op, Convolution):
        return [NarrowGemm(kernel.a), 0, 0]
    if kernel.dots:
        return [NarrowGemm(kernel.a, packs=kernel.b is not None)]
    if not isinstance(kernel.op, Convolution):
        quantised = Quantised(kernel.bits, kernel.a, dtype.size == 4, kernel.rounds_left)
        own = quantised if kernel.bits else Gemm(dtype, kernel.acc)
        return [own, kernel.bits] if isinstance(kernel.op, GroupedMatmul) else [own]
    channels, groups = step.parameters[:2]
    k = sizes.product([channels, *(axis.taps for axis in kernel.op.axes)])
    excesses = step.shape[1] - groups * (PACKED_BYTES // dtype.size - 1), k - groups * _SMALL_K
    is_thin = any(sizes.bounds(excess)[0] <= 0 for excess in excesses)
    direct = DirectConv(kernel.a, kernel.acc) if is_thin else 0
    return [Gemm(dtype, kernel.acc), direct, Winograd(dtype) if kernel.winograd else 0]


def _with_row_operands(kernel: Kernel, step: Step) -> Kernel:
    """An input that is broadcast along long rows is read once for each, as a channel's scale is.
    For short ones, the driver repeats it in a buffer."""
    rows = [
        k
        for k, x in enumerate(step.reads)
        if kernel.access[k] is Access.ELEMENT and x.strides[:1] == (0,) and any(x.strides)
    ]
    if not rows:
        return kernel
    loops = range(len(step.shape))
    inner = takewhile(lambda d: all(step.reads[k].strides[d] == 0 for k in rows), loops)
    shortest, longest = sizes.bounds(sizes.product(step.shape[d] for d in inner))
    access = tuple(Access.ROW if k in rows else x for k, x in enumerate(kernel.access))
    if shortest >= _LONG_ROW:
        return replace(kernel, access=access)
    is_light = expressions.cost(kernel.graph.nodes()) <= _LIGHT
    return replace(kernel, by_rows=access) if longest >= _LONG_ROW and is_light else kernel


def code_of(step: Step) -> StepCode:
    kernel = step.kernel
    if isinstance(kernel, Standalone):
        return StepCode(_STANDALONE.get(type(kernel.op), _routine)(kernel.op, kernel.dtypes))
    kernel = _with_row_operands(kernel, step) if isinstance(kernel, Kernel) else kernel
    shared = _microkernels(kernel, step) if isinstance(kernel, Product) else []
    return StepCode([kernel, *shared], [check for part in kernel.graphs for check in part.checks])


class Cpu:
    policy = Policy()

    def code(self, plan: Plan) -> list[StepCode]:
        return list(map(code_of, plan.kernel_steps()))

    def elementwise_code(self, kernel: Kernel) -> StepCode:
        return StepCode([kernel], kernel.graph.checks)

    def source(self, items: Sequence[Unit], /) -> str:
        return units.source({f"kernel{index}": unit for index, unit in enumerate(items)})

    def link(self, name: str, program: Program) -> Compiled:
        own = {k: x for k, x in enumerate(program.table) if not isinstance(x, Constant)}
        addresses = dict(zip(own, load_units(list(own.values())), strict=True))
        constants = [x if isinstance(x, Constant) else None for x in program.table]
        return _linked(name, replace(program, table=[]), Table(constants, addresses))


def _linked(name: str, program: Program, table: Table) -> Compiled:
    return Compiled.of_program(name, program, table.addresses.tolist(), (program, table))


def stored(compiled: Compiled) -> tuple[Any, ...]:
    """For the disk cache. It is a program, or one elementwise kernel."""
    if compiled.keep_alive is None:
        return replace(compiled, address=0), None, Table([None], {0: compiled.address}).stored()
    program, table = compiled.keep_alive[-1]
    return compiled.name, program, table.stored()


def restored(data: tuple[Any, ...]) -> Compiled | None:
    first, program, items = data
    if (table := Table.restored(items)) is None:
        return None
    own: Compiled = (
        _linked(first, program, table)
        if program
        else replace(first, address=int(table.addresses[0]))
    )
    return own


CPU = Cpu()
