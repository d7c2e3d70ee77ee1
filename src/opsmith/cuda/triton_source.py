"""Writes a matmul and its epilogue as one Triton kernel. `native/device.h` passes its arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opsmith.cuda.hosted import Hosted
from opsmith.ir.dtypes import BOOL, FLOAT32, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import PRIMITIVES
from opsmith.passes.kernels import Access

_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_invert": "~{0}",
    "where": "tl.where({all})",
    "minimum": "tl.minimum({all})",
    "maximum": "tl.maximum({all})",
    "abs": "tl.abs({0})",
    "identity": "{0}",
}
_FLOATING = {
    **_ANY,
    **{row.name: f"libdevice.{row.libm}({{all}})" for row in PRIMITIVES.values() if row.libm},
    **{name: f"tl.{name}({{all}}, tl.PropagateNan.ALL)" for name in ("minimum", "maximum")},
    "signbit": "libdevice.signbit({0}) != 0",
    "sigmoid": "sigmoid({0})",
    # Triton's own would fuse, divide roughly, and take -0.0 for 0 - 0.
    "multiply": "libdevice.mul_rn({all})",
    "divide": "libdevice.div_rn({all})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "negative": "{0} * -1.0",
}
_HEAD = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def sigmoid(x):
    small = libdevice.exp(-tl.abs(x))
    return libdevice.div_rn(tl.where(x < 0, small, tl.full([], 1, x.dtype)), small + 1)
"""


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


# By the factors' element size. The first of each suits any GPU and any size.
TILES = {
    2: (Tile(64, 64, 64, 4, 3), Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 3)),
    4: (Tile(64, 64, 16, 4, 2), Tile(128, 64, 16, 8, 3), Tile(128, 128, 16, 8, 3)),
    8: (Tile(32, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2), Tile(64, 64, 16, 8, 2)),
}
CODES = 1 + 4 * 3


def _type(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.name}"


def _signature_type(dtype: DType) -> str:
    names = {"bool": "u8", "bfloat16": "bf16"}
    return names.get(dtype.name, f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.size}")


def _template(node: Node) -> str | None:
    """None for what only CUDA C++ can do."""
    if any(x.dtype.kind == "c" for x in (node, *node.args)):
        return None
    if node.op in ("input", "argument", "const"):
        return ""
    source = node.args[-1].dtype
    if node.op in ("cast", "convert"):
        rounds = node.op == "cast" and node.dtype.is_half
        steps = [FLOAT32] * (rounds and node.dtype.name == "bfloat16") + [node.dtype] * rounds
        saturates = source.kind == "f" and node.dtype.kind != "f"
        return (
            None
            if saturates
            else "{0}" + "".join(f".to({_type(t)})" for t in (*steps, node.dtype.compute))
        )
    return (_FLOATING if source.kind == "f" else _ANY).get(node.op)


def can_write(graph: Graph) -> bool:
    return not graph.checks and all(_template(node) is not None for node in graph.nodes())


@dataclass(frozen=True)
class Source:
    text: str
    signature: tuple[tuple[str, str, int], ...]  # each parameter's name, type and known factor
    tile: Tile


class _Array(NamedTuple):
    name: str
    dtype: DType
    access: Access
    axes: tuple[str, str]  # the indices that its first two strides go with
    unit: int | None  # which of them is known to be 1


