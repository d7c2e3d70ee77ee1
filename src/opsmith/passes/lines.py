"""Schedules a chain of layers depth first, and gives each line a place in the chain's scratch.

A line is computed just before its first reader, and its memory is free after its last. So a 3 x 3
window keeps three lines of its image, and its results take the place of those that it has left.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opsmith.ir.dtypes import INT8
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Shape
from opsmith.ir.structural import Anchor, Array, Loops, Number
from opsmith.native_tables import constant, enumeration
from opsmith.passes.byte_panels import (
    Core,
    Gemm,
    Scales,
    packed_weights,
    padding_of,
    pitch,
    rounded_up,
)
from opsmith.passes.layers import Convolve, Copy, Layer, Line, Rescale, Windowed
from opsmith.passes.panels import Kind, Panels

_AREAS, _AREA_BITS = enumeration("Area", "abi.h"), constant("kAreaBits", "abi.h")
MAX_INPUTS, MAX_HEIGHT = 2**_AREA_BITS - _AREAS["Inputs"], 2 ** (16 - _AREA_BITS)
_CHUNK = 16  # padding is written, and a microkernel may read on, by this many bytes


class Stage(NamedTuple):
    """As in abi.h."""

    layer: Layer
    lines: int
    constants: int
    before: int
    size: int
    after: int
    source: int | None  # which input it copies


@dataclass(frozen=True, eq=False)
class Chain(Anchor):
    """Its operands are its constants, and then its inputs."""

    core: Core = field(repr=False)
    stages: Sequence[Stage] = field(repr=False)
    scratch: int = field()
    unit: int = field(repr=False)
    schedule: int = field(repr=False)  # its offset in the constants

    name = "chain"
    arity = None

    def result_shape(self, *operands: Shape) -> Shape:
        return tuple(self.stages[-1].layer.image)

    def loops(self, *operands: Shape) -> Loops:
        """They only give each image's strides."""
        own = 3, 2, 1, 0
        return Loops(self.result_shape()[::-1], ((None,) * 4, *[own] * len(operands[1:])), own)

    def reference(self, number: Number, *operands: Array) -> Any:
        raise AssertionError("the interpreter runs before any pass")

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        raise AssertionError("gradients are taken before any pass")


def _depth_first(layers: Sequence[Layer]) -> list[Line]:
    own, order = set(layers), dict[Line, None]()
    stack = [(layers[-1], y) for y in reversed(range(layers[-1].image.height))]
    while stack:
        layer, y = stack[-1]
        if missing := [x for x in layer.reads(y) if x and x[0] in own and x not in order]:
            stack.append(missing[0])
        else:
            order[stack.pop()] = None
    return list(order)


def _first_fit(sizes: Array, firsts: Array, lasts: Array) -> Array:
    """An offset for each buffer, the largest first. Each lives from one time to another."""
    offsets = np.full(len(sizes), -1)
    for k in np.argsort(-sizes, kind="stable"):
        others, at = (offsets >= 0) & (firsts <= lasts[k]) & (lasts >= firsts[k]), 0
        for start, size in sorted(zip(offsets[others], sizes[others], strict=True)):
            if start >= at + sizes[k]:
                break
            at = max(at, start + size)
        offsets[k] = at
    return offsets


def _margins(layers: Sequence[Layer]) -> dict[Layer, tuple[int, int]]:
    """The bytes of padding before and after each one's lines."""
    found = defaultdict[Layer, tuple[int, int]](lambda: (0, 0))
    for layer in (x for x in layers if isinstance(x, Windowed)):
        (x,), last = layer.operands, layer.across.at(layer.image.width - 1)[-1]
        pixels = layer.across.padding, last + 1 - x.image.width
        before, after = (rounded_up(n * x.image.channels, _CHUNK) for n in pixels)
        found[x] = max(found[x][0], before), max(found[x][1], after)
    return found


def _room_for_a(layer: Layer, core: Core) -> int:
    if not isinstance(layer, Convolve) or layer.is_depthwise:
        return 0
    gemm = Gemm.of(layer, core)
    return 0 if gemm.is_in_place else min(core.mr, layer.image.width) * gemm.row_bytes(core)


