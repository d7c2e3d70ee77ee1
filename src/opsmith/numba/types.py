"""Numba's names for types, as signatures and `locals=` use them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.capture import portable
from opsmith.frontend.capture.encoded import is_encoded
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import Frozen
from opsmith.frontend.tracing.value import Value


class Signature(NamedTuple):
    return_type: "Type | None"  # None leaves it to the body
    args: tuple["Type", ...]

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.args))}) -> {self.return_type}"


class Type(Frozen):
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Type) and (type(self), self._parts) == (type(other), other._parts)

    def __hash__(self) -> int:
        return hash(self._parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._parts))})"

    def __call__(self, *args: Any) -> Any:
        """Of types, it makes a signature."""
        if not all(isinstance(x, Type) for x in args):
            raise ArgumentError(f"nothing can be cast to {self}")
        return Signature(self, args)

    name = property(repr)


class Element(Type):
    """Of an array. Those that are no `Number` are records, dates and durations."""

    dtype = property(lambda self: self._parts[0])  # by which NumPy takes it for one

    def __getitem__(self, axes: slice | tuple[slice, ...]) -> "Array":
        axes = axes if isinstance(axes, tuple) else (axes,)
        return Array(self, len(axes), "C" if axes[-1].step else "F" if axes[0].step else "A")


class Number(Element):
    bitwidth = property(lambda self: 8 * self.dtype.itemsize)

    def __repr__(self) -> str:
        return "boolean" if self.dtype.kind == "b" else str(self.dtype)

    def __call__(self, *args: Any) -> Any:
        """Of a number, it makes one of this type."""
        if len(args) != 1 or isinstance(x := args[0], Type):
            return super().__call__(*args)
        if isinstance(x, Value):
            return astype(Value(x.node), self.dtype)
        with own_errors(str(self)):
            return np.asarray(x).astype(self.dtype)[()]


class Boolean(Number): ...


class Integer(Number):
    signed = property(lambda self: self.dtype.kind == "i")


class Float(Number): ...


class Complex(Number): ...


class Array(Type):
    """Any layout is accepted, whichever it names."""

    def __init__(
        self, dtype: Element, ndim: int, layout: str, readonly: bool = False, aligned: bool = True
    ) -> None:
        super().__init__(dtype, ndim, layout)

    dtype, ndim, layout = (property(lambda self, k=k: self._parts[k]) for k in range(3))  # type: ignore[misc]


class Tuple(Type):
    def __init__(self, types: Sequence[Type]) -> None:
        super().__init__(*types)

    def __repr__(self) -> str:
        return f"Tuple({list(self._parts)})"

    types = property(lambda self: self._parts)


def UniTuple(dtype: Type, count: int) -> Tuple:
    return Tuple([dtype] * count)


class ListType(Type):
    def __init__(self, dtype: Type, reflected: bool = False) -> None:
        super().__init__(dtype)

    dtype = item_type = property(lambda self: self._parts[0])


class DictType(Type):
    key_type, value_type = (property(lambda self, k=k: self._parts[k]) for k in range(2))  # type: ignore[misc]


class Set(Type):
    dtype = property(lambda self: self._parts[0])


class Optional(Type):
    type = property(lambda self: self._parts[0])


class Opaque(Type):
    """That of what is compiled in, such as a string or a function."""


def from_dtype(dtype: Any) -> Any:
    if is_encoded(np.dtype(dtype)):
        return Element(np.dtype(dtype))
    classes = {"b": Boolean, "i": Integer, "u": Integer, "f": Float, "c": Complex}
    if (dtype := np.dtype(dtype)).kind not in classes:
        raise ArgumentError(f"opsmith.numba has no type for dtype {dtype}")
    return classes[dtype.kind](dtype)


def NPDatetime(unit: str) -> Any:
    return from_dtype(f"M8[{unit}]")


def NPTimedelta(unit: str) -> Any:
    return from_dtype(f"m8[{unit}]")


def as_dtype(number: Element) -> np.dtype[Any]:
    return np.dtype(number)


boolean = bool_ = b1 = from_dtype(bool)
int8, int16, int32, int64 = i1, i2, i4, i8 = tuple(from_dtype(f"i{n}") for n in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = u1, u2, u4, u8 = tuple(from_dtype(f"u{n}") for n in (1, 2, 4, 8))
float32, float64 = f4, f8 = from_dtype("f4"), from_dtype("f8")
complex64, complex128 = c8, c16 = from_dtype("c8"), from_dtype("c16")
intp = int_ = long_ = longlong = ssize_t = int64
uintp = uint = ulong = ulonglong = size_t = uint64
intc, uintc, short, ushort, char, double = int32, uint32, int16, uint16, int8, float64
byte = uchar = uint8
void = none = Opaque("none")
string = unicode_type = Opaque("str")
List, optional = ListType, Optional
__all__ = [name for name, x in list(vars().items()) if isinstance(x, Number)] + ["void", "optional"]

portable.DEFINITIONS[Type] = repr


def parsed(written: Any) -> Any:
    """A type or a signature, or its text."""
    if not isinstance(written, str):
        return written
    try:
        return eval(written, {"__builtins__": {}}, dict(globals()))
    except Exception as error:
        raise ArgumentError(f"cannot read the type {written!r}: {error}") from None


def signature_of(written: Any) -> Signature:
    """Of a signature, a tuple of its arguments' types, or the text of either."""
    found = parsed(written)
    if isinstance(found, Signature):
        return found
    if isinstance(found, tuple) and all(isinstance(x, Type) for x in found):
        return Signature(None, found)
    raise ArgumentError(f"{written!r} is no signature; write one like 'float64(int32, float64[:])'")
