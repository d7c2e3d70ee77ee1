"""Turns a plan's kernels into CUDA units, and describes them as `native/device.h` reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opsmith.cuda import compilers, triton_source
from opsmith.cuda.hosted import split_host
from opsmith.cuda.source import ENTRIES, KernelWriter, take_source
from opsmith.cuda.triton_source import MatmulWriter
from opsmith.errors import TraceError
from opsmith.ir.graph import Graph
from opsmith.passes.kernels import Access, Kernel, Matmul, Reduction, Varies
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step, make_plan

BLOCK_THREADS = 256  # as in launch.h
CHOICES = 4 * 8**3


@dataclass(frozen=True, eq=False)
class DeviceUnit:
    sizes: tuple[int, ...]
    text: str = ""  # CUDA C++
    matmul: MatmulWriter | None = None
    accesses: tuple[int, ...] = ()
    prelude: Kernel | None = None
    values: int = 0
    lanes: int = 1
    folds: int = 0
    stages: int = 1
    scans: bool = False

    @property
    def graph(self) -> Graph:
        """Its checks are those that the host makes."""
        return self.prelude.graph if self.prelude else Graph((), ())

    @property
    def code_count(self) -> int:
        return triton_source.CODES if self.matmul else len(ENTRIES)

    def is_shipped(self, index: int) -> bool:
        """A library has a matmul for any strides, and tuned ones for a left factor in C order."""
        return not self.matmul or index <= (triton_source.CODES - 1) // 2

    def source(self) -> str:
        return self.matmul.source(0).text if self.matmul else self.text

    def code(self, index: int, architecture: int, compiled: bool = True) -> list[Any]:
        """The words of a `DeviceCode`. Bytes stand for their address."""
        if not compiled:
            return [0, 0, architecture, *[0] * 6]
        if self.matmul is None:
            image = compilers.compile_cuda(self.text, architecture).image
            return [image, ENTRIES[index].encode(), architecture, BLOCK_THREADS, *[0] * 5]
        source = self.matmul.source(index)
        image, shared = compilers.compile_matmul(source, architecture)
        return [
            image,
            b"matmul",
            architecture,
            32 * source.tile.warps,
            shared,
            *source.tile[:2],
            0,
            0,
        ]

    def words(
        self, codes: Any, architectures: int, sizes: Any, accesses: Any, prelude: Any, choices: Any
    ) -> list[Any]:
        """Those of a `DeviceKernel`, given what stands for its pointers."""
        counts = (self.values, self.lanes, self.folds, self.stages, int(self.scans))
        return [codes, self.code_count, architectures, sizes, accesses, prelude, *counts, choices]


def _sizes(graph: Graph, on_host: Sequence[bool]) -> tuple[int, ...]:
    read = (
        0 if flag else node.dtype.size for node, flag in zip(graph.inputs, on_host, strict=True)
    )
    return (*read, *(-node.dtype.size for node in graph.outputs))


def unit_of(kernel: Kernel | Reduction, on_host: Sequence[bool]) -> DeviceUnit:
    if isinstance(kernel, Kernel):
        varies = tuple(Varies.BOTH if access else Varies.NEVER for access in kernel.access)
    else:
        varies = kernel.varies
    hosted = split_host(kernel.graph, on_host)
    writer = KernelWriter(hosted, on_host, varies)
    text = writer.source()
    return DeviceUnit(
        _sizes(kernel.graph, on_host),
        text,
        prelude=hosted.prelude,
        values=len(hosted.values),
        lanes=writer.lanes,
        folds=len(writer.folds),
        stages=sum(flag << k for k, flag in enumerate((*writer.stages, True))),
        scans=writer.scans,
    )


def _matmul_unit(
    kernel: Matmul, step: Step, on_host: Sequence[bool], tf32: bool
) -> DeviceUnit | None:
    epilogue, flags = kernel.epilogue, [False, *on_host[2:]]
    hosted = split_host(epilogue.graph, flags)
    if not triton_source.can_write(hosted.graph):
        return None
    access = [None if k < len(flags) and flags[k] else a for k, a in enumerate(epilogue.access)]
    factors = [layout.dtype for layout in step.reads[:2]]
    sizes = (*(dtype.size for dtype in factors), *_sizes(epilogue.graph, flags)[1:])
    # `Access` of abi.h counts the other way.
    accesses = (0, 0, *(Access.ELEMENT - own for own in epilogue.access[1:]))
    writer = MatmulWriter(hosted, factors, access, tf32)
    return DeviceUnit(sizes, "", writer, accesses, hosted.prelude, len(hosted.values))


def _on_device(plan: Plan, on_host: Sequence[bool], tf32: bool) -> bool:
    """Changes `plan` in place. Returns False if a matmul's epilogue is beyond Triton."""
    hosted = set(plan.held_sizes).union(
        *(buffers(x) for x, flag in zip(plan.inputs, on_host, strict=True) if flag)
    )
    for index, step in enumerate(plan.steps):
        flags = [not hosted.isdisjoint(buffers(layout)) for layout in step.reads]
        if step.kind in ("matmul", "take") and any(flags[:2]):
            raise TraceError(f"{step.lines[0]}: on CUDA, a {step.kind} needs tensors, not numbers")
        parameters, unit = step.parameters, None
        if isinstance(step.kernel, Matmul):
            unit = _matmul_unit(step.kernel, step, flags, tf32)
        elif isinstance(step.kernel, Kernel | Reduction):
            unit = unit_of(step.kernel, flags)
        else:
            size, parameters = step.writes[0].dtype.size, parameters[1:]
            unit = DeviceUnit((size, 8, -size), take_source(size), values=2)
        if unit is None:
            return False
        plan.steps[index] = replace(step, kernel=unit, parameters=parameters)  # type: ignore[arg-type]
    return True


def device_plan(graph: Graph, on_host: Sequence[bool], tf32: bool) -> Plan:
    plan = make_plan(graph)
    if not _on_device(plan, on_host, tf32):
        plan = make_plan(graph, epilogues=False)
        if not _on_device(plan, on_host, tf32):
            raise AssertionError("Triton can write a bare matmul")
    return plan
