"""Describes a model's steps for `opsmith profile`: what each is, and what it must do at least."""

from collections.abc import Sequence
from typing import Any

from opsmith.build.precision import module_of
from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution
from opsmith.ir.layouts import Layout
from opsmith.ir.structural import Attention, Take
from opsmith.operators.engine.stateful import StatefulEngine
from opsmith.passes.kernels import Product, Standalone
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step

FILE = "steps.json"
Amount = tuple[int, list[int]]  # a factor, times the lengths of these of the step's loops


def _fixed(dim: sizes.Dim) -> int:
    return int(sizes.bounds(dim)[0])


def _loops(layout: Layout) -> list[int]:
    return [d for d, stride in enumerate(layout.strides) if stride != 0]


def _products(step: Step) -> tuple[list[Amount], int]:
    """Its multiply-adds, and the bytes of each of their factors."""
    kernel, loops = step.kernel, list(range(len(step.shape)))
    if isinstance(kernel, Product):
        size = 1 if kernel.bits and kernel.rounds_left else kernel.a.size if kernel.dots else 4
        return [(1, loops[:4] if step.label == "grouped" else loops)], size
    if isinstance(kernel, Standalone) and isinstance(kernel.op, Attention):
        return [(1, [0, *loops[2:]]), (1, loops[1:])], 2 if kernel.op.precision else 4
    return [], 4


def _described(step: Step, plan: Plan) -> dict[str, Any]:
    op, operands, weights = getattr(step.kernel, "op", None), [*step.reads, *step.writes], 0
    traffic: list[Amount] = []
    if isinstance(step.kernel, Product) and step.kernel.b is None:
        own = (plan.constants[x] for x in buffers(operands.pop(1)) if x in plan.constants)
        weights = sum(x.array.nbytes for x in own)
    if isinstance(op, Convolution):  # its loops run over the result, and not over the image
        steps = [1] if op.transposed else [sizes.minimum(x.stride, x.taps) for x in op.axes]
        pixels = _fixed(sizes.product([step.parameters[0], *steps]))
        traffic.append((operands.pop(0).dtype.size * pixels, list(range(2, len(step.shape)))))
    if isinstance(op, Take):
        operands[0] = operands[-1]
    products, size = _products(step)
    return {
        "kind": step.label,
        "module": next(filter(None, map(module_of, step.lines)), ""),
        "products": products,
        "factor_bytes": size,
        "traffic": traffic + [(x.dtype.size, _loops(x)) for x in operands],
        "weights": weights,
    }


def describe(engine: StatefulEngine, shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Its inputs, with these shapes, and its steps by the numbers that `watch_steps` gives."""
    (plan, program), traced = engine.lowered[-1], engine.sample(None, {})
    first = len(traced.names) - len(shapes)  # a state comes before them
    inputs = zip(traced.names[first:], traced.graph.inputs[first:], shapes, strict=True)
    pairs = zip(program.places, plan.kernel_steps(), strict=True)
    return {
        "inputs": {name: {"dtype": x.dtype.name, "shape": shape} for name, x, shape in inputs},
        "steps": {place: _described(step, plan) for place, step in pairs},
    }
