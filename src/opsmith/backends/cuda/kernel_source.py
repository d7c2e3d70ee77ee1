"""Writes elementwise kernels and reductions in CUDA C++, over `native/cuda/gpu_threads.h`.

A kernel is a template, which `schedules.py` instantiates for each way of sharing out the work.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from opsmith.backends import headers
from opsmith.backends.cpp import (
    braced,
    element_type,
    fold_identity,
    fold_of,
    fold_primitive,
    literal,
    storage_type,
    string,
)
from opsmith.backends.cuda import user_code
from opsmith.backends.cuda.host_values import HostSplit
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Check, Node, ordered
from opsmith.ir.iteration import Iterate, Lookup
from opsmith.ir.leaves import HostValue, Input
from opsmith.ir.native import NativeCall
from opsmith.ir.primitives import CAST, CONVERT, Primitive
from opsmith.ir.regions import Region, with_regions
from opsmith.ir.structural import Fold, Reduce, Scan
from opsmith.passes.kernels import Varies

_EACH_ROW = "OPS_UNROLLED(v, R)"
_FOR_BOOLS = {
    **dict.fromkeys(("add", "maximum"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum"), "bitwise_and"),
}
_PRINTING = "#if !defined(__CUDACC_RTC__)\n#include <stdio.h>\n#include <string.h>\n#endif"


def device_headers(names: Sequence[str]) -> str:
    return f"{_PRINTING}\n{headers.joined(names)}"


def _type(dtype: DType) -> str:
    if dtype.kind == "c":
        return storage_type(dtype)
    return "bool" if dtype is BOOL else element_type(dtype.compute)


def _constant(number: float, dtype: DType) -> str:
    return f"{_type(dtype)}({literal(number, dtype)})"


def operation(node: Node, args: Sequence[str]) -> str:
    """A primitive on one element."""
    if isinstance(node.op, Primitive) and node.op.libm and node.dtype.kind == "f":
        return f"::{node.op.libm}{'f' * (node.dtype.size < 8)}({', '.join(args)})"
    if node.op is CAST and node.dtype.is_half:
        return f"round_to({storage_type(node.dtype)}{{}}, {args[0]})"
    if node.op in (CAST, CONVERT):
        return f"convert<{_type(node.dtype)}>({args[0]})"
    return f"{node.op.name}({', '.join(args)})"


def _index(array: Node) -> int:
    assert isinstance(array.op, Input)
    return array.op.index


def _identity(fold: Node) -> str:
    return _constant(fold_identity(fold), fold.dtype)


def _function(fold: Node) -> str:
    return f"OPS_FUNCTION({fold_primitive(fold)})"


def _each_step(
    lines: list[str], before: Sequence[str] = (), after: Sequence[str] = ()
) -> list[str]:
    step = ["const auto step = t.step(round, h);", *before]
    return braced("OPS_UNROLLED(h, H)", [*step, *braced("OPS_UNROLLED(v, V)", lines), *after])


@dataclass
class _Sweep:
    """One pass over the inner dimensions."""

    folds: Sequence[Node] = ()
    stores: Sequence[int] = ()
    checks: Sequence[Check] = ()
    inputs: list[Node] = field(default_factory=list)  # those that vary along it


class KernelWriter:
    """An elementwise kernel is a reduction without folds, whose threads each take one round. In an
    epilogue, the launch's first two operands are the factors, and the first input is their product.
    """

    def __init__(
        self,
        split: HostSplit,
        on_host: Sequence[bool],
        varies: Sequence[Varies],
        is_epilogue: bool = False,
    ) -> None:
        self.split, self.graph, self.varies = split, split.graph, varies
        self.is_epilogue = is_epilogue
        self.arrays = (*self.graph.inputs, *self.graph.outputs)
        there = [k for k in range(len(self.arrays)) if k >= len(on_host) or not on_host[k]]
        self.slots = {
            k: slot for slot, k in enumerate(there, is_epilogue)
        }  # among the launch's operands
        self.names: dict[Node, str] = {}
        self.varying: set[Node] = set()  # along the inner dimensions
        self.stage: dict[Node, int] = {}  # how many sweeps must end before it is known
        for node in self.graph.nodes():
            self._classify(node)
        self.folds = [node for node in self.names if isinstance(node.op, Fold)]
        self.scans = any(isinstance(fold.op, Scan) for fold in self.folds)
        self.sweeps = list(self._sweeps())
        self.known: set[Node] = set()  # computed outside every loop

        read = [node for sweep in self.sweeps for node in sweep.inputs]
        # A weight, which all rows share, comes from the cache as fast as from anywhere.
        self.kept = [
            x for x in dict.fromkeys(read) if read.count(x) > 1 and varies[_index(x)] is Varies.BOTH
        ]
        self.kept_bytes = [0, *accumulate(node.dtype.size for node in self.kept)]
        sizes = [self.arrays[k].dtype.size for k in self.slots if self._by_step(k)] or [16]
        self.width = min(16 // min(sizes), max(1, 64 // max(sizes)), 16 if max(sizes) == 1 else 8)
        self.steps = self._steps(set(read))

    def _by_step(self, k: int) -> bool:
        return bool(self.varies[k] & Varies.FOLDED)

    def _classify(self, node: Node) -> None:
        reduces = isinstance(node.op, Reduce)
        if isinstance(node.op, Input):
            varies = self._by_step(node.op.index)
        else:
            varies = not reduces and not self.varying.isdisjoint(node.args)
        if varies or isinstance(node.op, Scan):
            self.varying.add(node)
        name = f"v{len(self.names)}" + "[v]" * (node not in self.varying)
        self.names[node] = name if node.number is None else _constant(node.number, node.dtype)
        self.stage[node] = max((self.stage[a] for a in node.args), default=0) + reduces

    def _sweeps(self) -> Iterator[_Sweep]:
        reductions = [fold for fold in self.folds if isinstance(fold.op, Reduce)]
        sweeps = [
            _Sweep([fold for fold in reductions if self.stage[fold] == stage])
            for stage in sorted({self.stage[fold] for fold in reductions})
        ]
        outputs = range(len(self.graph.inputs), len(self.arrays))
        stores = [k for k in outputs if self._by_step(k) or not reductions]
        checks = [c for c in self.graph.checks if c.failed in self.varying or not reductions]
        for sweep in (*sweeps, *[_Sweep((), stores, checks)] * bool(stores or checks)):
            needed = ordered(self._roots(sweep), self.varying.__contains__)
            sweep.inputs = [x for x in needed if isinstance(x.op, Input) and x in self.varying]
            yield sweep

    def _roots(self, sweep: _Sweep) -> list[Node]:
        terms = (fold.args[0] for fold in sweep.folds)
        return [*terms, *(self.arrays[k] for k in sweep.stores), *(c.failed for c in sweep.checks)]

    def _steps(self, inputs: set[Node]) -> int:
        """Enough loads in flight to fill the memory's pipeline, within a thread's registers."""
        if self.folds:
            words = sum(-(-node.dtype.compute.size // 4) for node in inputs)
            return max(1, min(4, 96 // (self.width * max(words, 1))))
        return 2 if self.width * sum(node.dtype.size for node in inputs) <= 48 else 1

    @property
    def stages(self) -> list[bool]:
        """For each launch of a row in chunks, whether it goes over the chunks."""
        return [True] * len(self.sweeps) + [False] * bool(self._ending())

    def _assigned(
        self, nodes: Iterable[Node], names: dict[Node, str], live: str, head: str
    ) -> list[str]:
        """A loop runs only for an element that is `live`, as another's operands are arbitrary."""
        lines: list[str] = []
        loops: dict[tuple[Region, tuple[Node, ...]], str] = {}
        for node in nodes:
            args = [names[arg] for arg in node.args]
            if isinstance(node.op, Iterate):
                own, key = f"{names[node].removesuffix('[v]')}_", (node.op.trip, node.args)
                if loops.setdefault(key, own) == own:
                    lines += self._loop(node.op.trip, own, f"{live} && {args[0]}", args[1:])
                value = f"{loops[key]}s{node.op.part}"
            else:
                value = self._expression(node, args)
            lines.append(f"{head}{names[node]} = {value};")
        return lines

    def _loop(self, trip: Region, prefix: str, begins: str, given: list[str]) -> list[str]:
        graph, state = trip.graph, [f"{prefix}s{k}" for k in range(len(trip.state))]
        names = {
            x: f"{prefix}{k}" if x.number is None else _constant(x.number, x.dtype)
            for k, x in enumerate(graph.nodes())
        }
        own = [x for x in names if x.args]
        names |= zip(graph.inputs, [*state, *given[len(state) :]], strict=True)
        goes_on, *following = (names[x] for x in graph.outputs)
        body = self._assigned(own, names, "true", "const auto ")
        body += (f"const auto {old}n = {new};" for old, new in zip(state, following, strict=True))
        body += [f"{prefix}on = {goes_on};", *(f"{old} = {old}n;" for old in state)]
        firsts = zip(trip.state, state, given, strict=False)
        lines = [f"{_type(x.dtype)} {name} = {first};" for x, name, first in firsts]
        return lines + braced(f"for (bool {prefix}on = {begins}; {prefix}on;)", body)

    def _expression(self, node: Node, args: list[str]) -> str:
        match node.op:
            case Lookup(table):
                typed = f"(const {storage_type(node.dtype)}*){headers.table_name(table)}"
                return f"widen(({typed})[{args[0]}])"
            case HostValue(index):
                return f"t.template value<{_type(node.dtype)}>({index})"
            case Input(index) if node in self.varying:
                return f"widen(in{index}[h], v)"
            case Input(index):
                return f"widen(*{self._of_row(index)})"
            case NativeCall():
                return user_code.call(node, node.op, args)
            case Scan():
                return "terms[h][v]"
        return operation(node, args)

    def _of_row(self, k: int) -> str:
        return f"t.template of_row<{storage_type(self.arrays[k].dtype)}, {self.slots[k]}>(v)"

    def _per_row(self, node: Node, name: str = "", start: str = "") -> str:
        """Declares a value for each of a thread's rows."""
        name = name or self.names[node].removesuffix("[v]")
        return f"PerRow<S, {_type(node.dtype)}> {name}{f'({start})' * bool(start)};"

    def _needed(self, roots: Iterable[Node]) -> list[Node]:
        nodes = ordered(roots, lambda n: n not in self.known)
        return [n for n in nodes if n not in self.known and n.number is None]

    def _once(self, roots: Iterable[Node]) -> list[str]:
        """What the roots need that is the same along a row."""
        nodes = [node for node in self._needed(roots) if node not in self.varying]
        self.known.update(nodes)
        values = self._assigned(nodes, self.names, "t.live" if self.folds else "true", "")
        return [*map(self._per_row, nodes), *braced(_EACH_ROW, values)] * bool(nodes)

    def _defined(self, roots: Iterable[Node]) -> list[str]:
        nodes = ordered(roots, lambda n: n in self.varying and not isinstance(n.op, Scan))
        own = (node for node in nodes if node in self.varying)
        return self._assigned(own, self.names, "t.has(step, v)", "const auto ")

    def _checks(self, checks: Iterable[Check], live: str) -> Iterator[str]:
        for check in checks:
            number = self.split.checks.index(check) + 1
            message = string(check.message)
            yield f"if ({live} && {self.names[check.failed]}) fail(p.g, {number}, {message});"

    def _fetches(self, sweep: _Sweep) -> Iterator[str]:
        for node in sweep.inputs:
            how = ""
            if node in self.kept:
                first = next(other for other in self.sweeps if node in other.inputs)
                use = "kKeep" if first is sweep else "kKept"
                how = f", {use}, {self.kept_bytes[self.kept.index(node)]}"
            yield f"t.template fetch<{self.slots[_index(node)]}{how}>(in{_index(node)}, round);"
        for node in sweep.inputs if not self.folds else ():
            yield f"t.template transpose<{self.slots[_index(node)]}>(in{_index(node)});"

    def _scanned(self, scan: Node) -> list[str]:
        term = (
            f"terms[h][v] = where(t.has(step, v), {self.names[scan.args[0]]}, {_identity(scan)});"
        )
        return [
            f"{_type(scan.dtype)} terms[H][V];",
            *_each_step([*self._defined(scan.args), term]),
            f"t.scan(terms, carried, {_identity(scan)}, {_function(scan)});",
        ]

    def _term(self, fold: Node) -> str:
        name = self.names[fold.args[0]]
        position = f"{name} ? i64(t.position(step, v)) : {_identity(fold)}"
        return position if fold_of(fold).finds_first else name

    def _rounds(self, sweep: _Sweep) -> list[str]:
        """Running results start afresh in each round, which bounds a sum's error. They select
        rather than branch, so that a later sweep can use the terms again."""
        stores = {k: self.arrays[k] for k in sweep.stores}
        element = [
            *self._defined(self._roots(sweep)),
            *self._checks(sweep.checks, "t.has(step, v)"),
            *(f"out{k}[v] = {self.names[node]};" for k, node in stores.items()),
        ]
        before = [f"{_type(node.dtype)} out{k}[V];" for k, node in stores.items()]
        after = [
            f"t.template store<{self.slots[k]}>(step, narrowed<{storage_type(x.dtype)}>(out{k}));"
            for k, x in stores.items()
        ]
        start, end = [*self._fetches(sweep)], []
        for k, fold in enumerate(sweep.folds):
            name, op, nothing = self.names[fold], fold_primitive(fold), _identity(fold)
            own, part, term = f"own{k}[v]", f"part{k}[v]", self._term(fold)
            start.append(self._per_row(fold, f"part{k}", nothing))
            before.append(self._per_row(fold, f"own{k}", nothing))
            element.append(f"{own} = {op}({own}, where(t.covers(step, v), {term}, {nothing}));")
            after.append(f"{_EACH_ROW} {part} = {op}({part}, where(step.live, {own}, {nothing}));")
            end.append(f"{_EACH_ROW} {name} = {op}({name}, {part});")
        scan = self._scanned(self.folds[0]) if self.scans else []
        body = [*start, *scan, *_each_step(element, before, after), *end]
        return braced("for (int round = 0; round < t.rounds(); round++)", body)

    def _sweep(self, sweep: _Sweep) -> list[str]:
        lines = self._once(self._roots(sweep))
        if self.scans:
            lines.append(self._per_row(self.folds[0], "carried", _identity(self.folds[0])))
        if self.scans or not self.folds:
            return [*lines, *self._rounds(sweep)]

        def each(method: str) -> Iterator[str]:
            for fold in sweep.folds:
                name = self.names[fold].removesuffix("[v]")
                yield f"t.{method}({self.folds.index(fold)}, {name}, {_function(fold)});"

        lines += (self._per_row(fold, start=_identity(fold)) for fold in sweep.folds)
        swept = [*self._rounds(sweep), *each("finish"), "if (t.is_staged()) return;"]
        lines += braced(f"if (t.runs({self.sweeps.index(sweep)}))", swept)
        self.known.update(sweep.folds)
        return [*lines, *(braced("else", list(each("gather"))) if sweep.folds else ())]

    def _ending(self) -> _Sweep | None:
        """What is stored or checked once for each row."""
        last = self.sweeps[-1]
        stores = [
            k for k in range(len(self.graph.inputs), len(self.arrays)) if k not in last.stores
        ]
        checks = [check for check in self.graph.checks if check not in last.checks]
        return _Sweep((), stores, checks) if stores or checks else None

    def _thread(self) -> tuple[str, str]:
        """The class that says what a thread works on, and its header."""
        if self.is_epilogue:
            return "Epilogue", "gpu_gemm.h"
        return ("Team", "gpu_teams.h") if self.folds else ("Thread", "gpu_threads.h")

    def _body(self) -> list[str]:
        inputs = dict.fromkeys(node for sweep in self.sweeps for node in sweep.inputs)
        lines = [
            f"using Own = {self._thread()[0]}<S, Argument>;",
            "constexpr int V = Own::V, H = Own::H, R = Own::R;",
            "const Own t(p, place...);",
            *(f"Pack<{storage_type(node.dtype)}, V> in{_index(node)}[H];" for node in inputs),
        ]
        for sweep in self.sweeps:
            lines += self._sweep(sweep)
        if ending := self._ending():
            last = [
                f"*{self._of_row(k)} = narrow({storage_type(node.dtype)}{{}}, {self.names[node]});"
                for k, node in enumerate(self.arrays)
                if k in ending.stores
            ]
            last += self._checks(ending.checks, "t.live")
            # An output may be an input that other lanes have yet to read.
            lines += [*self._once(self._roots(ending)), "__syncthreads();"]
            lines += braced(f"if (t.leads()) {_EACH_ROW}", last)
        return lines

    def source(self) -> str:
        nodes = with_regions(self.names)
        users = user_code.headers_of(nodes)
        tables = {
            headers.table(x.op.table, "__device__ ") for x in nodes if isinstance(x.op, Lookup)
        }
        own = [self._thread()[1], *["gpu_bodies.h"] * bool(users)]
        text = "\n".join([device_headers(own), *users, *sorted(tables)])
        return unit_source(
            text, self.is_epilogue + len(self.slots), len(self.split.values), self._body()
        )


def unit_source(included: str, operands: int, values: int, body: list[str]) -> str:
    lines = [
        f"using Argument = Launch<{operands}, {values}>;",
        "template <class S, class... Place>",
        *braced("OPS_DEVICE void run(const Argument& p, const Place&... place)", body),
    ]
    return "\n".join([included, "namespace opsmith {", "", *lines, "", "}", ""])


def take_source(size: int) -> str:
    element = f"u{8 * size}" if size <= 4 else "Complex<f32>" if size == 8 else "Complex<f64>"
    return unit_source(device_headers(["gpu_threads.h"]), 3, 2, [f"take<{element}, S>(p);"])


def scatter_source(dtype: DType, combine: Primitive | None) -> str:
    name = combine and (_FOR_BOOLS[combine.name] if dtype is BOOL else combine.name)
    value = f"narrow(x, {name}(widen(old), widen(x)))" if name else "x"
    if name and dtype.kind == "c":
        value = f"complex({name}(old.real, x.real), {name}(old.imag, x.imag))"
    call = f"scatter<{storage_type(dtype)}, S>(p, [](auto old, auto x) {{ return {value}; }});"
    return unit_source(device_headers(["gpu_scatter.h"]), 3, 2, [call])
