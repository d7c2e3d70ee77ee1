"""Assembles translation units."""

from collections.abc import Mapping
from dataclasses import dataclass

from opsmith.backends import headers
from opsmith.backends.cpp import element_type, storage_type
from opsmith.backends.cpu import expressions
from opsmith.backends.cpu.chain import chain_definition
from opsmith.backends.cpu.loop import LoopWriter, designated
from opsmith.backends.cpu.one_lane import OneLane, one_lane_definition
from opsmith.backends.cpu.reduction import reduction_definition
from opsmith.backends.headers import Need
from opsmith.ir.dtypes import BFLOAT16, FLOAT16, DType
from opsmith.ir.indexed import Routine
from opsmith.ir.sparse import Combine
from opsmith.passes.kernels import Kernel, Product, Reduction
from opsmith.passes.lines import Chain


@dataclass(frozen=True)
class Gemm:
    """The GEMM microkernels, which every epilogue shares."""

    stored: DType  # B's dtype
    acc: DType  # of the accumulators


@dataclass(frozen=True)
class NarrowGemm:
    """The GEMM microkernels whose factors are bfloat16 or bytes."""

    left: DType
    packs: bool = False  # B comes in any layout, and not as micro-panels


@dataclass(frozen=True)
class Quantised:
    """The GEMM microkernels for weights of 8 or 4 bits."""

    bits: int
    left: DType
    is_affine: bool  # they have zero points
    rounds_left: bool


@dataclass(frozen=True)
class Unpack:
    """A gather of columns from prepacked weights."""

    bits: int
    group: int
    stored: DType
    result: DType


@dataclass(frozen=True)
class Softmax:
    """Attention's work between its two GEMMs."""

    dtype: DType
    mask: DType | None
    scale: float
    causal: bool
    is_rough: bool  # its results may be rounded to bfloat16


@dataclass(frozen=True)
class Template:
    """A routine of routines.h, for one dtype."""

    op: Routine
    dtype: DType  # of the elements that it works on


@dataclass(frozen=True)
class Sparse:
    """The loops of a sparse product."""

    combine: Combine
    source: DType
    result: DType


@dataclass(frozen=True)
class DirectConv:
    """The microkernels of a convolution that is depthwise, or whose N or K is small."""

    image: DType
    acc: DType


@dataclass(frozen=True)
class Winograd:
    dtype: DType


@dataclass(frozen=True)
class Dot:
    """A microcontroller's microkernel, for matmul and convolution alike."""

    left: DType
    right: DType
    acc: DType  # of the accumulators


@dataclass(frozen=True, eq=False)
class Written:
    """A procedure's function `run`, as procedure.py wrote it."""

    needs: set[Need]
    lines: list[str]


Microkernels = Gemm | NarrowGemm | Quantised | DirectConv | Winograd | Dot | Sparse | Chain
Unit = Kernel | OneLane | Reduction | Product | Microkernels | Softmax | Template | Unpack | Written
LIBRARY_SYMBOL = "OPSMITH_SYMBOL"


def c_type(unit: Unit) -> str:
    """The struct of abi.h that describes it."""
    names = {Product: "Matmul", Softmax: "Attention", Template: "Routine", Unpack: "Routine"}
    names |= {Written: "Procedure", NarrowGemm: "Gemm"}
    return names.get(type(unit), type(unit).__name__)


def kind_of(unit: Unit) -> str:
    """What a build's report counts it as."""
    own = unit.kernel if isinstance(unit, OneLane) else unit
    names = {Kernel: "elementwise loops", Reduction: "reductions", Product: "epilogues"}
    names |= {Written: "procedures", Chain: "chains of layers"}
    return names.get(type(own), "microkernels")


def _acc_type(dtype: DType) -> str:
    """In C++ only unsigned integers may wrap."""
    return f"u{8 * dtype.size}" if dtype.is_integer else element_type(dtype)


def _acc_and_stored(acc: DType, stored: DType) -> str:
    return f"{_acc_type(acc)}, {_acc_type(acc) if stored is acc else storage_type(stored)}"


