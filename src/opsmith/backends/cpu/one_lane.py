"""Writes a kernel as loops of one element at a time, for a processor with no vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.loop import ONE, Copy, LoopWriter
from opsmith.backends.cpu.reduction import kept_kernel
from opsmith.backends.cpu.sweep import Across
from opsmith.passes.kernels import Kernel, Reduction
from opsmith.passes.sweeps import split_into_sweeps


@dataclass(frozen=True)
class OneLane:
    kernel: Kernel | Reduction


class _Loop(LoopWriter):
    """Its tile has one column, so its rows may have any stride."""

    streams = False

    def function(self, name: str) -> list[str]:
        self.vector_bytes = str(self.width)
        return super().function(name)

    def over_columns(self, scope: Scope, body: Callable[[list[Copy]], list[str]]) -> list[str]:
        return body([Copy(scope.inner("a"), "", ONE)])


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
    """With a reduction's running results."""
    return 1 + max(max(operands) for _, operands, _ in _passes(unit.kernel))


def one_lane_definition(unit: OneLane, name: str) -> list[str]:
    lines, passes = [], []
    for k, (writer, operands, sweeps) in enumerate(_passes(unit.kernel)):
        lines += writer.function(f"{name}_loop{k}")
        lines.append(f"static const u8 {name}_operands{k}[] = {{{str(list(operands))[1:-1]}}};")
        passes.append(f"{{{name}_loop{k}, {name}_operands{k}, {len(operands)}, {sweeps:d}}}")
    return [
        *lines,
        f"static const OneLane::Pass {name}_passes[] = {{{', '.join(passes)}}};",
        f"static constexpr OneLane {name} = {{{name}_passes, {len(passes)}}};",
    ]
