"""Writes a matmul and its epilogue as one Triton kernel, or two for split-K."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

from opsmith.backends.cuda.host_values import HostSplit
from opsmith.backends.cuda.schedules import Strategy
from opsmith.backends.cuda.triton_source import (
    ALIGNED,
    TENSOR_CORES,
    Array,
    Parameters,
    Source,
    Tile,
    constant,
    indented,
    triton_type,
)
from opsmith.ir.dtypes import BOOL, FLOAT32, DType
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Const, HostValue, Input
from opsmith.ir.primitives import CAST, CONVERT, PRIMITIVES, Elementwise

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
    "absolute_erf": "libdevice.erf({0})",
    "sigmoid": "sigmoid({0})",
    # Triton's own would fuse, divide roughly, and take -0.0 for 0 - 0.
    "multiply": "libdevice.mul_rn({all})",
    "divide": "libdevice.div_rn({all})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "negative": "{0} * -1.0",
}

# By the factors' element size. The first suits any size, and the second few rows.
_TILES = {
    2: (
        Tile(64, 64, 128, 4, 4, 45),
        Tile(16, 64, 128, 4, 5),
        Tile(64, 128, 64, 4, 4, 70),
        Tile(128, 128, 64, 4, 3, 100),
    ),
    4: (Tile(64, 64, 32, 4, 3, 70), Tile(16, 64, 64, 4, 3), Tile(128, 128, 16, 8, 3, 100)),
    8: (Tile(32, 32, 16, 4, 3, 60), Tile(16, 32, 32, 4, 3), Tile(64, 64, 16, 4, 3, 100)),
}
_K, _N, _M, _BATCH = range(4)
_INDICES = {_N: "cols[None, :]", _M: "rows[:, None]", _BATCH: "batch"}
_LIMITS = {_N: "(cols[None, :] < N)", _M: "(rows[:, None] < M)"}


class Stage(IntEnum):
    WHOLE_K, PART_OF_K, SUM_OF_PARTS = range(3)


def _template(node: Node) -> str | None:
    """None for what only CUDA C++ can do."""
    if any(x.dtype.kind == "c" for x in (node, *node.args)):
        return None
    if not node.args:
        return ""
    source = node.args[-1].dtype
    if node.op in (CAST, CONVERT):
        rounds = node.op is CAST and node.dtype.is_half
        steps = [FLOAT32] * (rounds and node.dtype.name == "bfloat16") + [node.dtype] * rounds
        saturates = source.kind == "f" and node.dtype.kind != "f"
        return (
            None
            if saturates
            else "{0}" + "".join(f".to({triton_type(t)})" for t in (*steps, node.dtype.compute))
        )
    return (_FLOATING if source.kind == "f" else _ANY).get(node.op.name)


def can_write(node: Node) -> bool:
    return not isinstance(node.op, Elementwise) or _template(node) is not None


class MatmulWriter:
    """`axes` has those that each of the epilogue's operands varies along, or None for the product
    and for one on the host."""

    def __init__(
        self,
        split: HostSplit,
        factors: Sequence[DType],
        axes: Sequence[tuple[int, ...] | None],
        tf32: bool,
    ) -> None:
        self.split, self.graph, self.tf32 = split, split.graph, tf32
        self.accumulator = self.graph.inputs[0].dtype
        self.dot = factors[0] if factors[0] is factors[1] else self.accumulator
        self.tiles = _TILES[self.dot.size]
        self.left = Array("a", factors[0], (_K, _M))
        self.right = Array("b", factors[1], (_K, _N))
        nodes = (*self.graph.inputs, *self.graph.outputs)
        self.others = {
            k: (Array(f"x{k}", node.dtype, (_N,) * (_N in own)), own)
            for k, (node, own) in enumerate(zip(nodes, axes, strict=True))
            if own is not None
        }
        self.arrays = [self.left, self.right, *(array for array, _ in self.others.values())]

    def shipped(self) -> list[bytes]:
        """A library has tuned code for aligned operands with a left factor in C order, and code
        for any strides."""
        others = [ALIGNED + 1 + _N if x.unit_axes else 0 for x in self.arrays[2:]]
        choices = [(Stage.WHOLE_K, tile) for tile in (0, 1, len(self.tiles) - 1)]
        choices += [(Stage.PART_OF_K, tile) for tile in (0, 1)]
        multiples, left = 1 << _K | 1 << _N, ALIGNED + 1 + _K
        tuned = [
            [Strategy.TRITON_MATMUL, stage, tile, 0, multiples, left, ALIGNED + 1 + right, *others]
            for stage, tile in choices
            for right in self.right.unit_axes
        ]
        return list(
            map(bytes, (*tuned, *([Strategy.TRITON_MATMUL, stage, 0, 1] for stage in Stage)))
        )

    def _access(self, given: Parameters, k: int) -> tuple[str, str]:
        """An operand's pointers, and their mask."""
        array, axes = self.others[k]
        offset = given.offset(array, {d: _INDICES[d] for d in (_BATCH, *axes)})
        return f"{array.name} + {offset}", " & ".join(map(_LIMITS.__getitem__, axes)) or "None"

    def _epilogue(self, given: Parameters) -> Iterator[str]:
        names: dict[Node, str] = {}
        for node in self.graph.nodes():
            name = names[node] = f"v{len(names)}"
            args = [names[arg] for arg in node.args]
            widened = " != 0" if node.dtype is BOOL else f".to({triton_type(node.dtype.compute)})"
            if isinstance(node.op, Const):
                yield f"{name} = {constant(node.op.value, node.dtype.compute)}"
            elif isinstance(node.op, HostValue):
                yield f"{name} = value{node.op.index}{widened}"
            elif isinstance(node.op, Input) and node.op.index:
                yield f"{name} = tl.load({', '.join(self._access(given, node.op.index))}){widened}"
            else:
                yield f"{name} = {(_template(node) or 'acc').format(*args, all=', '.join(args))}"
        for k, node in enumerate(self.graph.outputs, len(self.graph.inputs)):
            pointers, mask = self._access(given, k)
            stored = "tl.uint8" if node.dtype is BOOL else triton_type(node.dtype)
            yield f"tl.store({pointers}, {names[node]}.to({stored}), {mask})"

    def _products(self, given: Parameters, tile: Tile, start: str, end: str) -> list[str]:
        def pointers(array: Array, side: int, ks: str) -> str:
            indices = {_BATCH: "batch", side: _INDICES[side], _K: ks}
            return f"{array.name} + {given.offset(array, indices)}"

        dot, precision = triton_type(self.dot), "tf32" if self.tf32 else "ieee"
        step = [
            f"inside = tl.arange(0, {tile.depth}) < K - done",
            f"left = tl.load(a_pointers, {_LIMITS[_M]} & inside[None, :], 0.0).to({dot})",
            f"right = tl.load(b_pointers, {_LIMITS[_N]} & inside[:, None], 0.0).to({dot})",
            f'acc = tl.dot(left, right, acc, "{precision}", out_dtype=acc.dtype)',
            f"a_pointers += {given.offset(self.left, {_K: str(tile.depth)})}",
            f"b_pointers += {given.offset(self.right, {_K: str(tile.depth)})}",
        ]
        return [
            f"ks = {start} + tl.arange(0, {tile.depth})",
            f"a_pointers = {pointers(self.left, _M, 'ks[None, :]')}",
            f"b_pointers = {pointers(self.right, _N, 'ks[:, None]')}",
            *indented(f"for done in range({start}, {end}, {tile.depth}):", step),
        ]

    def source(self, variant: bytes, architecture: int = TENSOR_CORES) -> Source:
        given = Parameters(variant, architecture, ("K", "N", "M", "batches"), self.arrays)
        tile = self.tiles[given.tile]
        if given.stage == Stage.SUM_OF_PARTS:
            tile = Tile(4, 128, 0, 4, 1)
        elif architecture < TENSOR_CORES:  # Triton unrolls a tile's multiply-adds, which is slow
            tile = Tile(min(tile.rows, 64), min(tile.cols, 64), 16, 4, 1)
        body = [
            f"down, across = (M - 1) // {tile.rows} + 1, (N - 1) // {tile.cols} + 1",
            "batch = tl.program_id(0) // (down * across)",
            "tile = tl.program_id(0) % (down * across)",
            "# Neighbouring blocks take a band of rows, which keeps their factors in the cache.",
            "top = tile // (8 * across) * 8",
            "band = tl.minimum(down - top, 8)",
            f"rows = (top + tile % (8 * across) % band) * {tile.rows} + tl.arange(0, {tile.rows})",
            f"cols = tile % (8 * across) // band * {tile.cols} + tl.arange(0, {tile.cols})",
            f"acc = tl.full(({tile.rows}, {tile.cols}), 0, {triton_type(self.accumulator)})",
        ]
        partials = "partials + ((batch * parts + part) * M + rows[:, None]) * N + cols[None, :]"
        inside = " & ".join(_LIMITS.values())
        if given.stage == Stage.PART_OF_K:
            body += ["part, batch = batch % parts, batch // parts", "start = part * part_k"]
            body += self._products(given, tile, "start", "tl.minimum(start + part_k, K)")
            body += [f"tl.store({partials}, acc, {inside})"]
        elif given.stage == Stage.SUM_OF_PARTS:
            step = [f"acc += tl.load({partials}, {inside})"]
            body += indented("for part in tl.range(parts, loop_unroll_factor=4):", step)
            body += self._epilogue(given)
        else:
            body += [*self._products(given, tile, "0", "K"), *self._epilogue(given)]
        values = [node.dtype.compute for node in self.split.values]
        return given.source("matmul", body, tile, _BATCH, self.accumulator, values)
