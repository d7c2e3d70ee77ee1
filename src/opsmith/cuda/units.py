"""Turns a plan's kernels into CUDA units, and describes them as `native/device_code.h` does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opsmith.cuda import compilers, matmul_source, variants
from opsmith.cuda.attention_source import AttentionWriter
from opsmith.cuda.hosted import host_nodes, split_host
from opsmith.cuda.matmul_source import MatmulWriter
from opsmith.cuda.source import KernelWriter, take_source
from opsmith.errors import TraceError
from opsmith.ir.graph import Check, Graph, Node
from opsmith.passes.for_gpu import for_gpu
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Access, Attention, Kernel, Matmul, Reduction, Varies
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step, make_plan

_CHEAP = 40  # instructions, which a GPU runs in the time that it stores a float and loads it again


@dataclass(frozen=True, eq=False)
class DeviceUnit:
    sizes: tuple[int, ...]
    text: str = ""  # CUDA C++, without its entries
    triton: MatmulWriter | AttentionWriter | None = None
    prelude: Kernel | None = None
    values: int = 0
    checks: tuple[Check, ...] = ()  # the prelude's come first
    takes: bool = False
    width: int = 1
    steps: int = 1
    folds: int = 0
    scans: bool = False
    stages: int = 1
    kept_bytes: int = 0

    def shipped(self) -> list[bytes]:
        """Variants that serve every call between them, for a library. The first that fits runs."""
        if self.triton:
            return self.triton.shipped()
        if self.folds:
            return variants.for_folds(self.width, self.steps, self.scans)
        return variants.for_maps(self.width, self.steps, not self.takes)

    def source(self) -> str:
        """Of the code that takes any strides."""
        if isinstance(self.triton, MatmulWriter):
            return self.triton.source(bytes([variants.Form.PRODUCT, 0, 0, 1])).text
        if self.triton:
            return self.triton.source(self.shipped()[-1]).text
        return variants.instantiated(self.text, self.shipped())

    def codes(self, wanted: Sequence[bytes], architecture: int) -> Iterator[list[Any]]:
        """The words of each variant's `DeviceCode`, after the first. Bytes stand for a pointer."""
        for variant in wanted:
            if self.triton:
                source = self.triton.source(variant)
                cubin, name = compilers.compile_triton(source, architecture), source.name
                launch = [32 * source.tile.warps, cubin.shared_bytes, *source.tile[:2]]
            else:
                text = variants.instantiated(self.text, wanted)
                cubin, name = (
                    compilers.compile_cuda(text, architecture),
                    variants.entry_name(variant),
                )
                launch = [0] * 4
            needs = architecture, cubin.newest, cubin.cuda_major
            yield [cubin.image, name.encode(), variant, len(variant), *needs, *launch, 0, 0]

    def words(self, codes: Any, prelude: Any, array: Callable[[Sequence[int]], Any]) -> list[Any]:
        """Those of a `DeviceKernel`. `array` gives what stands for a pointer to some words."""
        early = len(self.prelude.graph.checks) if self.prelude else 0
        shared = [codes, array(self.sizes), prelude, self.values]
        shared.append(int(self.takes or len(self.checks) > early))
        own = [self.width, self.steps, self.folds, int(self.scans), self.stages, self.kept_bytes]
        if not self.triton:
            return [*shared, *own, 0, 0, 0]
        arrays = iter(self.triton.arrays)
        axes = [sum(1 << d for d in next(arrays).unit_axes) if size else 0 for size in self.sizes]
        tiles = [word for x in self.triton.tiles for word in (x.rows, x.cols, x.speed)]
        return [*shared, *own, array(axes), array([*tiles, 0, 0, 0]), self.triton.sums.size]


def _sizes(step: Step, on_host: Sequence[bool]) -> tuple[int, ...]:
    read = (0 if flag else x.dtype.size for x, flag in zip(step.reads, on_host, strict=True))
    return (*read, *(-x.dtype.size for x in step.writes))


