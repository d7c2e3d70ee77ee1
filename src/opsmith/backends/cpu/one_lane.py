"""Writes a kernel as loops of one element at a time, for a processor with no vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.loop import ONE, LoopWriter, Unrolled, designated
from opsmith.backends.cpu.reduction import kept_kernel
from opsmith.backends.cpu.sweep import Across
from opsmith.passes.kernels import Kernel, Reduction
from opsmith.passes.sweeps import split_into_sweeps


@dataclass(frozen=True)
class OneLane:
    kernel: Kernel | Reduction


class _Loop(LoopWriter):
    """Its tile has one column, so its rows may have any stride."""

    streamed = range(0)

    def function(self, name: str) -> list[str]:
        self.vector_bytes = str(self.width)
        return super().function(name)

    def over_columns(self, scope: Scope, body: Callable[[list[Unrolled]], list[str]]) -> list[str]:
        return body([Unrolled(scope.inner("a"), "", ONE)])


class _Sweep(_Loop, Across):
    pass


def _passes(kernel: Kernel | Reduction) -> Iterator[tuple[LoopWriter, tuple[int, ...], bool]]:
    """Each loop, its operands, and whether it runs over the folded loops."""
    if isinstance(kernel, Kernel):
        yield _Loop(kernel), tuple(range(len(kernel.access))), True
        return
    # A stash would need memory that grows with the fold.
    own, checks = split_into_sweeps(kernel.graph, kernel.varies, None, False, True, False), 0
    for sweep in own.sweeps:
        if sweep.prepare:
            yield _Loop(kept_kernel(sweep.prepare)), sweep.prepare.operands, False
        yield _Sweep(sweep, checks), sweep.operands, True
        checks += len(sweep.graph.checks)
    if own.finish:
        yield _Loop(kept_kernel(own.finish), checks), own.finish.operands, False


def most_operands(unit: OneLane) -> int:
    """With a reduction's accumulators."""
    return 1 + max(max(operands) for _, operands, _ in _passes(unit.kernel))


def one_lane_definition(unit: OneLane, name: str) -> list[str]:
    lines, passes = [], []
    for k, (writer, operands, sweeps) in enumerate(_passes(unit.kernel)):
        lines += writer.function(f"{name}_loop{k}")
        lines.append(f"static const u8 {name}_operands{k}[] = {{{str(list(operands))[1:-1]}}};")
        loop, table = f"{name}_loop{k}", f"{name}_operands{k}"
        passes.append(designated(loop=loop, operands=table, count=len(operands), sweeps=sweeps))
    return [
        *lines,
        f"static const OneLane::Pass {name}_passes[] = {{{', '.join(passes)}}};",
        f"static constexpr OneLane {name} = {{{name}_passes, {len(passes)}}};",
    ]