class _Writer:
    def __init__(self, layers: Sequence[Layer], inputs: Sequence[Layer], core: Core) -> None:
        self.layers, self.inputs, self.core = layers, inputs, core
        self.order, self.margins = _depth_first(layers), _margins(layers)
        self.data = bytearray()

    def _stored(self, array: Array, unit: int = 8) -> int:
        self.data += bytes(-len(self.data) % unit)
        start = len(self.data)
        self.data += array.tobytes()
        return start

    def _size(self, layer: Layer) -> int:
        return layer.image.width * pitch(layer, self.core) * layer.dtype.size

    def _stage(self, layer: Layer) -> Stage:
        start, (before, after) = 0, self.margins[layer]
        if isinstance(layer, Convolve):
            start = self._stored(packed_weights(layer, self.core))
        elif isinstance(layer, Rescale):
            start = self._stored(Scales.of(layer, self.core).numbers)
        lines = 1 + len([*layer.reads(0)]) + bool(_room_for_a(layer, self.core))
        source = next((k for k, x in enumerate(self.inputs) if x in layer.operands), None)
        return Stage(layer, lines, start, before, self._size(layer), after, source)

    def _places(self, unit: int) -> tuple[dict[Line | int, int], int]:
        """Of each line, and of packed A by the time that it is used. Also gives their end."""
        spans: dict[Line | int, list[int]] = {}
        for time, (layer, y) in enumerate(self.order):
            for line in layer.reads(y):
                if line and line in spans:
                    spans[line][-1] = time
            if layer is not self.layers[-1]:
                before, after = self.margins[layer]
                size = rounded_up(before, unit) + self._size(layer) + after
                spans[layer, y] = [rounded_up(size, unit), time, time]
            if room := _room_for_a(layer, self.core):
                spans[time] = [rounded_up(room, unit), time, time]
        sizes, firsts, lasts = np.array([*spans.values()]).reshape(-1, 3).T
        offsets = _first_fit(sizes, firsts, lasts)
        places = {
            key: int(at)
            + (0 if isinstance(key, int) else rounded_up(self.margins[key[0]][0], unit))
            for key, at in zip(spans, offsets, strict=True)
        }
        return places, int((offsets + sizes).max(initial=0))

    def _blanks(self, unit: int) -> dict[int, int]:
        """Where the constants have a line of each byte that is padding."""
        readers = defaultdict[int, set[Layer]](set)
        for layer, y in self.order:
            if None in layer.reads(y):
                readers[padding_of(layer)].add(
                    layer.operands[0] if isinstance(layer, Windowed) else layer
                )
        found = {}
        for byte, own in readers.items():
            before = rounded_up(max(self.margins[x][0] for x in own), unit)
            size = before + max(self._size(x) + self.margins[x][1] for x in own) + _CHUNK
            found[byte] = self._stored(np.full(size, byte, np.int8), unit) + before
        return found

    def run(self) -> tuple[Chain, Panels]:
        for unit in (8 << k for k in range(20)):  # the finest in which an address fits its bits
            self.data.clear()
            (places, end), blanks = self._places(unit), self._blanks(unit)
            if max(len(self.data), end) < unit * MAX_HEIGHT:
                break

        def address(reader: Layer, line: Line | int | None) -> int:
            if line is None:
                area, index = _AREAS["Constants"], blanks[padding_of(reader)] // unit
            elif isinstance(line, int) or line in places:
                area, index = _AREAS["Scratch"], places[line] // unit
            elif line[0] in self.inputs:
                area, index = _AREAS["Inputs"] + self.inputs.index(line[0]), line[1]
            else:
                area, index = _AREAS["Output"], line[1]
            return index << _AREA_BITS | area

        numbers, words = {layer: k for k, layer in enumerate(self.layers, 1)}, list[int]()
        for time, (layer, y) in enumerate(self.order):
            lines = (layer, y), *layer.reads(y), *[time] * (time in places)
            words += numbers[layer], *(address(layer, x) for x in lines)
        schedule = self._stored(np.array([*words, 0], "<u2"))
        stages = list(map(self._stage, self.layers))
        rounded = [x.rounding for x in self.layers if isinstance(x, Convolve) and x.rounding]
        constants = Panels(
            np.frombuffer(bytes(self.data), np.int8),
            kind=Kind(INT8),
            error=sum(x.error for x in rounded),
            energy=sum(x.energy for x in rounded),
        )
        return Chain(self.core, stages, end + _CHUNK, unit, schedule), constants


def scheduled(layers: Sequence[Layer], inputs: Sequence[Layer], core: Core) -> tuple[Chain, Panels]:
    """The last layer gives the result, and only a `Copy` reads one of the inputs."""
    assert all(isinstance(x, Copy) for x in layers if not set(x.operands).isdisjoint(inputs))
    return _Writer(layers, inputs, core).run()
