"""Writes attention as one Triton kernel, which goes over the keys with an online softmax, as
FlashAttention does."""

import math
from collections.abc import Sequence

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
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.structural import Attention

_SIZES = ("depth", "width", "keys", "queries", "count0", "count1", "count2")
_DEPTH, _WIDTH, _KEYS, _QUERIES, *_BATCH = range(len(_SIZES))
_PART = 64  # of a depth or a width that no block holds


class AttentionWriter:
    """`dtypes` are those of the queries, keys, values, any mask, and the result."""

    tiles = ()

    def __init__(self, op: Attention, dtypes: Sequence[DType], tf32: bool) -> None:
        self.op, self.dtype, self.accumulator, self.tf32 = op, dtypes[-1], dtypes[-1].compute, tf32
        self.q, self.k = Array("q", dtypes[0], (_DEPTH,)), Array("k", dtypes[1], (_DEPTH, _KEYS))
        self.v, self.out = Array("v", dtypes[2], (_WIDTH,)), Array("out", dtypes[-1], (_WIDTH,))
        self.mask = Array("mask", dtypes[3], (_KEYS,)) if len(dtypes) > 4 else None
        self.arrays = [self.q, self.k, self.v, *filter(None, [self.mask]), self.out]

    def shipped(self) -> list[bytes]:
        """A library has tuned code for the usual heads without a mask, and code for anything."""
        modes = [ALIGNED + 1 + array.unit_axes[0] for array in self.arrays]
        multiples = 1 << _DEPTH | 1 << _WIDTH
        tuned = [[Strategy.TRITON_ATTENTION, 0, bits, 0, multiples, *modes] for bits in (6, 7)]
        return list(map(bytes, (*tuned * (not self.mask), [Strategy.TRITON_ATTENTION, 0, 0, 1])))

    def _tile(self, bits: int, architecture: int) -> Tile:
        """Its rows are queries, its columns the result's, and its depth is keys."""
        block = 1 << bits if bits else _PART
        if architecture < TENSOR_CORES:
            return Tile(16, block, 16, 4, 1)
        if not self.dtype.is_half or not bits:
            return Tile(32, block, 32 if block * self.accumulator.size <= 512 else 16, 4, 2)
        return Tile(64, block, 64, 4, 3) if block <= 128 else Tile(64, block, 32, 4, 2)

    def _load(self, given: Parameters, array: Array, axes: dict[int, str], whole: bool) -> str:
        """A block with these two dimensions. If it is `whole`, all its keys exist."""
        indices = dict(zip(axes, map("{}[{}]".format, axes.values(), (":, None", "None, :"))))  # noqa: B905
        limits = [f"({x} < {_SIZES[d]})" for d, x in indices.items() if not (whole and d == _KEYS)]
        return f"tl.load({array.name} + {given.offset(array, indices)}, {' & '.join(limits)}, 0)"

    def _dot(self, left: str, right: str, onto: str) -> str:
        dtype, precision = triton_type(self.dtype), "tf32" if self.tf32 else "ieee"
        operands = f"{left}.to({dtype}), {right}.to({dtype}), {onto}"
        return f'tl.dot({operands}, "{precision}", out_dtype={triton_type(self.accumulator)})'

    def _scores(self, given: Parameters, tile: Tile, whole: bool) -> list[str]:
        keys = self._load(given, self.k, {_DEPTH: "depths", _KEYS: "keys_at"}, whole)
        lines = [f"scores = {self._dot('query', keys, 'scores')}"]
        if not given.tile:
            part = [f"depths = done + tl.arange(0, {_PART})", self._query(given), *lines]
            lines = indented(f"for done in range(0, depth, {_PART}):", part)
        lines.insert(0, f"scores = tl.full(({tile.rows}, {tile.depth}), 0, hidden.dtype)")
        lines.append("scores *= scale")
        if self.mask:
            mask = self._load(given, self.mask, {_QUERIES: "rows", _KEYS: "keys_at"}, whole)
            if self.dtype.size == 8:  # Triton 3.6 would lay the product out for the mask's bytes
                mask = f"tl.max({mask}[:, :, None], 2)"
            masked = f"scores = tl.where({mask} != 0, scores, hidden)"
            lines.append(masked if self.mask.dtype is BOOL else f"scores += {mask}.to(scale.dtype)")
        visible = (
            "(keys_at[None, :] < keys)" + " & (keys_at[None, :] <= rows[:, None])" * self.op.causal
        )
        return lines if whole else [*lines, f"scores = tl.where({visible}, scores, hidden)"]

    def _query(self, given: Parameters) -> str:
        return f"query = {self._load(given, self.q, {_QUERIES: 'rows', _DEPTH: 'depths'}, False)}"

    @property
    def _is_binary(self) -> bool:
        """Whether scores count in powers of two. A mask's lowest number would overflow so."""
        return not self.mask or self.mask.dtype is BOOL

    def _keys(self, given: Parameters, tile: Tile, start: str, end: str, whole: bool) -> list[str]:
        power = "tl.exp2" if self._is_binary else "tl.exp"
        values = self._load(given, self.v, {_KEYS: "keys_at", _WIDTH: "cols"}, whole)
        step = [
            f"keys_at = first + tl.arange(0, {tile.depth})",
            *self._scores(given, tile, whole),
            "new_max = tl.maximum(row_max, tl.max(scores, 1))",
            "shift = tl.where(new_max == hidden, 0, new_max)",
            f"weights, rescale = {power}(scores - shift[:, None]), {power}(row_max - shift)",
            "row_sum, row_max = row_sum * rescale + tl.sum(weights, 1), new_max",
            f"acc = {self._dot('weights', values, 'acc * rescale[:, None]')}",
        ]
        return indented(f"for first in range({start}, {end}, {tile.depth}):", step)

    def source(self, variant: bytes, architecture: int = TENSOR_CORES) -> Source:
        given = Parameters(variant, architecture, _SIZES, self.arrays)
        tile, causal = self._tile(given.tile, architecture), self.op.causal
        scale = self.op.scale * (math.log2(math.e) if self._is_binary else 1)
        batch = dict(zip(_BATCH, ("i0", "i1", "i2"), strict=True))
        indices = {_QUERIES: "rows[:, None]", _WIDTH: "cols[None, :]"}
        body = [
            f"down, across = (queries - 1) // {tile.rows} + 1, (width - 1) // {tile.cols} + 1",
            "# The last queries see the most keys, so they start first.",
            f"top = (down - 1 - tl.program_id(0) % down) * {tile.rows}",
            f"rows = top + tl.arange(0, {tile.rows})",
            f"cols = tl.program_id(0) // down % across * {tile.cols} + tl.arange(0, {tile.cols})",
            "batch = tl.program_id(0) // (down * across)",
            "i0, i1, i2 = batch % count0, batch // count0 % count1, batch // count0 // count1",
            *(f"{array.name} += {given.offset(array, batch)}" for array in self.arrays),
            f"scale = {constant(scale, self.accumulator)}",
            f"hidden = {constant(-math.inf, self.accumulator)}",
            f"row_sum = tl.full(({tile.rows},), 0, hidden.dtype)",
            "row_max = row_sum + hidden",
            f"acc = tl.full(({tile.rows}, {tile.cols}), 0, hidden.dtype)",
            *([f"depths = tl.arange(0, {tile.cols})", self._query(given)] if given.tile else ()),
            f"plain = {'tl.minimum(keys, top)' if causal else 'keys'}",
            f"plain = plain // {tile.depth} * {tile.depth}",
            *self._keys(given, tile, "0", "plain", whole=True),
            f"last = {f'tl.minimum(keys, top + {tile.rows})' if causal else 'keys'}",
            *self._keys(given, tile, "plain", "last", whole=False),
            "# A query that sees no key gives zeros.",
            "acc /= tl.where(row_sum == 0, 1, row_sum)[:, None]",
            f"tl.store(out + {given.offset(self.out, indices)}, acc.to(out.dtype.element_ty), "
            "(rows[:, None] < queries) & (cols[None, :] < width))",
        ]
        return given.source("attention", body, tile, _BATCH[0], self.accumulator)
