"""Turns a plan's kernels into CUDA units, as native/cuda/device_code.h describes them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opsmith.backends.cuda import compilers, hopper_source, schedules
from opsmith.backends.cuda.attention_source import AttentionWriter
from opsmith.backends.cuda.host_values import split_host
from opsmith.backends.cuda.kernel_source import KernelWriter, scatter_source, take_source
from opsmith.backends.cuda.matmul_source import MatmulWriter
from opsmith.errors import TraceError
from opsmith.ir.dtypes import FLOAT32
from opsmith.ir.graph import Check
from opsmith.ir.indexed import Scatter, Update
from opsmith.ir.operation import Op
from opsmith.ir.structural import Anchor, Attention, Matmul, Take
from opsmith.passes.kernels import Access, Kernel, Product, Reduction, Standalone, Varies
from opsmith.passes.plan import Step


@dataclass(frozen=True, eq=False)
class DeviceUnit:
    sizes: tuple[int, ...]
    text: str = ""  # CUDA C++, without its entries; for a matmul, the epilogue of Hopper's
    triton: MatmulWriter | AttentionWriter | None = None
    prelude: Kernel | None = None
    values: int = 0
    checks: tuple[Check, ...] = ()  # the prelude's come first
    fails: bool = False  # in ways of its own
    takes: bool = False
    scatters: bool = False
    width: int = 1
    steps: int = 1
    folds: int = 0
    scans: bool = False
    stages: int = 1
    kept_bytes: int = 0
    hopper_attends: int = 0  # as in `DeviceKernel`

    def shipped(self) -> list[bytes]:
        """Variants that serve every call between them, for a library. The first that fits runs."""
        if self.triton:
            return self.triton.shipped()
        if self.scatters:
            return schedules.for_scatters()
        if self.folds:
            return schedules.for_folds(self.width, self.steps, self.scans)
        return schedules.for_maps(self.width, self.steps, not self.takes)

    def source(self) -> str:
        """Of the code that takes any strides."""
        if isinstance(self.triton, MatmulWriter):
            return self.triton.source(bytes([schedules.Strategy.TRITON_MATMUL, 0, 0, 1])).text
        if self.triton:
            return self.triton.source(self.shipped()[-1]).text
        return schedules.instantiated(self.text, self.shipped())

    def _for_hopper(self, variant: bytes) -> str | None:
        match variant[0], self.triton:
            case schedules.Strategy.HOPPER, MatmulWriter(dot=dtype):
                return hopper_source.matmul(self.text, dtype, variant)
            case schedules.Strategy.HOPPER_ATTENTION, AttentionWriter(op=op, dtype=dtype):
                return hopper_source.attention(op, dtype, variant)
        return None

    def codes(self, wanted: Sequence[bytes], architecture: int) -> Iterator[list[Any]]:
        """The words of each variant's `DeviceCode`, after the first. Bytes stand for a pointer."""
        for variant in wanted:
            if text := self._for_hopper(variant):
                cubin = compilers.compile_cuda(text, architecture, is_exact=True)
                name = schedules.entry_name(variant)
                launch = [hopper_source.THREADS, hopper_source.SHARED_BYTES, 0, 0]
            elif self.triton:
                source = self.triton.source(variant, architecture)
                cubin, name = compilers.compile_triton(source, architecture), source.name
                launch = [32 * source.tile.warps, cubin.shared_bytes, *source.tile[:2]]
            else:
                text = schedules.instantiated(self.text, wanted)
                cubin, name = (
                    compilers.compile_cuda(text, architecture),
                    schedules.entry_name(variant),
                )
                launch = [0] * 4
            needs = architecture, cubin.newest, cubin.cuda_major
            yield [cubin.image, name.encode(), variant, len(variant), *needs, *launch, 0, 0]

    def words(self, codes: Any, prelude: Any, array: Callable[[Sequence[int]], Any]) -> list[Any]:
        """Those of a `DeviceKernel`. `array` gives what stands for a pointer to some words."""
        early = len(self.prelude.graph.checks) if self.prelude else 0
        shared = [codes, array(self.sizes), prelude, self.values]
        shared.append(int(self.fails or self.takes or self.scatters or len(self.checks) > early))
        own = [self.width, self.steps, self.folds, int(self.scans), self.stages, self.kept_bytes]
        if not self.triton:
            return [*shared, *own, 0, 0, 0, 0, 0]
        arrays = iter(self.triton.arrays)
        axes = [sum(1 << d for d in next(arrays).unit_axes) if size else 0 for size in self.sizes]
        tiles = [word for x in self.triton.tiles for word in (x.rows, x.cols, x.speed)]
        hoppers = (
            [k for x in hopper_source.TILES[self.sizes[0]] for k in x.words] if self.text else []
        )
        own += array(axes), array([*tiles, 0, 0, 0]), self.triton.accumulator.size
        return [*shared, *own, array([*hoppers, *[0] * 5]), self.hopper_attends]


