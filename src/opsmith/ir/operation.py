"""What a node does. The kinds are in leaves.py, primitives.py, structural.py and regions.py."""

from collections.abc import Iterable, Sequence
from dataclasses import Field, fields, is_dataclass
from typing import TYPE_CHECKING

from opsmith.ir.sizes import Dim, Shape

if TYPE_CHECKING:
    from opsmith.ir.regions import Region


class Op:
    """Immutable. Its fields are the node's attributes, and its class says what passes ask."""

    name: str
    arity: int | None = 0  # None for several
    aliases = False  # its result is its operand's memory, seen with other strides
    moved = slice(0)  # the operands whose elements it passes on unchanged
    is_rounded = False  # a half type holds its results, which otherwise stay in float32

    @property
    def regions(self) -> Sequence["Region"]:
        return ()

    def result_shape(self, *operands: Shape) -> Shape:
        return ()

    def agreements(self, *operands: Shape) -> Iterable[tuple[Dim, Dim]]:
        """Pairs of sizes that must be equal. Whoever makes the node sees to that."""
        return ()

    def attributes(self) -> list[str]:
        own: Iterable[Field[object]] = fields(self) if is_dataclass(self) else ()
        return [f"{x.name}={getattr(self, x.name)!r}" for x in own if x.repr]
