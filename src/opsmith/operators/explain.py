"""What `.explain()` reports."""

import linecache
from collections.abc import Mapping
from dataclasses import dataclass

from opsmith.ir import sizes
from opsmith.ir.graph import Location
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.memory import plan_workspace
from opsmith.passes.plan import Plan


def _amount(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


@dataclass(frozen=True, repr=False)
class KernelReport:
    kind: str  # map, reduce, scan, matmul, take or copy
    loops: tuple[int, ...]  # outermost first
    lines: tuple[Location, ...]
    bytes_read: int
    bytes_written: int
    reason: str  # why it is not part of an earlier kernel

    def __repr__(self) -> str:
        moved = f"reads {_amount(self.bytes_read)}, writes {_amount(self.bytes_written)}"
        lines = (
            f"\n  {line}: {linecache.getline(*line).strip()}".rstrip(": ") for line in self.lines
        )
        return f"{self.kind} over {list(self.loops)}: {moved}{''.join(lines)}\n  why: {self.reason}"


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    kernels: tuple[KernelReport, ...]
    workspace_bytes: int

    def __repr__(self) -> str:
        between = _amount(self.workspace_bytes)
        head = f"{self.name}: {len(self.kernels)} kernel(s), {between} between them"
        return "\n".join([head, *(f"kernel {i}: {k}" for i, k in enumerate(self.kernels, 1))])


def explain(name: str, plan: Plan, values: Mapping[Symbol, Dim]) -> Explanation:
    """`values` has the sizes and strides of a call's inputs."""

    def number(dim: Dim) -> int:
        value = sizes.substitute(dim, values)
        assert isinstance(value, int)
        return value

    kernels: list[KernelReport] = []
    for step in plan.steps:
        loops = tuple(map(number, reversed(step.shape)))
        if step.label == "copy" and loops[0] == 0:
            continue
        read, written = (sum(number(x.bytes) for x in side) for side in (step.reads, step.writes))
        reason = step.reason if kernels else "it is the first kernel"
        loops = loops[step.label == "copy" :]
        kernels.append(
            KernelReport(step.label, loops, tuple(sorted(step.lines)), read, written, reason)
        )
    return Explanation(name, tuple(kernels), sum(map(number, plan_workspace(plan)[0])))
