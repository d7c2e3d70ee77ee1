"""Arrays and scalars of NumPy's dtypes that no kernel has. A procedure holds each as a plain one:
dates and durations as int64, and records as their bytes.

What has no rule here runs in Python, on the same memory.
"""

import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, OpsmithError, eager, separate_refusals
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, apply, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.layouts import Layout

NAT = np.iinfo(np.int64).min
_CLASSES = np.ndarray, np.recarray, np.void, np.record, np.datetime64, np.timedelta64


def is_encoded(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "mM" and dtype.isnative) or bool(dtype.names and not dtype.hasobject)


def can_encode(thing: Any) -> bool:
    return type(thing) in _CLASSES and is_encoded(thing.dtype)


def encode(thing: Any) -> Any:
    """A view of its memory."""
    if thing.dtype.kind in "mM":
        return thing.view(np.int64)
    return np.asarray(thing)[..., None].view(np.uint8)


def decode(held: Any, dtype: np.dtype[Any], cls: type) -> Any:
    whole = np.asarray(held).view(dtype)
    whole = whole if dtype.kind in "mM" else whole[..., 0]
    return whole.view(cls) if issubclass(cls, np.ndarray) else whole[()]


def wrapped(held: Value, dtype: np.dtype[Any], cls: type) -> "Encoded":
    return (Times if dtype.kind in "mM" else Records)(held, dtype, cls)


def of_known_size(held: Value, dtype: np.dtype[Any], cls: type) -> "Encoded":
    """For an array whose layout is all symbols."""
    if dtype.names:
        layout = (recorder := current().staged()).part(held.placed())[1]
        shape, strides = (*layout.shape[:-1], dtype.itemsize), (*layout.strides[:-1], 1)
        held = recorder.relaid(held.placed(), shape, strides, held.type)
    return wrapped(held, dtype, cls)


class Encoded(StandIn):
    def __init__(self, held: Value, dtype: np.dtype[Any], cls: type) -> None:
        self.held, self.dtype = held, dtype
        self.stands_for = cls if issubclass(cls, np.ndarray) else dtype.type

    def __repr__(self) -> str:
        element = "record" if self.dtype.names else self.dtype
        return f"an array of {element}s" if self.is_array else f"a {element}"

    def concrete(self) -> Any:
        remedy = "its fields" if self.dtype.names else "its `.view(np.int64)`"
        raise NeedsProcedure(located(f"{self} cannot be used here; take {remedy}"))

    @property
    def is_array(self) -> bool:
        return issubclass(self.stands_for, np.ndarray)

    @property
    @abstractmethod
    def dims(self) -> sizes.Shape: ...

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @abstractmethod
    def assign(self, key: Any, value: Any) -> bool:
        """False if only Python can."""

    def like(self, held: Value) -> "Encoded":
        return wrapped(held, self.dtype, self.stands_for)

    def items(self) -> list[Any]:
        """For Python's own iteration, which fixes its length."""
        if not (self.dims or (self.dtype.names and not self.is_array)):
            raise eager(TypeError, located(f"one {self.dtype} is not iterable"))
        count = operator.index(from_dim(self.dims[0])) if self.dims else len(self.dtype.names or ())
        return [self[k] for k in range(count)]

    def described(self, name: str) -> Any:
        """One of the attributes that need no element, or None."""
        shape, size = tuple(map(from_dim, self.dims)), from_dim(sizes.product(self.dims))
        known = {"shape": shape, "size": size, "ndim": len(shape), "itemsize": self.dtype.itemsize}
        return self.dtype if name == "dtype" else known.get(name)


class Times(Encoded):
    """`datetime64` or `timedelta64`. times.py has their arithmetic."""

    @property
    def dims(self) -> sizes.Shape:
        return self.held.node.shape

    def __getitem__(self, key: Any) -> "Times":
        found = self.held[key]
        return Times(found, self.dtype, np.ndarray if found.ndim or found.place else np.generic)

    def assign(self, key: Any, value: Any) -> bool:
        if (ticks := ticks_of(value, self.dtype)) is not None:
            self.held[key] = ticks
        return ticks is not None


def tick(dtype: np.dtype[Any]) -> Any:
    """A duration of one unit."""
    return np.int64(1).view(dtype.str.replace("M8", "m8"))


def ticks_of(thing: Any, dtype: np.dtype[Any]) -> Any:
    """In the unit of `dtype`, rounded down. None for a cast that needs a calendar, or a text."""
    if isinstance(thing, np.datetime64 | np.timedelta64):
        return thing.astype(dtype).view(np.int64) if thing.dtype.kind == dtype.kind else None
    if isinstance(thing, Value | int | np.integer):
        is_count = dtype.kind == "m" and lift(thing).type.kind == "i"
        return apply("astype", thing, np.int64) if is_count else None
    if not isinstance(thing, Times) or thing.dtype.kind != dtype.kind:
        return None
    old, new = tick(thing.dtype), tick(dtype)
    units = {np.datetime_data(x)[0] for x in (thing.dtype, dtype)}
    if thing.dtype == dtype or "generic" in units:
        return thing.held
    if len({unit in "YM" for unit in units}) > 1:
        return None
    up, down = (int(a.astype(b.dtype).view(np.int64)) for a, b in ((old, new), (new, old)))
    if up * new != old and down * old != new:
        return None
    scaled = apply("multiply", thing.held, up) if up else apply("floor_divide", thing.held, down)
    return apply("where", apply("equal", thing.held, NAT), NAT, scaled)


