"""Writes a reduction kernel in C++: its loops, and the `Reduction` that describes them."""

from dataclasses import replace
from itertools import accumulate, pairwise

from opsmith.backends.cpp import fold_of
from opsmith.backends.cpu import expressions
from opsmith.backends.cpu.along import Along, AlongFolds, AlongScan, AlongSearch, AlongSums, Share
from opsmith.backends.cpu.loop import LoopWriter, designated
from opsmith.backends.cpu.sweep import Across
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import ADD
from opsmith.ir.structural import Scan
from opsmith.passes.kernels import Access, Kernel, Reduction, Sweep, Varies

_EXPONENTS = {4: 0xFF << 23, 8: 0x7FF << 52}


def _nests(reduction: Reduction) -> bool:
    """Whether the driver may fold rows first, and then their results: see reduce_plan.h."""
    searches = any(fold_of(x).finds_first for sweep in reduction.sweeps for x in sweep.fold_nodes)
    return reduction.whole_array and not searches and not reduction.stashes


def _in_rows(sweep: Sweep) -> Sweep:
    return replace(
        sweep, varies=tuple(Varies.BOTH if x & Varies.FOLDED else x for x in sweep.varies)
    )


def _extreme_exponent(reduction: Reduction) -> int | None:
    """For argmax and its kin, where one sweep finds an extreme and the next searches for it."""
    first, last = reduction.sweeps[0], reduction.sweeps[-1]
    if len(reduction.sweeps) != 2 or first.folds != 1 or not AlongSearch.serves(last):
        return None
    # Every search is for an extreme that an earlier sweep found, in this kernel or another.
    dtype = first.graph.outputs[-1].dtype
    return _EXPONENTS[dtype.size] if dtype.kind == "f" else 0


def _shares(reduction: Reduction) -> list[Share]:
    """Each sweep's is in proportion to its time. A search may end at once, and so has none."""
    inputs = reduction.varies[: len(reduction.graph.inputs)]
    large = Varies.BOTH if Varies.BOTH in inputs else Varies.FOLDED
    sizes = {k: reduction.dtypes[k].size for k, varies in enumerate(inputs) if varies == large}
    times = [
        0 if AlongSearch.serves(x) else expressions.cost(x.graph.nodes()) + len(x.operands)
        for x in reduction.sweeps
    ]
    ends = [end / (sum(times) or 1) for end in accumulate(times, initial=0)]
    return [Share(sizes, *pair) for pair in pairwise(ends)]


def _combine(sweep: Sweep) -> Kernel | None:
    """Joins two sets of its accumulators, or of its column sums."""
    totals = sweep.fold_nodes or sweep.graph.outputs[len(sweep.graph.outputs) - sweep.column_sums :]
    inputs = tuple(Node(Input(k), (), x.dtype) for k, x in enumerate(totals * 2))
    outputs = tuple(
        Node(fold_of(x).combine if sweep.folds else ADD, inputs[k :: len(totals)], x.dtype)
        for k, x in enumerate(totals)
    )
    return Kernel(Graph(inputs, outputs), (Access.ELEMENT,) * (3 * len(totals))) if totals else None


def kept_kernel(part: Sweep) -> Kernel:
    """For a pass over the kept positions alone."""
    access = (
        Access.ELEMENT if varies or k >= len(part.graph.inputs) else Access.SCALAR
        for k, varies in enumerate(part.varies)
    )
    return Kernel(part.graph, tuple(access))


def _bytes(name: str, values: tuple[int, ...]) -> str:
    return f"static const u8 {name}[] = {{{', '.join(map(str, values))}}};"


def reduction_definition(reduction: Reduction, name: str) -> list[str]:
    lines: list[str] = []

    def define(writer: LoopWriter | None, label: str) -> str:
        lines.extend(writer.definition(label) if writer else [])
        return label if writer else "{}"

    def over_kept(part: Sweep | None, label: str, first_check: int = 0) -> str:
        if part is None:
            return "{}"
        define(LoopWriter(kept_kernel(part), first_check, unroll=1), label)
        lines.append(_bytes(f"{label}_operands", part.operands))
        return f"{{{label}, {label}_operands}}"

    sweeps, first_check = [], 0
    scans = any(isinstance(node.op, Scan) for node in reduction.sweeps[0].graph.outputs)
    nests, length, shares = _nests(reduction), reduction.length, _shares(reduction)
    if length is not None and length > (1024 if reduction.across else 4096):
        length = None  # it may take several blocks
    for index, sweep in enumerate(map(_in_rows, reduction.sweeps) if nests else reduction.sweeps):
        label = f"{name}_{index}"
        writer = AlongScan if scans else AlongFolds if sweep.folds else Along
        writer = AlongSums if sweep.column_sums else writer
        writer = AlongSearch if AlongSearch.serves(sweep) else writer
        along = writer(sweep, first_check, length, shares[index])
        across = Across(sweep, first_check) if reduction.across or nests else None
        joining = None if scans else _combine(sweep)
        combine = LoopWriter(joining, unroll=1) if joining else None
        fields = designated(
            along=define(along if reduction.along else None, f"{label}_along"),
            across=define(across, f"{label}_across"),
            combine=define(combine, f"{label}_combine"),
            operands=f"{label}_operands",
            folds=sweep.folds,
            prepare=over_kept(sweep.prepare, f"{label}_prepare"),
            searches=any(fold_of(x).finds_first for x in sweep.fold_nodes),
            max_short_row=along.max_short_row,
        )
        lines.append(_bytes(f"{label}_operands", sweep.operands))
        sweeps.append(fields)
        first_check += len(sweep.graph.checks)
    finish = over_kept(reduction.finish, f"{name}_finish", first_check)
    swept = sum(1 << k for k, varies in enumerate(reduction.varies) if varies & Varies.FOLDED)
    exponent = _extreme_exponent(reduction)
    fields = designated(
        sweeps=f"{name}_sweeps",
        sweep_count=len(sweeps),
        finish=finish,
        sizes=f"{name}_sizes",
        swept=f"{swept}ull",
        accumulators=reduction.results,
        stashes=reduction.stashes,
        scans=scans,
        nests=nests,
        finds_extreme=exponent is not None,
        exponent=f"{exponent or 0}ull",
        column_sums=reduction.column_sums,
    )
    return [
        *lines,
        _bytes(f"{name}_sizes", tuple(dtype.size for dtype in reduction.dtypes)),
        f"static const Sweep {name}_sweeps[] = {{{', '.join(sweeps)}}};",
        f"static constexpr Reduction {name} = {fields};",
    ]