def _sizes(step: Step, on_host: Sequence[bool]) -> tuple[int, ...]:
    read = (0 if flag else x.dtype.size for x, flag in zip(step.reads, on_host, strict=True))
    return (*read, *(-x.dtype.size for x in step.writes))


def _varies(kernel: Kernel) -> tuple[Varies, ...]:
    return tuple(Varies.BOTH if access else Varies.NEVER for access in kernel.access)


def for_kernel(kernel: Kernel | Reduction, on_host: Sequence[bool]) -> DeviceUnit:
    varies = _varies(kernel) if isinstance(kernel, Kernel) else kernel.varies
    split = split_host(kernel.graph, on_host)
    writer = KernelWriter(split, on_host, varies)
    read = (
        0 if flag else x.dtype.size for x, flag in zip(kernel.graph.inputs, on_host, strict=True)
    )
    return DeviceUnit(
        (*read, *(-node.dtype.size for node in kernel.graph.outputs)),
        writer.source(),
        prelude=split.prelude,
        values=len(split.values),
        checks=split.checks,
        width=writer.width,
        steps=writer.steps,
        folds=len(writer.folds),
        scans=writer.scans,
        stages=sum(flag << k for k, flag in enumerate((*writer.stages, True))),
        kept_bytes=writer.kept_bytes[-1],
    )


def _matmul_unit(kernel: Product, step: Step, on_host: Sequence[bool], tf32: bool) -> DeviceUnit:
    split = split_host(kernel.epilogue.graph, flags := [False, *on_host[2:]])
    axes: list[tuple[int, ...] | None] = [None]
    for k, layout in enumerate((*step.reads, *step.writes)[2:], 2):
        access, is_read = kernel.epilogue.access[k - 1], k < len(on_host)
        by_rows = access is not Access.SCALAR and not (is_read and set(layout.strides[2:]) == {0})
        own = (1,) * (access is Access.ELEMENT) + (2,) * by_rows
        axes.append(None if is_read and on_host[k] else own)
    writer = MatmulWriter(split, [layout.dtype for layout in step.reads[:2]], axes, tf32)
    unit = DeviceUnit(
        _sizes(step, on_host), "", writer, split.prelude, len(split.values), split.checks
    )
    is_single = writer.left.dtype is writer.right.dtype is FLOAT32
    if not (writer.dot.is_half or (is_single and not tf32)):
        return unit
    epilogue = KernelWriter(split, flags, _varies(kernel.epilogue), is_epilogue=True)
    return replace(unit, text=epilogue.source(), width=epilogue.width)


def _attention_unit(kernel: Standalone, sizes: tuple[int, ...], tf32: bool) -> DeviceUnit:
    assert isinstance(kernel.op, Attention)
    op, dtypes = kernel.op, kernel.dtypes
    fits = dtypes == dtypes[:1] * 4 and dtypes[0].is_half and 1e-30 < op.scale < 1e30
    writer = AttentionWriter(op, dtypes, tf32)
    return DeviceUnit(sizes, triton=writer, hopper_attends=fits * (1 + op.causal))


def _take_unit(kernel: Standalone, sizes: tuple[int, ...], tf32: bool) -> DeviceUnit:
    size = kernel.dtypes[-1].size
    return DeviceUnit(
        sizes, take_source(size), values=2, takes=True, width=min(8, 16 // size), steps=2
    )


def _scatter_unit(kernel: Standalone, sizes: tuple[int, ...], tf32: bool) -> DeviceUnit:
    assert isinstance(kernel.op, Scatter)
    text = scatter_source(kernel.dtypes[-1], kernel.op.combine)
    return DeviceUnit(sizes, text, values=2, scatters=True)


_STANDALONE = {Attention: _attention_unit, Take: _take_unit, Scatter: _scatter_unit}


def has_kernel(op: Op) -> bool:
    return not isinstance(op, Anchor) or type(op) in (Matmul, Update, *_STANDALONE)


def for_step(step: Step, on_host: Sequence[bool], tf32: bool) -> DeviceUnit:
    """`on_host` has a flag for each operand that the step reads."""
    kernel = step.kernel
    if any(on_host[: step.whole]):
        raise TraceError(f"{step.lines[0]}: on CUDA, {step.label} needs tensors, not numbers")
    if isinstance(kernel, Product | Standalone) and not has_kernel(kernel.op):
        raise TraceError(f"{step.lines[0]}: {step.label} has no CUDA kernel")
    if isinstance(kernel, Product):
        return _matmul_unit(kernel, step, on_host, tf32)
    if isinstance(kernel, Standalone):
        return _STANDALONE[type(kernel.op)](kernel, _sizes(step, on_host), tf32)
    return for_kernel(kernel, on_host)
