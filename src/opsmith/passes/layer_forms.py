"""Recognises the layers of passes/layers.py among a graph's nodes.

Each node gets an `Affine` form over layers where it has one. So any spelling of a requantisation,
whether a calibration's or an ONNX file's, comes to one multiply-add for each term.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import (
    ADD,
    CAST,
    CONVERT,
    FMA,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    PRIMITIVES,
    QUANTISE,
    SUBTRACT,
    XOR,
)
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Array, Matmul, Rearrangement, Reduce, beneath
from opsmith.native_tables import constant
from opsmith.passes.channel_maps import channel_values
from opsmith.passes.groups import stands_alone
from opsmith.passes.layers import (
    INFINITY,
    ONE,
    ZERO,
    Affine,
    Convolve,
    Copy,
    Given,
    Image,
    Layer,
    Pool,
    Rescale,
    Taps,
    Total,
)
from opsmith.passes.lines import MAX_HEIGHT
from opsmith.passes.pack import held_by, is_depthwise, is_fixed
from opsmith.passes.panels import Panels
from opsmith.passes.precision import weights_of

_DIVIDE, _RINT = PRIMITIVES["divide"], PRIMITIVES["rint"]
_BYTES = INT8, UINT8
_MOST_LINES = constant("kMaxLines", "abi.h") - 2  # in a window


def _are_fixed(dims: Iterable[Dim]) -> bool:
    return all(isinstance(n, int) for n in dims)


def image_of(shape: Shape) -> Image | None:
    """Channels come last, and a dimension that is not fixed belongs to the batch."""
    count = max(1, min(3, len(shape) - 1))
    while count and not _are_fixed(shape[-count:]):
        count -= 1
    if not (shape and count) or 0 in shape:
        return None
    inner = cast(tuple[int, int, int], (1, 1, *shape[-count:])[-3:])
    return Image(sizes.product(shape[:-count]), *inner) if inner[0] < MAX_HEIGHT else None


def _layout(node: Node) -> Layout | None:
    """In bytes, over the node beneath it, if that were an array of bytes in C order."""
    if not node.op.aliases:
        return Layout.dense(0, node.shape, INT8)
    if not (isinstance(node.op, Rearrangement) and (inner := _layout(node.args[0]))):
        return None
    layout, gaps = inner.through(node.op)
    return layout if gaps == 0 else None


def _numbers(node: Node) -> Array | None:
    """Of a constant with one for each channel, or with one throughout, as a pool's divisor has."""
    if (values := channel_values(node)) is None and is_fixed(node):
        own = held_by(node)[2]
        first = own.flat[:1].astype(float)
        return first if np.isfinite(first).all() and (own == first).all() else None
    return values


def _views(node: Node) -> list[Node]:
    """The operands of a short run of one operation, if they are all views."""
    stack, found = [node], list[Node]()
    while stack and len(stack) + len(found) <= _MOST_LINES:
        if (x := stack.pop()).op is node.op:
            stack += x.args
        else:
            found.append(x)
    return found if not stack and all(x.op.aliases for x in found) else []


def _is_in_memory(layer: Layer) -> bool:
    """Otherwise the kernel that computes it had better store bytes."""
    source = beneath(layer.node) if isinstance(layer, Given) else None
    return (
        not source or layer.dtype in _BYTES or isinstance(source.op, Input) or stands_alone(source)
    )


def _is_finite(form: Affine) -> bool:
    return not any(isinstance(x, Given) and x.dtype is FLOAT32 for x, _ in form.terms)


def _keeps_bytes(form: Affine) -> bool:
    """As when a file quantises again with the same scale, after a pool or a reshape."""
    (x, factors), *others = form.terms
    levels = np.arange(-128, 128)[:, None]
    found = np.rint(np.clip(levels * factors + form.offsets, form.low, form.high))
    return x.dtype is INT8 and not others and bool((found + (form.zero or 0) == levels).all())


