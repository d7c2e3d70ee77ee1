"""The operations that have no operands."""

from dataclasses import dataclass

from opsmith.ir.constants import Constant
from opsmith.ir.operation import Op
from opsmith.ir.sizes import Dim, Shape


class Leaf(Op):
    def attributes(self) -> list[str]:
        return [repr(next(iter(vars(self).values())))]


@dataclass(frozen=True)
class Input(Leaf):
    index: int
    shape: Shape = ()

    name = "input"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True, eq=False)
class Parameter(Leaf):
    """A value that a loop carries, while its body is being traced. Each is distinct."""

    shape: Shape

    name = "parameter"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True, eq=False)
class Const(Leaf):
    value: float  # or an int, or a bool

    name = "const"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and repr(self.value) == repr(other.value)  # -0.0 == 0.0

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Captured(Leaf):
    constant: Constant

    name = "array"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        return self.constant.array.shape


@dataclass(frozen=True)
class SizeValue(Leaf):
    """A symbolic size, as an int64."""

    dim: Dim

    name = "size"


@dataclass(frozen=True)
class HostValue(Leaf):
    """In a GPU's kernel, a number that the host works out."""

    index: int

    name = "argument"
