"""Matches a call's arguments with a schema's."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, suggestion
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import as_dtype
from opsmith.schema.model import Argument, Schema, Type

Converter = Callable[[Any, bool], Any]  # takes a value, and whether a number may be a tensor

_NUMBERS = (int, float, complex)
_DTYPE_WORDS = {"long": "int64", "float": "float32", "double": "float64", "int": "int32"}


class Mismatch(Exception):
    """A call that this schema does not take. Another overload may."""


def _tensor(value: Any, lenient: bool) -> Any:
    if isinstance(value, Value):
        if lenient or not value.weak:
            return value
    elif hasattr(value, "shape") or (lenient and isinstance(value, _NUMBERS)):
        return value
    elif lenient and isinstance(value, list | tuple):
        return np.asarray(value)
    raise Mismatch


def _scalar(value: Any, lenient: bool) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufcV":
        return value.item()
    if isinstance(value, _NUMBERS) or (isinstance(value, Value) and value.weak):
        return value
    if lenient and getattr(value, "shape", None) == ():
        return value if isinstance(value, Value) else value.item()
    raise Mismatch


def _float(value: Any, lenient: bool) -> Any:
    if isinstance(number := _scalar(value, lenient), complex):
        raise Mismatch
    return (
        number * 1.0
        if isinstance(number, Value) and number.type.kind != "f"
        else (number if isinstance(number, Value) else float(number))
    )


def _int(value: Any, lenient: bool) -> Any:
    if isinstance(value, Value) and value.weak and value.type.is_integer:
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise Mismatch
    return operator.index(value)


def _bool(value: Any, lenient: bool) -> bool:
    if isinstance(value, bool | np.bool_) or (lenient and type(value) is int and value in (0, 1)):
        return bool(value)
    raise Mismatch


def _str(value: Any, lenient: bool) -> str:
    if not isinstance(value, str):
        raise Mismatch
    return value


def _dtype(value: Any, lenient: bool) -> np.dtype[Any]:
    try:
        if value is None or (hasattr(value, "__array__") and not isinstance(value, type)):
            raise Mismatch
        return as_dtype(value).numpy
    except ArgumentError:
        raise Mismatch from None


_CONVERTERS: dict[str, Converter] = {
    **{"Tensor": _tensor, "Scalar": _scalar, "complex": _scalar, "str": _str, "ScalarType": _dtype},
    **dict.fromkeys(("float", "SymFloat"), _float),
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), _int),
    **dict.fromkeys(("bool", "SymBool"), _bool),
}


def _converter(kind: Type) -> Converter:
    if not kind.wrappers:
        return _CONVERTERS.get(kind.base, lambda value, lenient: value)
    inner = _converter(kind.inner)
    if kind.is_optional:
        return lambda value, lenient: None if value is None else inner(value, lenient)
    length = int(kind.wrappers[-1][1:-1] or 0)
    container = list if kind.has_tensors else tuple

    def convert(value: Any, lenient: bool) -> Any:
        if isinstance(value, list | tuple | range):
            return container(inner(item, lenient) for item in value)
        if not 0 < length <= 64 or kind.has_tensors:
            raise Mismatch
        return (inner(value, lenient),) * length

    return convert


def default_of(argument: Argument) -> Any:
    value = argument.default_value
    if argument.type.base == "ScalarType" and isinstance(value, str):
        value = _DTYPE_WORDS.get(value, value)
    try:
        return _converter(argument.type)(value, True)
    except Mismatch:
        return value


class Binder:
    def __init__(self, schema: Schema) -> None:
        self.arguments = schema.arguments
        self._names = [argument.name or "" for argument in self.arguments]
        self._positional = sum(not argument.keyword_only for argument in self.arguments)
        self._outs = [out.name or "" for out in schema.outs]
        self._converters = [_converter(argument.type) for argument in self.arguments]
        self._defaults = {a.name: default_of(a) for a in self.arguments if a.default is not None}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], lenient: bool) -> list[Any]:
        """A value for each argument, in the schema's order."""
        if len(args) > self._positional:
            raise Mismatch(f"it takes {self._positional} positional argument(s), not {len(args)}")
        given = dict(zip(self._names, args, strict=False))
        for name, value in kwargs.items():
            if name == "out" and name not in self._names:
                outs = value if isinstance(value, tuple) else () if value is None else (value,)
                if len(outs) != len(self._outs):
                    raise Mismatch(f"it has {len(self._outs)} out argument(s), not {len(outs)}")
                given.update(zip(self._outs, outs, strict=True))
            elif name in given:
                raise Mismatch(f"{name} is given twice")
            elif name not in self._names:
                raise Mismatch(f"it has no argument {name}.{suggestion(name, self._names)}")
            else:
                given[name] = value
        values = []
        for name, argument, convert in zip(
            self._names, self.arguments, self._converters, strict=True
        ):
            if name not in given:
                if name not in self._defaults:
                    raise Mismatch(f"{name} is missing")
                values.append(self._defaults[name])
                continue
            try:
                values.append(convert(given[name], lenient and not argument.writes))
            except (Mismatch, ValueError):
                found = type(given[name]).__name__
                raise Mismatch(f"{name} must be {argument.type}, not {found}") from None
        return values