class Forms:
    def __init__(self, nodes: list[Node]) -> None:
        self.forms: dict[Node, Affine] = {}
        self._layers: dict[tuple[int, DType], Layer] = {}  # by their forms
        for node in nodes:
            if node.dtype in (*_BYTES, INT32, FLOAT32) and (image := image_of(node.shape)):
                with np.errstate(all="ignore"):
                    form = self._form(node, image)
                numbers = (form.offsets, *(x for _, x in form.terms)) if form else ()
                if form and all((np.abs(x) < 1e30).all() for x in numbers):
                    self.forms[node] = form
                elif node.dtype is not INT32:
                    self.forms[node] = Affine.of(Given(image, node.dtype, (), node))

    def layer(self, node: Node) -> Layer | None:
        """One that holds the node's own elements."""
        if not (form := self.forms.get(node)):
            return None
        (first, factors), *others = form.terms
        is_same = form.is_linear and not (others or form.offsets.any() or (factors != 1).any())
        if is_same and first.dtype is node.dtype:
            return first
        if node.dtype is INT32 or not _is_finite(form):
            return None
        if node.dtype is FLOAT32 and form.zero is not None:
            return None
        if (key := (id(form), node.dtype)) not in self._layers:
            if node.dtype in _BYTES:
                low, high = map(np.array, node.dtype.bounds)
                form = form._replace(zero=0, low=low, high=high)
            self._layers[key] = _rescale(form, node.dtype)
        return self._layers[key]

    def _form(self, node: Node, image: Image) -> Affine | None:
        op = node.op
        if isinstance(op, Matmul | Convolution):
            return self._product(node, op, image)
        if isinstance(op, Rearrangement):
            layout, source = _layout(node), beneath(node)
            is_same = layout and layout.address == 0 == layout.gaps
            return self.forms.get(source) if is_same and image_of(source.shape) == image else None
        if isinstance(op, Reduce):
            return self._reduced(node, op, image)
        if node.dtype in _BYTES and op in (CAST, CONVERT, QUANTISE):
            return self._bytes(node)
        if op in (ADD, MAXIMUM) and (pooled := self._unrolled(node, image)):
            return pooled
        return None if node.dtype in _BYTES else self._arithmetic(node)

    def _operand(self, node: Node, k: int) -> Affine | None:
        """Unless it is broadcast."""
        return self.forms.get(node.args[k]) if node.args[k].shape == node.shape else None

    def _linear(self, node: Node, k: int) -> Affine | None:
        if (form := self._operand(node, k)) and not (form.is_linear and len(form.terms) == 1):
            layer = self.layer(node.args[k])
            return Affine.of(layer) if layer else None
        return form

    def _arithmetic(self, node: Node) -> Affine | None:
        op, args = node.op, node.args
        if op in (CAST, CONVERT):
            is_exact = node.dtype is FLOAT32 or args[0].dtype.is_integer
            return self._operand(node, 0) if is_exact else None
        if op is _RINT:
            form = self._operand(node, 0)
            return form and form._replace(zero=form.zero or 0)
        if op not in (ADD, SUBTRACT, MULTIPLY, _DIVIDE, FMA, MINIMUM, MAXIMUM):
            return None
        if node.dtype is INT32 and op not in (ADD, SUBTRACT):
            return None  # it may wrap
        values = list(map(_numbers, args))
        k = int(values[0] is not None and op not in (SUBTRACT, _DIVIDE))
        if not (form := self._operand(node, k)):
            return None
        if (other := values[1 - k]) is None:
            return self._sum(self._linear(node, 0), self._linear(node, 1)) if op is ADD else None
        if op in (MINIMUM, MAXIMUM):
            return form.clipped(*((-INFINITY, other) if op is MINIMUM else (other, INFINITY)))
        if op in (ADD, SUBTRACT):
            return form.mapped(ONE, other if op is ADD else -other)
        if op is _DIVIDE and not _is_finite(form):
            # An input is often halfway between two levels, where a reciprocal would tip it over.
            given = self.layer(args[0])
            return Affine(((given, other),), divides=True) if given else None
        if op is not FMA:
            return form.mapped(other if op is MULTIPLY else 1 / other, ZERO)
        if values[2] is not None:
            return form.mapped(other, values[2])
        first = self._linear(node, k)
        return self._sum(first and first.mapped(other, ZERO), self._linear(node, 2))

    @staticmethod
    def _sum(a: Affine | None, b: Affine | None) -> Affine | None:
        return a and b and Affine(a.terms + b.terms, a.offsets + b.offsets)

    def _bytes(self, node: Node) -> Affine | None:
        """Unsigned bytes are kept as signed ones, which is what the microkernels multiply."""
        (x,), shift = node.args, 128 * (node.dtype is UINT8)
        if x.op is XOR and (x.dtype, node.dtype, x.args[1].number) == (UINT8, INT8, 128):
            form = self._operand(x, 0)
            return form and form.mapped(ONE, np.array(-128.0))
        form = self._operand(node, 0)
        if form and node.op is QUANTISE and form.zero is None:
            form = form._replace(zero=0).clipped(ZERO, np.array(255.0))
        if not form or form.zero is None or not all(_is_in_memory(x) for x, _ in form.terms):
            return None
        zero = form.zero - shift
        if (form.low + zero < -128).any() or (form.high + zero > 127).any():
            return None
        form = form._replace(zero=zero)
        signed = Affine.of(form.terms[0][0] if _keeps_bytes(form) else _rescale(form, INT8))
        return signed._replace(offsets=np.array(float(shift)))

    def _product(self, node: Node, op: Matmul | Convolution, image: Image) -> Affine | None:
        if not (op.precision and op.precision.core and (weights := weights_of(node))):
            return None
        source, _, array = held_by(weights)
        if node.args[0].dtype is not INT8 or array.dtype != np.int8:
            return None
        if not (x := self.layer(node.args[0])) or x.image.batch != image.batch:
            return None
        axes, fill, is_thin = [Taps(), Taps()], 0, is_depthwise(op, array.shape)
        if isinstance(op, Convolution):
            dims = (*node.shape[1:], *node.args[0].shape[1:], *(n for a in op.axes for n in a))
            if op.transposed or op.axes[2:] or not _are_fixed(dims):
                return None
            if op.groups != 1 and not is_thin:
                return None
            axes, fill = [*axes, *(Taps(*cast(Taps, a)) for a in op.axes)][-2:], op.fill
        if axes[0].taps > _MOST_LINES or min(a.padding for a in axes) < 0:
            return None
        if x.fill not in (None, fill) and isinstance(op, Convolution):
            x = Copy(x.image, x.dtype, (x,))
        x.fill = fill if isinstance(op, Convolution) else x.fill
        array = array.reshape(axes[0].taps, axes[1].taps, *array.shape[-2:])
        rounding = source if isinstance(source, Panels) else None
        return Affine.of(Convolve(image, INT32, (x,), axes[0], axes[1], array, is_thin, rounding))

    def _foldable(self, x: Node, takes_maximum: bool) -> Affine | None:
        """As one term, so that a fold can go beneath its factors."""
        if not (form := self.forms.get(x)) or not all(y.follows_product for y, _ in form.terms):
            return None
        (first, factors), *others = form.terms
        if takes_maximum and not others and (factors > 0).all():
            return form
        if form.is_linear and not others and first.dtype is not INT32 and not takes_maximum:
            return form
        layer = self.layer(x)
        return Affine.of(layer) if layer else None

    def _reduced(self, node: Node, op: Reduce, image: Image) -> Affine | None:
        """Over whole images, or over the taps of a large window."""
        (x,) = node.args
        if op.combine not in (ADD, MAXIMUM) or op.finds_first or not (layout := _layout(x)):
            return None
        if not _are_fixed([own[d] for own in (layout.shape, layout.strides) for d in op.axes]):
            return None
        steps = (
            cast(int, layout.strides[d]) * np.arange(cast(int, layout.shape[d])) for d in op.axes
        )
        offsets = reduce(np.add.outer, steps, np.array(0)).ravel().tolist()
        first = replace(layout, shape=node.shape)
        return self._pooled(beneath(x), first, offsets, op.combine is MAXIMUM, image)

    def _unrolled(self, node: Node, image: Image) -> Affine | None:
        """Over the taps of a small window, each of which is a view."""
        if not (views := _views(node)):
            return None
        source, taps = beneath(views[0]), [x for x in map(_layout, views) if x]
        if len(taps) < len(views) or any(beneath(x) is not source for x in views):
            return None
        first = replace(taps[0], address=0)
        if first.shape != node.shape or any(replace(x, address=0) != first for x in taps):
            return None
        offsets = [x.address for x in taps]
        return self._pooled(source, first, offsets, node.op is MAXIMUM, image)

    def _pooled(
        self, x: Node, first: Layout, offsets: Sequence[Dim], takes_maximum: bool, image: Image
    ) -> Affine | None:
        """Folds the elements of `x` that lie at these offsets from those of `first`."""
        if x.dtype is not FLOAT32 or not (whole := image_of(x.shape)):
            return None
        if not (axes := _window(whole, first, offsets, image)):
            return None
        is_total = not takes_maximum and axes[0].taps == whole.height > 1
        if axes[0].taps > _MOST_LINES and not is_total:
            return None
        if not (form := self._foldable(x, takes_maximum)):
            return None
        ((source, factors),) = form.terms
        dtype = source.dtype if takes_maximum or source.dtype is FLOAT32 else INT32
        pool = (
            Total(image, dtype, (source,), axes[1])
            if is_total
            else Pool(image, dtype, (source,), *axes, takes_maximum)
        )
        count = 1 if takes_maximum else len(offsets)
        return form._replace(terms=((pool, factors),), offsets=form.offsets * count)