def _definition(unit: Unit, name: str) -> tuple[set[Need], list[str]]:
    """The headers that it needs, and the lines that define a constant called `name`."""
    if isinstance(unit, Kernel):
        needs = expressions.headers(unit.graph.nodes())
        if not unit.by_rows:
            return needs, LoopWriter(unit).definition(name)
        other = LoopWriter(Kernel(unit.graph, unit.by_rows)).definition(f"{name}_rows")
        return needs, [*other, *LoopWriter(unit).definition(name, by_rows=f"&{name}_rows")]
    if isinstance(unit, Written):
        return unit.needs, [*unit.lines, f"static constexpr Procedure {name} = run;"]
    if isinstance(unit, OneLane):
        nodes = (node for part in unit.kernel.graphs for node in part.nodes())
        return expressions.headers(nodes), one_lane_definition(unit, name)
    if isinstance(unit, Chain):
        return {"byte_layers.h"}, chain_definition(unit, name)
    if isinstance(unit, Dot):
        types = f"{_acc_type(unit.acc)}, {storage_type(unit.left)}, {storage_type(unit.right)}"
        return {"dot.h"}, [f"static constexpr Dot {name} = make_dot<{types}>();"]
    if isinstance(unit, Gemm):
        types = _acc_and_stored(unit.acc, unit.stored)
        return {"gemm.h"}, [f"static constexpr Gemm {name} = make_gemm<{types}>();"]
    if isinstance(unit, NarrowGemm):
        made = f"make_{'packing' if unit.packs else 'prepacked'}_gemm<{storage_type(unit.left)}>()"
        return {"narrow_gemm.h"}, [f"static constexpr Gemm {name} = {made};"]
    if isinstance(unit, Quantised) and not unit.rounds_left:
        made = f"make_dequantising<{unit.bits}, {storage_type(unit.left)}>()"
        return {"dequantising.h"}, [f"static constexpr Quantised {name} = {made};"]
    if isinstance(unit, Quantised):
        made = f"make_quantised<{unit.bits}, {unit.is_affine:d}, {storage_type(unit.left)}>()"
        return {"quantised.h"}, [f"static constexpr Quantised {name} = {made};"]
    if isinstance(unit, Unpack):
        options = (
            f"{storage_type(unit.result)}, {storage_type(unit.stored)}, {unit.bits}, {unit.group}"
        )
        return {"columns.h"}, [f"static constexpr Routine {name} = Columns<{options}>::kRoutine;"]
    if isinstance(unit, DirectConv):
        made = f"make_direct_conv<{_acc_and_stored(unit.acc, unit.image)}>()"
        return {"conv_microkernels.h"}, [f"static constexpr DirectConv {name} = {made};"]
    if isinstance(unit, Sparse):
        types = f"{storage_type(unit.source)}, {storage_type(unit.result)}, "
        types += element_type(unit.source.compute)
        if unit.combine is Combine.COPY:  # it moves bits, in lanes of at least 32
            bits = 8 * unit.source.size
            types = f"u{bits}, u{bits}, u{max(bits, 32)}"
        made = f"SparseKernels<{types}, Sparse::k{unit.combine.value}>::kSparse"
        return {"sparse_kernels.h"}, [f"static constexpr Sparse {name} = {made};"]
    if isinstance(unit, Winograd):
        fields = "WinogradTransforms::transform_input, WinogradTransforms::transform_output"
        return {"conv_microkernels.h"}, [f"static constexpr Winograd {name} = {{{fields}}};"]
    if isinstance(unit, Softmax):
        mask = storage_type(unit.mask) if unit.mask else "void"
        softmax = f"Softmax<{element_type(unit.dtype)}, {mask}, {unit.is_rough:d}>"
        size = unit.mask.size if unit.mask else 0
        fields = designated(
            softmax=f"{softmax}::rows",
            normalise=f"{softmax}::normalise",
            scale=unit.scale.hex(),
            mask_size=size,
            causal=unit.causal,
        )
        return {"softmax.h"}, [f"static constexpr Attention {name} = {fields};"]
    if isinstance(unit, Template):
        options = ", ".join([storage_type(unit.dtype), *unit.op.options()])
        routine = f"routines::{unit.op.name.title()}<{options}>::kRoutine"
        return {"routines.h"}, [f"static constexpr Routine {name} = {routine};"]
    if isinstance(unit, Product):
        needs, lines = _definition(unit.epilogue, f"{name}_epilogue")
        graph = unit.epilogue.graph
        only_stores = graph.outputs == graph.inputs and len(graph.inputs) == 1 and not graph.checks
        fields = designated(
            epilogue=f"{name}_epilogue",
            a={FLOAT16: "kFloat16", BFLOAT16: "kBFloat16"}.get(unit.a, "kPlain"),
            b={None: "kPrepacked", unit.acc: "kPlain"}.get(unit.b, "kNarrow"),
            only_stores=only_stores,
        )
        return needs, [*lines, f"static constexpr Matmul {name} = {fields};"]
    needs = expressions.headers(node for part in unit.graphs for node in part.nodes())
    return {"fold.h", *needs}, reduction_definition(unit, name)


def source(units: Mapping[str, Unit]) -> str:
    """Self-contained C++ that exports each unit as `opsmith_<name>`."""
    needs: set[Need] = set()
    lines = []
    for name, unit in units.items():
        own_needs, definition = _definition(unit, name)
        needs |= own_needs
        lines += [
            *definition,
            f'extern "C" const {c_type(unit)} opsmith_{name} = {name};',
            "",
        ]
    return "\n".join([headers.joined(needs), "namespace opsmith {", "", *lines, "}", ""])


def library_source(unit: Unit) -> str:
    """C++ that includes its headers by name, and exports the unit as `LIBRARY_SYMBOL`."""
    needs, lines = _definition(unit, "entry")
    export = f'extern "C" const {c_type(unit)} {LIBRARY_SYMBOL} = entry;'
    return "\n".join(
        [headers.included(needs), "namespace opsmith {", "", *lines, export, "", "}", ""]
    )


def element_sizes(unit: Unit) -> set[int]:
    """Of all that the runtime may have to copy for it."""
    if isinstance(unit, Kernel):
        operands = zip((*unit.graph.inputs, *unit.graph.outputs), unit.access, strict=True)
        return {node.dtype.size for node, access in operands if access}
    if isinstance(unit, Gemm):
        return {unit.stored.size, unit.acc.size}
    if isinstance(unit, NarrowGemm):
        return {unit.left.size, 4}
    if isinstance(unit, Softmax):
        return {unit.dtype.size, (unit.mask or unit.dtype).size}
    if isinstance(unit, Template | Unpack | Microkernels | OneLane | Written):
        return set()
    if isinstance(unit, Product):
        return {unit.a.size, *element_sizes(unit.epilogue)}
    return {dtype.size for dtype in unit.dtypes}


def generated_part(text: str) -> str:
    return text[text.rindex("namespace opsmith {") :]
