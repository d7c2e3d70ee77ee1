"""What `.explain()` reports."""

import linecache
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opsmith.ir import sizes
from opsmith.ir.graph import Location
from opsmith.ir.procedure import Loop, Procedure, PythonCall, walk
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Computation, Compute
from opsmith.passes.memory import plan_workspace
from opsmith.passes.plan import Plan


def _amount(size: Dim) -> str:
    if not isinstance(size, int):
        return f"{size} B"
    count = float(size)
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


@dataclass(frozen=True, repr=False)
class KernelReport:
    kind: str  # map, reduce, scan, matmul, take or copy
    loops: tuple[Dim, ...]  # outermost first
    lines: tuple[Location, ...]
    bytes_read: Dim  # a formula, if it changes as the function runs
    bytes_written: Dim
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
    workspace_bytes: Dim
    notes: tuple[str, ...] = ()  # on loops, and on calls that run in Python

    def __repr__(self) -> str:
        between = _amount(self.workspace_bytes)
        head = f"{self.name}: {len(self.kernels)} kernel(s), {between} between them"
        kernels = (f"kernel {i}: {k}" for i, k in enumerate(self.kernels, 1))
        return "\n".join([head, *self.notes, *kernels])


def explain(name: str, plan: Plan, values: Mapping[Symbol, Dim]) -> Explanation:
    """`values` has the sizes and strides of a call's inputs."""

    def number(dim: Dim) -> Dim:
        return sizes.substitute(dim, values)

    kernels: list[KernelReport] = []
    for step in plan.kernel_steps():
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


def explain_procedure(
    name: str,
    procedure: Procedure[Computation],
    values: Mapping[Symbol, Dim],
    serially: str = "on one thread",
) -> Explanation:
    kernels: list[KernelReport] = []
    notes: list[str] = []
    workspace: Dim = 0
    for item in walk(procedure.body):
        if isinstance(item, Compute):
            part = explain(name, item.plan, values)
            reason = "it starts a statement" if kernels else "it is the first kernel"
            kernels += [replace(x, reason=reason) for x in part.kernels[:1]] + [*part.kernels[1:]]
            workspace = sizes.maximum(workspace, part.workspace_bytes)
        elif type(item) is PythonCall:
            notes.append(f"{item.location}: {item.name} runs in Python, between compiled parts")
        elif isinstance(item, Loop):
            trips = f" of {sizes.substitute(item.count, values)} trips" if item.counter else ""
            threads = f", {serially} because {item.reason}" if item.reason else ""
            notes.append(
                f"{item.location}: a loop{trips}{', on threads' if item.is_parallel else threads}"
            )
    return Explanation(name, tuple(kernels), workspace, tuple(notes))
