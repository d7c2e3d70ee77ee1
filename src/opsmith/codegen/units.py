"""Assembles translation units."""

from collections.abc import Mapping
from dataclasses import dataclass

from opsmith.codegen import expressions, headers
from opsmith.codegen.loop import LoopWriter
from opsmith.codegen.sweep import reduction_definition
from opsmith.ir.dtypes import BFLOAT16, FLOAT16, DType
from opsmith.ir.native import Header
from opsmith.passes.kernels import Kernel, Matmul, Reduction


@dataclass(frozen=True)
class Gemm:
    """The inner loops of matmul, which every epilogue shares."""

    stored: DType  # the right operand's dtype


Unit = Kernel | Reduction | Matmul | Gemm


def _storage(dtype: DType | None) -> str:
    return {None: "kPanels", FLOAT16: "kFloat16", BFLOAT16: "kBFloat16"}.get(dtype, "kPlain")


def _definition(unit: Unit, name: str) -> tuple[set[str | Header], list[str]]:
    """The headers that it needs, and the lines that define a constant called `name`."""
    if isinstance(unit, Kernel):
        return expressions.headers(unit.graph.nodes()), LoopWriter(unit).definition(name)
    if isinstance(unit, Gemm):
        sums = expressions.element_type(unit.stored.compute)
        types = f"{sums}, {expressions.storage_type(unit.stored)}"
        return {"gemm.h"}, [f"static constexpr Gemm {name} = make_gemm<{types}>();"]
    if isinstance(unit, Matmul):
        needs, lines = _definition(unit.epilogue, f"{name}_epilogue")
        members = f"{name}_epilogue, {_storage(unit.a)}, {_storage(unit.b)}"
        return needs, [*lines, f"static constexpr Matmul {name} = {{{members}}};"]
    graphs = (part.graph for part in (*unit.sweeps, unit.finish) if part)
    needs = expressions.headers(node for graph in graphs for node in graph.nodes())
    return {"fold.h", *needs}, reduction_definition(unit, name)


def source(units: Mapping[str, Unit]) -> str:
    """Self-contained C++ that exports each unit as `opsmith_<name>`."""
    needs: set[str | Header] = set()
    lines = []
    for name, unit in units.items():
        own_needs, definition = _definition(unit, name)
        needs |= own_needs
        lines += [
            *definition,
            f'extern "C" const {type(unit).__name__} opsmith_{name} = {name};',
            "",
        ]
    return "\n".join([headers.joined(needs), "namespace opsmith {", "", *lines, "}", ""])


def generated_part(text: str) -> str:
    return text[text.rindex("namespace opsmith {") :]
