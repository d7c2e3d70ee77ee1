"""Writes elementwise kernels and reductions in CUDA C++, over `include/gpu_threads.h`."""

import re
from collections.abc import Iterable, Iterator, Sequence

from opsmith.codegen import expressions, headers
from opsmith.codegen.expressions import element_type, literal, storage_type
from opsmith.codegen.loop import braced
from opsmith.codegen.sweep import fold_identity, fold_primitive
from opsmith.cuda.hosted import Hosted
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Check, Node, ordered
from opsmith.ir.native import Header, NativeCall
from opsmith.ir.primitives import PRIMITIVES
from opsmith.passes.groups import FOLDS
from opsmith.passes.kernels import Varies

ENTRIES = ("vectors", "narrow_indices", "wide_indices")  # as `Entry` of native/device.h
_FLUSH_STEPS = 16  # running results start afresh this often, which bounds a sum's error


def _type(dtype: DType) -> str:
    if dtype.kind == "c":
        return storage_type(dtype)
    return "bool" if dtype is BOOL else element_type(dtype.compute)


def _constant(number: float, dtype: DType) -> str:
    return f"{_type(dtype)}({literal(number, dtype)})"


def _users_call(node: Node, args: list[str]) -> str:
    """A functor's constructor takes the scalars, a tensor that is one among them."""
    call: NativeCall = node.attr
    loops, tensors = dict(call.on_gpu), list(call.tensors)
    key = next((key for key in ("CUDAFunctor", "ScalarOnly", "Generic") if key in loops), "")
    for index, special in ((1, "CUDAFunctorOnSelf"), (0, "CUDAFunctorOnOther")):
        if (
            special in loops
            and len(tensors) == 2
            and node.args[tensors[index]].op in ("argument", "const")
        ):
            key = special
            del tensors[index]
    if not key:
        raise expressions.lacking_loop(node, "these CUDA tensors")
    header, function = loops[key]
    name = f"::OPSMITH_JOIN(opsmith, {header.suffix})::{function}"
    if not key.startswith("CUDA"):
        return f"{name}({', '.join(args)})"
    held = ", ".join(arg for index, arg in enumerate(args) if index not in tensors)
    return f"{name}<{_type(node.dtype)}>({held})({', '.join(args[k] for k in tensors)})"


def _for_device(header: Header) -> str:
    """The compiler has no standard headers, and its math needs none."""
    text = re.sub(r"(?m)^[ \t]*#[ \t]*include[ \t]*<.*", "", header.text).replace("std::", "::")
    plain = (
        r"(\btemplate\s*<[^<>]*>)(?!\s*(?:struct|class|using)\b)(?![^({]*__device__)(?=[^=;({]*\()"
    )
    return re.sub(plain, r"\1 __device__", text)