def unit_of(kernel: Kernel | Reduction, on_host: Sequence[bool]) -> DeviceUnit:
    if isinstance(kernel, Kernel):
        varies = tuple(Varies.BOTH if access else Varies.NEVER for access in kernel.access)
    else:
        varies = kernel.varies
    hosted = split_host(kernel.graph, on_host)
    writer = KernelWriter(hosted, on_host, varies)
    read = (
        0 if flag else x.dtype.size for x, flag in zip(kernel.graph.inputs, on_host, strict=True)
    )
    return DeviceUnit(
        (*read, *(-node.dtype.size for node in kernel.graph.outputs)),
        writer.source(),
        prelude=hosted.prelude,
        values=len(hosted.values),
        checks=hosted.checks,
        width=writer.width,
        steps=writer.steps,
        folds=len(writer.folds),
        scans=writer.scans,
        stages=sum(flag << k for k, flag in enumerate((*writer.stages, True))),
        kept_bytes=writer.kept_bytes[-1],
    )


def _matmul_unit(kernel: Matmul, step: Step, on_host: Sequence[bool], tf32: bool) -> DeviceUnit:
    hosted = split_host(kernel.epilogue.graph, [False, *on_host[2:]])
    axes: list[tuple[int, ...] | None] = [None]
    for k, layout in enumerate((*step.reads, *step.writes)[2:], 2):
        access, is_read = kernel.epilogue.access[k - 1], k < len(on_host)
        by_rows = access is not Access.SCALAR and not (is_read and set(layout.strides[2:]) == {0})
        own = (1,) * (access is Access.ELEMENT) + (2,) * by_rows
        axes.append(None if is_read and on_host[k] else own)
    writer = MatmulWriter(hosted, [layout.dtype for layout in step.reads[:2]], axes, tf32)
    return DeviceUnit(
        _sizes(step, on_host), "", writer, hosted.prelude, len(hosted.values), hosted.checks
    )


def _on_device(step: Step, on_host: Sequence[bool], tf32: bool) -> Step:
    whole = {"matmul": 2, "take": 2, "attention": 4}.get(step.kind, 0)
    if any(on_host[:whole]):
        raise TraceError(f"{step.lines[0]}: on CUDA, {step.kind} needs tensors, not numbers")
    parameters = step.parameters
    if isinstance(step.kernel, Matmul):
        unit = _matmul_unit(step.kernel, step, on_host, tf32)
    elif isinstance(step.kernel, Attention):
        dtypes = [layout.dtype for layout in (*step.reads, *step.writes)]
        unit = DeviceUnit(_sizes(step, on_host), triton=AttentionWriter(step.kernel, dtypes, tf32))
    elif step.kernel:
        unit = unit_of(step.kernel, on_host)
    else:
        size, parameters = step.writes[0].dtype.size, parameters[1:]
        unit = DeviceUnit(_sizes(step, on_host), take_source(size), values=2, takes=True)
        unit = replace(unit, width=min(8, 16 // size), steps=2)
    return replace(step, kernel=unit, parameters=parameters)  # type: ignore[arg-type]


def device_plan(graph: Graph, on_host: Sequence[bool], tf32: bool) -> Plan:
    graph = for_gpu(graph)
    early = host_nodes(graph, on_host)
    checked = {check.failed for check in graph.checks}

    def in_epilogue(node: Node) -> bool:
        return (node in early and not node.shape) or (
            node not in checked and matmul_source.can_write(node)
        )

    plan = make_plan(graph, Policy(in_epilogue, _CHEAP, stores_folds=True))
    hosted = set(plan.held_sizes).union(
        *(buffers(x) for x, flag in zip(plan.inputs, on_host, strict=True) if flag)
    )
    plan.steps = [
        _on_device(step, [not hosted.isdisjoint(buffers(x)) for x in step.reads], tf32)
        for step in plan.steps
    ]
    return plan