class MatmulWriter:
    """`access` has an entry for each of the epilogue's operands, or None for one on the host."""

    def __init__(
        self, hosted: Hosted, factors: Sequence[DType], access: Sequence[Access | None], tf32: bool
    ) -> None:
        self.hosted, self.factors, self.access, self.tf32 = hosted, factors, access, tf32
        self.graph = hosted.graph
        self.sums = self.graph.inputs[0].dtype
        self.dot = factors[0] if factors[0] is factors[1] else self.sums

    def _arrays(self, layout: int | None) -> list[_Array]:
        left, right, other = (None,) * 3 if layout is None else (layout // 2, 1 - layout % 2, 0)
        arrays = [
            _Array(
                "a", self.factors[0], Access.ELEMENT, ("depths[None, :]", "rows[:, None]"), left
            ),
            _Array(
                "b", self.factors[1], Access.ELEMENT, ("depths[:, None]", "cols[None, :]"), right
            ),
        ]
        nodes = (*self.graph.inputs, *self.graph.outputs)
        for k, (node, access) in enumerate(zip(nodes, self.access, strict=True)):
            if k and access is not None:
                unit = other if access is Access.ELEMENT else None
                arrays.append(
                    _Array(f"x{k}", node.dtype, access, ("cols[None, :]", "rows[:, None]"), unit)
                )
        return arrays

    @staticmethod
    def _pointers(array: _Array) -> str:
        terms = [
            axis if d == array.unit else f"{axis} * {array.name}_{d}"
            for d, axis in enumerate(array.axes)
        ]
        return " + ".join([array.name, f"batch * {array.name}_2", *terms[2 - array.access :]])

    @staticmethod
    def _mask(array: _Array) -> str:
        limits = {"d": "K - done", "r": "M", "c": "N"}
        tests = [f"({axis} < {limits[axis[0]]})" for axis in array.axes[2 - array.access :]]
        return " & ".join(tests) or "None"

    def _epilogue(self, arrays: dict[str, _Array]) -> Iterator[str]:
        names: dict[Node, str] = {}
        for node in self.graph.nodes():
            name = names[node] = f"v{len(names)}"
            args, own = [names[arg] for arg in node.args], _type(node.dtype.compute)
            if node.op == "const":
                value = (
                    f'float("{node.attr}")'
                    if isinstance(node.attr, float) and not math.isfinite(node.attr)
                    else repr(node.attr)
                )
                negative_zero = value == "-0.0"
                value, sign = ("0.0", " * -1.0") if negative_zero else (value, "")
                yield f"{name} = tl.full([], {value}, {own}){sign}"
            elif node.op == "argument" or (node.op == "input" and node.attr):
                array = arrays.get(f"x{node.attr}") if node.op == "input" else None
                value = (
                    f"tl.load({self._pointers(array)}, {self._mask(array)})"
                    if array
                    else f"value{node.attr}"
                )
                yield f"{name} = {value}{' != 0' if node.dtype is BOOL else f'.to({own})'}"
            else:
                yield f"{name} = {(_template(node) or 'sums').format(*args, all=', '.join(args))}"
        for k, node in enumerate(self.graph.outputs, len(self.graph.inputs)):
            array = arrays[f"x{k}"]
            stored = "tl.uint8" if node.dtype is BOOL else _type(node.dtype)
            value = f"{names[node]}.to({stored})"
            yield f"tl.store({self._pointers(array)}, {value}, {self._mask(array)})"

    def source(self, code: int) -> Source:
        """Code 0 takes any strides. The others have a tile each, for each layout in turn."""
        layout, index = (None, 0) if code == 0 else divmod(code - 1, 3)
        tile, arrays = TILES[self.dot.size][index], self._arrays(layout)
        whole, known = ("i64", 1) if layout is None else ("i32", 8)
        signature = [
            ("M", whole, known if layout in (2, 3) else 1),
            ("N", whole, known),
            ("K", whole, known),
        ]
        for array in arrays:
            aligned = layout is not None and array.access is Access.ELEMENT
            signature.append((array.name, f"*{_signature_type(array.dtype)}", 16 if aligned else 1))
            signature += [
                (f"{array.name}_{d}", whole, known if aligned and d != array.unit else 1)
                for d in range(3)
            ]
        signature += [
            (f"value{k}", _signature_type(x.dtype.compute), 1)
            for k, x in enumerate(self.hosted.values)
        ]
        a, b = arrays[:2]
        precision = "tf32" if self.tf32 else "ieee"
        dot = _type(self.dot)
        body = [
            f"down, across = (M - 1) // {tile.rows} + 1, (N - 1) // {tile.cols} + 1",
            "batch = (tl.program_id(0) // (down * across)).to(tl.int64)",
            "tile = tl.program_id(0) % (down * across)",
            "# Neighbouring blocks take a band of rows, which keeps their factors in the cache.",
            "top = tile // (8 * across) * 8",
            "band = tl.minimum(down - top, 8)",
            f"rows = (top + tile % (8 * across) % band) * {tile.rows} + tl.arange(0, {tile.rows})",
            f"cols = tile % (8 * across) // band * {tile.cols} + tl.arange(0, {tile.cols})",
            f"depths = tl.arange(0, {tile.depth})",
            f"lefts, rights = {self._pointers(a)}, {self._pointers(b)}",
            f"sums = tl.full(({tile.rows}, {tile.cols}), 0, {_type(self.sums)})",
            f"for done in range(0, K, {tile.depth}):",
            f"    left = tl.load(lefts, {self._mask(a)}, 0.0).to({dot})",
            f"    right = tl.load(rights, {self._mask(b)}, 0.0).to({dot})",
            f'    sums = tl.dot(left, right, sums, "{precision}", out_dtype={_type(self.sums)})',
            f"    lefts += {tile.depth}{' * a_0' * (a.unit != 0)}",
            f"    rights += {tile.depth}{' * b_0' * (b.unit != 0)}",
            *self._epilogue({array.name: array for array in arrays}),
        ]
        head = f"\n\n@triton.jit\ndef matmul({', '.join(name for name, _, _ in signature)}):\n"
        return Source(
            _HEAD + head + "".join(f"    {line}\n" for line in body), tuple(signature), tile
        )