def _window(
    whole: Image, first: Layout, offsets: Sequence[Dim], image: Image
) -> tuple[Taps, Taps] | None:
    """The axes of the window that has those taps, if there is one."""
    layout, gaps = first.reshaped(tuple(image))
    if not (gaps == 0 == layout.address and _are_fixed((*offsets, *layout.strides))):
        return None
    pixel, line = whole.channels, whole.width * whole.channels
    taps, (apart, down, across, step) = np.array(offsets), cast(tuple[int, ...], layout.strides)
    lines, pixels = np.unique(taps // line), np.unique(taps % line // pixel)
    rows, cols = (
        Taps(len(at), max(stride // size, 1), int(at[1]) if len(at) > 1 else 1)
        for at, stride, size in ((lines, down, line), (pixels, across, pixel))
    )
    if min(rows.dilation, cols.dilation) < 1:
        return None
    strides = whole.height * line, rows.stride * line, cols.stride * pixel, 1
    found = zip(image, strides, (apart, down, across, step), strict=True)
    is_window = (
        sorted(offsets) == [y * line + x * pixel for y in rows.at(0) for x in cols.at(0)]  # type: ignore[type-var]
        and (image.batch, image.channels) == (whole.batch, whole.channels)
        and all(n == 1 or a == b for n, a, b in found)
        and rows.at(image.height - 1)[-1] < whole.height
        and cols.at(image.width - 1)[-1] < whole.width
    )
    return (rows, cols) if is_window else None


def _rescale(form: Affine, dtype: DType) -> Rescale:
    operands = tuple(x for x, _ in form.terms)
    return Rescale(operands[0].image, dtype, operands, form)
