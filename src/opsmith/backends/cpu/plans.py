"""Writes the statements that run a plan inside a procedure."""

from collections.abc import Callable

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import scalars
from opsmith.backends.cpu.nests import Nest
from opsmith.backends.cpu.variables import Variables
from opsmith.backends.program import step_errors, step_words
from opsmith.backends.protocol import StepCode
from opsmith.errors import eager
from opsmith.ir import sizes
from opsmith.ir.layouts import Layout
from opsmith.passes.computes import Compute, Detour
from opsmith.passes.memory import plan_workspace
from opsmith.passes.plan import Plan, Step


def tried(call: str) -> str:
    return f"if (const int status = {call}; OPS_UNLIKELY(status)) return status;"


class PlanWriter:
    def __init__(self, own: Variables, code_of: Callable[[Step], StepCode]) -> None:
        self.own, self.code_of = own, code_of
        self.rare: set[int] = set()  # places in the table, of units that few calls need
        self.step_kinds: set[str] = set()  # of those that go to a driver

    def compute(self, compute: Compute, repeats: bool) -> list[str]:
        own, lines = self.own, []
        for k, (symbol, node) in enumerate((compute.reads | compute.writes).items()):
            lines += own.cell(f"cell{k}", node, symbol in compute.reads)
            lines.append(f"{own.name(symbol)} = (i64)cell{k};")
        if detour := compute.detour:
            lines += self._aimed(compute.plan, detour)
        lines += self._plan(compute.plan, repeats, False)
        if detour and detour.copy:
            lines += braced(
                "if (strays)", self._plan(detour.copy, repeats, detour.hazards is not None)
            )
        for symbol, node in compute.writes.items():
            lines.append(f"{own.value(node)} = {scalars.loaded(node.dtype, own.name(symbol))};")
        return lines

    def _aimed(self, plan: Plan, detour: Detour) -> list[str]:
        """Sets the symbols of the plan's output."""
        own, target, (out,) = self.own, detour.target, plan.outputs
        dense = Layout.dense(0, out.shape, out.dtype, plan.orders.get(0, ()))
        free = [d for d, stride in enumerate(out.strides) if stride != dense.strides[d]]
        address = own.name(*sizes.symbols(out.address))

        def strides(layout: Layout) -> list[str]:
            return [
                f"{own.name(*sizes.symbols(out.strides[d]))} = {own.size(layout.strides[d])};"
                for d in free
            ]

        lines = [f"{address} = {own.size(target.address)};", *strides(target)]
        if not detour.copy:
            return lines
        is_clear = " && ".join(self._apart(target, x) for x in detour.hazards or ()) or "false"
        aside = [*own.allocation("detour", address, dense.bytes), *strides(dense)]
        return [*lines, f"const bool strays = !({is_clear});", *braced("if (strays)", aside)]

    def _apart(self, *pair: Layout) -> str:
        size, extents, strides = self.own.size, [], ["0"]
        for layout in pair:
            long = [(n, x) for n, x in zip(layout.shape, layout.strides, strict=True) if n != 1]
            along = "".join(f".along({size(n)}, {size(stride)})" for n, stride in long)
            extents.append(f"Extent({size(layout.address)}, {layout.dtype.size}){along}")
            strides += (size(stride) for _, stride in long)
        gap, widest = size(pair[0].address - pair[1].address), max(x.dtype.size for x in pair)
        interleaved = f"interleave<{len(strides)}>({gap}, {widest}, {{{', '.join(strides)}}})"
        return f"({extents[0]}.misses({extents[1]}) || {interleaved})"

    def _plan(self, plan: Plan, repeats: bool, is_rare: bool) -> list[str]:
        own, lines = self.own, []
        for symbol, constant in plan.constants.items():
            own.constant(symbol, constant)
        for k, (symbol, dim) in enumerate(plan.held_sizes.items()):
            lines += [
                f"const i64 size{k} = {own.size(dim)};",
                f"{own.name(symbol)} = (i64)&size{k};",
            ]
        slots, slot_of = plan_workspace(plan)
        if slots:
            lines += ["i64 workspace;", *own.allocation("workspace", "workspace", sum(slots))]
        for symbol, slot in slot_of.items():
            lines.append(f"{own.name(symbol)} = workspace + {own.size(sum(slots[:slot]))};")
        for step in plan.steps:
            lines += own.statement(lambda step=step: self._step(step, repeats, is_rare))  # type: ignore[misc]
        return lines

    def _step(self, step: Step, repeats: bool, is_rare: bool) -> list[str]:
        own, first_error = self.own, len(self.own.errors)
        for error in step_errors(step):
            own.status(eager(*error))
        nest = Nest(step, own.size)
        if not ((repeats or isinstance(nest.excess, int)) and nest.is_possible()):
            lines = self._driven(step, first_error, is_rare or step.label == "copy")
        else:
            own.needs(nest.nodes)
            lines = nest.lines(first_error)
            if sizes.bounds(nest.excess)[1] > 0:
                driven = braced("else", self._driven(step, first_error, True))
                lines = [*braced(f"if ({own.size(nest.excess)} <= 0)", lines), *driven]
        if step.label not in ("copy", "start"):
            return lines
        if step.label == "copy":
            return braced(f"if ({own.size(step.shape[-1])})", lines)
        (source,), (to,) = step.reads, step.writes  # a scatter in place has nothing to start from
        pairs = zip((source.address, *source.strides), (to.address, *to.strides), strict=True)
        differs = " || ".join(f"{own.size(a)} != {own.size(b)}" for a, b in pairs)
        return braced(f"if ({differs})", lines) if source.dtype is to.dtype else lines

    def _driven(self, step: Step, first_error: int, is_rare: bool) -> list[str]:
        own, lines, units = self.own, [], []
        self.step_kinds.add(step.kernel.step_kind)
        for unit in self.code_of(step).units:
            if isinstance(unit, int):
                units.append(str(unit))
                continue
            units.append(f"(i64)frame->table[{(place := len(own.table))}]")
            own.table.append(unit)
            if is_rare:
                self.rare.add(place)
                lines += braced(f"if (!{units[-1]})", [tried(f"frame->load(frame, {place})")])
        words = ", ".join(map(str, step_words(step, units, first_error, own.size)))
        return [*lines, f"const i64 words[] = {{{words}}};", tried("frame->step(frame, words)")]