class Records(Encoded):
    """A structured array, or one record of it, which is a view too. Its bytes are the last axis."""

    @property
    def dims(self) -> sizes.Shape:
        return self.held.node.shape[:-1]

    def has_attribute(self, name: str) -> bool:
        """Numba reads any record's fields so."""
        is_allowed = current().dialect or self.dtype.type is np.record
        return bool(is_allowed and name in (self.dtype.names or ()))

    def _name(self, key: Any) -> str | None:
        names = self.dtype.names or ()
        if type(key) is int and not self.is_array:
            if not -len(names) <= key < len(names):
                raise eager(IndexError, located(f"invalid index ({key})"))
            return names[key]
        if isinstance(key, str) and key not in names:
            raise eager(ValueError, located(f"no field of name {key}"))
        return key if isinstance(key, str) else None

    def _field(self, name: str) -> Any:
        """An array, even for one record."""
        assert self.dtype.fields
        dtype, offset = self.dtype.fields[name][:2]
        base, recorder, place = dtype.base, current().staged(), self.held.placed()
        try:
            with separate_refusals():
                held = as_dtype(np.int64 if base.kind in "mM" else np.uint8 if base.names else base)
        except OpsmithError:
            raise refusal(f"the field {name} has dtype {base}, which is not supported") from None
        inner = Layout.dense(0, (*dtype.shape, *[base.itemsize] * bool(base.names)), held)
        whole = recorder.part(place)[1]
        shape, strides = (*whole.shape[:-1], *inner.shape), (*whole.strides[:-1], *inner.strides)
        view = recorder.relaid(place, shape, strides, held, offset)
        return wrapped(view, base, np.ndarray) if is_encoded(base) else view

    def __getitem__(self, key: Any) -> Any:
        if name := self._name(key):
            found = self._field(name)
            is_scalar = not (self.is_array or self.dtype[name].shape)
            return found[()] if is_scalar else found
        if isinstance(key, list) and key and all(isinstance(x, str) for x in key):
            return Records(self.held, self.dtype[key], self.stands_for)
        if not self.is_array:
            raise refusal("a record's field must be named by a constant")
        found = self.held[_with_bytes(key)]
        is_array = found.ndim > 1 or _has_dots(key)
        return Records(found, self.dtype, self.stands_for if is_array else np.void)

    def assign(self, key: Any, value: Any) -> bool:
        if name := self._name(key):
            return _assigned(self._field(name), ..., value)
        names = self.dtype.names or ()
        if isinstance(value, Records) and len(value.dtype.names or ()) == len(names):
            if value.dtype == self.dtype and _is_packed(self.dtype) and not _names_fields(key):
                self.held[_with_bytes(key)] = value.held
                return True
            # Each is read before any is written, since they may overlap.
            copy = value.like(apply("copy", value.held))
            parts = [copy[x] for x in value.dtype.names or ()]
        elif type(value) is tuple and len(value) == len(names):
            parts = list(value)
        else:
            return False
        if _names_fields(key) or any(self.dtype[x].kind in "SU" for x in names):
            return False
        for name, part in zip(names, parts, strict=True):
            rest = [slice(None)] * len(self.dtype[name].shape) * _has_dots(key)
            if not _assigned(self._field(name), (*_keys(key), *rest), part):
                return False
        return True


def _keys(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _has_dots(key: Any) -> bool:
    return any(x is ... for x in _keys(key))


def _with_bytes(key: Any) -> tuple[Any, ...]:
    """An index of records, as one of the array that holds their bytes along its last axis."""
    return (*_keys(key), *[...] * (not _has_dots(key)), slice(None))


def _names_fields(key: Any) -> bool:
    return isinstance(key, list) and any(isinstance(x, str) for x in key)


def _is_packed(dtype: np.dtype[Any]) -> bool:
    """If not, its gaps may be another view's fields."""
    return sum(dtype[name].itemsize for name in dtype.names or ()) == dtype.itemsize


def _assigned(array: Any, key: Any, value: Any) -> bool:
    if isinstance(array, Encoded):
        return array.assign(key, value)
    if isinstance(value, Encoded):
        return False
    array[key] = value
    return True


def allocated(shape: Any, dtype: np.dtype[Any]) -> Encoded:
    """Of zeros."""
    dims = tuple(
        from_dim(as_dim(n)) for n in (shape if isinstance(shape, tuple | list) else [shape])
    )
    if dtype.kind in "mM":
        return Times(apply("zeros", dims, np.int64), dtype, np.ndarray)
    return Records(apply("zeros", (*dims, dtype.itemsize), np.uint8), dtype, np.ndarray)