class KernelWriter:
    """An elementwise kernel is a reduction without folds, whose threads each take one step."""

    def __init__(self, hosted: Hosted, on_host: Sequence[bool], varies: Sequence[Varies]) -> None:
        self.hosted, self.graph = hosted, hosted.graph
        arrays = (*self.graph.inputs, *self.graph.outputs)
        there = [k for k in range(len(arrays)) if k >= len(on_host) or not on_host[k]]
        self.slots = {k: slot for slot, k in enumerate(there)}  # among the launch's operands
        self.dtypes = [node.dtype for node in arrays]
        self.by_step = [bool(own & Varies.FOLDED) for own in varies]
        self.names: dict[Node, str] = {}
        self.varying: set[Node] = set()  # along the inner dimensions
        self.stage: dict[Node, int] = {}  # how many stages must end before it is known
        for node in self.graph.nodes():
            self.names[node] = (
                _constant(node.attr, node.dtype) if node.op == "const" else f"v{len(self.names)}"
            )
            self.stage[node] = max((self.stage[a] for a in node.args), default=0) + (
                node.op == "reduce"
            )
            own = (
                self.by_step[node.attr]
                if node.op == "input"
                else not self.varying.isdisjoint(node.args)
            )
            if node.op == "scan" or (own and node.op != "reduce"):
                self.varying.add(node)
        self.folds = [node for node in self.names if node.op in FOLDS]
        self.scans = any(fold.op == "scan" for fold in self.folds)
        sizes = [self.dtypes[k].size for k in self.slots if self.by_step[k]] or [16]
        self.lanes = (
            1
            if self.scans
            else min(16 // min(sizes), max(1, 64 // max(sizes)), 16 if max(sizes) == 1 else 8)
        )
        self.stages: list[bool] = []  # whether each goes over the rows
        self.known: set[Node] = set()  # computed outside every loop

    def _expression(self, node: Node) -> str:
        args = [self.names[arg] for arg in node.args]
        if node.op == "argument":
            return f"host_value<{_type(node.dtype)}>(p, {node.attr})"
        if node.op == "input":
            k = node.attr
            return (
                f"widen(in{k}.at[v])"
                if node in self.varying
                else f"widen(*(const {storage_type(node.dtype)}*)row{k})"
            )
        if node.op == "native":
            return f"{_type(node.dtype)}({_users_call(node, args)})"
        if node.op == "cast" and node.dtype.is_half:
            return f"round_to({storage_type(node.dtype)}{{}}, {args[0]})"
        if node.op in ("cast", "convert"):
            return f"convert<{_type(node.dtype)}>({args[0]})"
        if node.op == "scan":
            term = f"live ? {args[0]} : {self._identity(node)}"
            return f"team.scan({term}, total{self.folds.index(node)}, {self._function(node)})"
        if (libm := PRIMITIVES[node.op].libm) and node.dtype.kind == "f":
            return f"::{libm}{'f' * (node.dtype.size < 8)}({', '.join(args)})"
        return f"{node.op}({', '.join(args)})"

    def _identity(self, fold: Node) -> str:
        return _constant(fold_identity(fold), fold.dtype)

    def _function(self, fold: Node) -> str:
        return f"OPS_FUNCTION({fold_primitive(fold)})"

    def _defined(self, nodes: Iterable[Node]) -> list[str]:
        return [
            f"const auto {self.names[n]} = {self._expression(n)};" for n in nodes if n.op != "const"
        ]

    def _needed(self, roots: Iterable[Node]) -> list[Node]:
        return [n for n in ordered(roots, lambda n: n not in self.known) if n not in self.known]

    def _once(self, roots: Iterable[Node]) -> list[str]:
        """What the roots need that is the same along a row."""
        nodes = [node for node in self._needed(roots) if node not in self.varying]
        self.known.update(nodes)
        return self._defined(nodes)

    def _checks(self, checks: Iterable[Check]) -> list[str]:
        return [
            f"if ({self.names[c.failed]}) stop({expressions.string(c.message)});" for c in checks
        ]

    def _stored(self, k: int) -> str:
        node = self.graph.outputs[k - len(self.graph.inputs)]
        return f"narrow({storage_type(node.dtype)}{{}}, {self.names[node]})"

    def _step(self, roots: Sequence[Node], stores: Sequence[int], rest: list[str]) -> list[str]:
        """The work on `step`. `rest` comes after each element's values."""
        nodes = self._needed(roots)
        loads = [
            f"const auto in{n.attr} = step.template load<{storage_type(n.dtype)}>"
            f"(p.operands[{self.slots[n.attr]}], row{n.attr});"
            for n in nodes
            if n.op == "input"
        ]
        packs = [f"Pack<{storage_type(self.dtypes[k])}, V> out{k};" for k in stores]
        body = [
            *self._defined(nodes),
            *rest,
            *(f"out{k}.at[v] = {self._stored(k)};" for k in stores),
        ]
        written = [f"step.store(p.operands[{self.slots[k]}], row{k}, out{k});" for k in stores]
        return [*loads, *packs, *braced("OPS_UNROLLED(v, V)", body), *written]

    def _rows(self, row: str) -> Iterator[str]:
        for k, slot in self.slots.items():
            yield f"char* const row{k} = row_of(p.g, p.operands[{slot}], {row});"

    def _elementwise(self) -> list[str]:
        roots, stores = self.graph.roots, range(len(self.graph.inputs), len(self.dtypes))
        return [
            "const Place<V, Index> place(p.g);",
            "if (place.row >= p.g.rows) return;",
            *self._rows("place.row"),
            "const Step<V, Index, true> step{p.g, place.first,",
            "    at_most<V>(p.g.length - place.first)};",
            *self._once(roots),
            *self._step(roots, stores, self._checks(self.graph.checks)),
        ]

    def _term(self, fold: Node) -> str:
        name = self.names[fold.args[0]]
        return (
            f"({name} ? i64(step.first + v) : {self._identity(fold)})"
            if fold.attr == "first"
            else name
        )

    def _sweep(
        self,
        roots: Sequence[Node],
        stores: Sequence[int],
        checks: Sequence[Check],
        folds: Sequence[Node],
    ) -> list[str]:
        numbered = [(self.folds.index(fold), fold, fold_primitive(fold)) for fold in folds]
        rest = [
            f"if (v < step.count) part{i} = {op}(part{i}, {self._term(fold)});"
            for i, fold, op in numbered
        ]
        work = self._step(roots, stores, [*self._checks(checks), *rest])
        inner = braced(
            f"for (int n = 0; n < {_FLUSH_STEPS} && first < team.end; n++, "
            "first += team.lanes * V)",
            ["const Step<V, Index, false> step{p.g, first, at_most<V>(team.end - first)};", *work],
        )
        return braced(
            "for (Index first = team.begin + team.lane * V; first < team.end;)",
            [
                *(f"auto part{i} = {self._identity(fold)};" for i, fold, _ in numbered),
                *inner,
                *(
                    f"{self.names[fold]} = {op}({self.names[fold]}, part{i});"
                    for i, fold, op in numbered
                ),
            ],
        )

    def _fold_stage(self, folds: Sequence[Node]) -> list[str]:
        index, roots = len(self.stages), [fold.args[0] for fold in folds]
        self.stages.append(True)
        lines = [
            *self._once(roots),
            *(f"auto {self.names[f]} = {self._identity(f)};" for f in folds),
        ]

        def each(method: str) -> Iterator[str]:
            for fold in folds:
                name = self.names[fold]
                slot, function = self.folds.index(fold), self._function(fold)
                yield f"{name} = team.{method}({slot}, {name}, {function});"

        swept = [*self._sweep(roots, (), (), folds), *each("finish"), "if (p.g.stage >= 0) return;"]
        self.known.update(folds)
        return [
            *lines,
            *braced(f"if (team.runs({index}))", swept),
            *braced("else", list(each("gather"))),
        ]

    def _scan(self, roots: Sequence[Node], stores: Sequence[int]) -> list[str]:
        """Every thread takes every step, since they meet in each."""
        self.stages.append(True)
        step = [
            "const bool live = first + team.lane < team.end;",
            "const Step<V, Index, false> step{p.g, live ? first + team.lane : 0, live};",
        ]
        totals = [f"auto total{i} = {self._identity(fold)};" for i, fold in enumerate(self.folds)]
        before = [*self._once(roots), *totals]
        checks = [f"if (live) {line}" for line in self._checks(self.graph.checks)]
        head = "for (Index first = 0; first < p.g.length; first += team.lanes)"
        return [*before, *braced(head, [*step, *self._step(roots, stores, checks)])]

    def _reduction(self) -> list[str]:
        lines = ["const Team<Index> team(p.g);", *self._rows("team.row")]
        first = len(self.graph.inputs)
        outputs = dict(enumerate(self.graph.outputs, first))
        if self.scans:
            return [*lines, *self._scan(self.graph.roots, list(outputs))]
        for stage in sorted({self.stage[fold] for fold in self.folds}):
            lines += self._fold_stage([fold for fold in self.folds if self.stage[fold] == stage])
        full = [k for k in outputs if self.by_step[k]]
        checks = [check for check in self.graph.checks if check.failed in self.varying]
        others = [check for check in self.graph.checks if check not in checks]
        lines += self._once(self.graph.roots)
        if roots := [*(outputs[k] for k in full), *(check.failed for check in checks)]:
            lines += braced(
                f"if (team.runs({len(self.stages)}))", self._sweep(roots, full, checks, ())
            )
            self.stages.append(True)
        if kept := [k for k in outputs if k not in full] or others:
            last = [
                f"*({storage_type(self.dtypes[k])}*)row{k} = {self._stored(k)};"
                for k in outputs
                if k not in full
            ]
            head = f"if (team.runs({len(self.stages)}) && team.live && team.lane == 0)"
            # An output may be an input that other lanes have yet to read.
            lines += ["__syncthreads();", *braced(head, [*self._checks(others), *last])] * bool(
                kept
            )
            self.stages.append(False)
        return lines

    def source(self) -> str:
        body = self._reduction() if self.folds else self._elementwise()
        launch = f"Launch<{len(self.slots)}, {len(self.hosted.values)}>"
        lines = braced(
            f"template <int V, class Index> OPS_DEVICE void run(const {launch}& p)", body
        )
        # A reduction across rows takes one element a step, in the wide kernel too.
        wide = f"run<{self.lanes}, i64>(p);"
        wide = f"p.g.across ? run<1, i64>(p) : {wide}" if self.folds and self.lanes > 1 else wide
        calls = (f"run<{self.lanes}, i32>(p);", "run<1, i32>(p);", wide)
        users = {header for n in self.names if n.op == "native" for _, (header, _) in n.attr.on_gpu}
        return _unit(launch, lines, calls, users)


def _unit(launch: str, lines: list[str], calls: Sequence[str], users: Iterable[Header] = ()) -> str:
    head = 'extern "C" __global__ void __launch_bounds__(kBlockThreads)'
    entries = [
        f"{head} {name}(const {launch} p) {{ {call} }}"
        for name, call in zip(ENTRIES, calls, strict=True)
    ]
    own = sorted(headers.renamed(header, _for_device(header)) for header in users)
    printing = "#if !defined(__CUDACC_RTC__)\n#include <stdio.h>\n#include <string.h>\n#endif"
    return "\n".join(
        [
            printing,
            headers.joined(["gpu_threads.h"]),
            *own,
            "namespace opsmith {",
            "",
            *lines,
            *entries,
            "",
            "}",
            "",
        ]
    )


def take_source(size: int) -> str:
    element = f"u{8 * size}" if size < 8 else "Complex<f32>" if size == 8 else "Complex<f64>"
    calls = [f"take<{element}, {index}>(p);" for index in ("i32", "i32", "i64")]
    return _unit("Launch<3, 2>", [], calls)
