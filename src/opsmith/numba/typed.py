"""`typed.List` and `typed.Dict`. Outside compiled code they are Python's own containers, which
cast what they are given."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError
from opsmith.frontend.capture import growing, table
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.staging import heap
from opsmith.frontend.staging.lessons import Site
from opsmith.frontend.tracing.trace import is_tracing, refusal
from opsmith.ir.dtypes import as_dtype
from opsmith.numba import types
from opsmith.numba.types import Type

_PYTHONS: dict[type, Type] = {
    bool: types.boolean,
    int: types.int64,
    float: types.float64,
    complex: types.complex128,
}


def _common(things: Iterable[Any]) -> Type | None:
    things = list(things)
    are_numbers = len(classes := set(map(type, things))) == 1 and classes <= _PYTHONS.keys()
    found = set(map(typeof, things[:1] if are_numbers else things))
    return found.pop() if len(found) == 1 else None


def typeof(thing: Any) -> Type:
    """Its type, as a signature would name it."""
    if (declared := getattr(thing, "_numba_type_", None)) is not None:
        return table.translated(declared)  # type: ignore[no-any-return]
    if type(thing) in _PYTHONS:
        return _PYTHONS[type(thing)]
    if isinstance(thing, np.ndarray | np.generic) and thing.dtype.kind in "biufc":
        dtype: types.Number = types.from_dtype(thing.dtype)
        return types.Array(dtype, thing.ndim, "A") if isinstance(thing, np.ndarray) else dtype
    if type(thing) is tuple:
        return types.Tuple(list(map(typeof, thing)))
    if type(thing) in (list, set) and (item := _common(thing)):
        return types.ListType(item) if type(thing) is list else types.Set(item)
    return types.Opaque(type(thing).__name__)


def _cast(x: Any, wanted: Type) -> Any:
    if isinstance(wanted, types.Number):
        return wanted(x).item()
    if isinstance(wanted, types.Tuple) and isinstance(x, tuple) and len(x) == len(wanted.types):
        return tuple(map(_cast, x, wanted.types))
    own = typeof(x)
    is_array = isinstance(own, types.Array) and isinstance(wanted, types.Array)
    if is_array and (own.dtype, own.ndim) == (wanted.dtype, wanted.ndim):  # type: ignore[attr-defined]
        return x
    if type(own) is not type(wanted) or is_array:
        raise ArgumentError(f"a container of {wanted} cannot hold a {own}")
    return x


def can_be_stored(own: Any) -> bool:
    """By a procedure, in memory."""
    if isinstance(own, types.Tuple):
        return all(map(can_be_stored, own.types))
    if isinstance(own, types.DictType):
        return can_be_stored(own.key_type) and can_be_stored(own.value_type)
    if isinstance(own, types.ListType | types.Set):
        return can_be_stored(own.dtype)
    return isinstance(own, types.Number | types.Array)


def base_of(own: Type) -> Any:
    """None for a type that is no container's."""
    return {types.ListType: list, types.DictType: dict, types.Set: set}.get(type(own))


def entry_of(own: Any) -> Type:
    """The type of a container's items, as heap.py keeps them."""
    if isinstance(own, types.ListType):
        return own.dtype  # type: ignore[no-any-return]
    return types.Tuple(
        [own.dtype, types.none] if base_of(own) is set else [own.key_type, own.value_type]
    )


def _item_type(own: Type, way: tuple[int, ...], is_typed: bool) -> heap.ItemType:
    if isinstance(own, types.Number):
        return heap.Numbers(((as_dtype(own.dtype), False),), is_declared=True)
    if isinstance(own, types.Array):
        return heap.Arrays(as_dtype(own.dtype.dtype), own.ndim)
    if isinstance(own, types.Tuple):
        parts = (_item_type(x, (*way, k), is_typed) for k, x in enumerate(own.types))
        return heap.Tuples(tuple, tuple(parts))
    if own == types.none:
        return heap.Fixed(None)
    return heap.Containers(base_of(own), site_for(own, (*way, 0), is_typed))


def _site(base: type, way: Any, is_typed: bool) -> Site:
    if not (site := growing.site_here(base, way)):
        raise refusal("a typed container needs a compiled function on NumPy's arrays")
    site.cls = base if base is set or not is_typed else List if base is list else Dict
    site.is_boxed = True
    return site


def site_for(own: Type, way: tuple[Any, ...] = (), is_typed: bool = True) -> Site:
    """For a container of this type that is made here. `way` tells those of one place apart."""
    if not can_be_stored(own):
        raise refusal(f"a compiled {own} can hold only numbers, arrays, tuples and containers")
    if (site := _site(base_of(own), way, is_typed)).item is None:
        site.item, site.is_declared = _item_type(entry_of(own), way, is_typed), True
    return site


def _type_for(item: Any) -> Any:
    if isinstance(item, heap.Numbers):
        return types.from_dtype(item.kinds[0][0].numpy)
    if isinstance(item, heap.Arrays):
        return types.Array(types.from_dtype(item.dtype.numpy), item.rank, "A")
    if isinstance(item, heap.Tuples):
        return types.Tuple(list(map(_type_for, item.parts)))
    if not isinstance(item, heap.Containers) or item.site.root.item is None:
        return types.Opaque("unknown")
    own = _type_for(item.site.root.item)
    if item.base is list:
        return types.ListType(own)
    return types.DictType(*own.types) if item.base is dict else types.Set(own.types[0])


class _Typed:
    _item: Any = None  # its type, once that is known

    @staticmethod
    def described(item: heap.ItemType | None) -> str | None:
        return repr(_type_for(item)) if item else None

    def _cast(self, x: Any) -> Any:
        self._item = self._item or typeof(x)
        return _cast(x, self._item)


class List(_Typed, list[Any]):
    """A list whose items have one type: its first item's, or that of `empty_list`."""

    def __init__(self, items: Iterable[Any] = (), of: Any = None) -> None:
        self._item = types.parsed(of)
        list.__init__(self, items if of else map(self._cast, items))

    @classmethod
    def empty_list(cls, item_type: Type, allocated: int = 0) -> Any:
        if is_tracing():
            return heap.new(list, site_for(types.ListType(_as_type(item_type))))
        return cls((), _as_type(item_type))

    _numba_type_ = property(lambda self: self._item and types.ListType(self._item))

    def append(self, x: Any) -> None:
        super().append(self._cast(x))

    def insert(self, at: Any, x: Any) -> None:
        super().insert(at, self._cast(x))

    def extend(self, items: Iterable[Any]) -> None:
        super().extend(list(map(self._cast, items)))

    def __setitem__(self, key: Any, x: Any) -> None:
        super().__setitem__(key, list(map(self._cast, x)) if type(key) is slice else self._cast(x))

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return List(found, self._item) if type(key) is slice else found

    def copy(self) -> "List":
        return List(self, self._item)


class Dict(_Typed, dict[Any, Any]):
    """A dict whose keys and values each have one type: its first entry's, or those of `empty`."""

    def __init__(self, entries: Any = (), of: Any = None) -> None:
        self._item = types.parsed(of)
        dict.__init__(self, entries if of else map(self._cast, dict(entries).items()))

    @classmethod
    def empty(cls, key_type: Type, value_type: Type, n_keys: int = 0) -> Any:
        both = _as_type(key_type), _as_type(value_type)
        if is_tracing():
            return heap.new(dict, site_for(types.DictType(*both)))
        return cls((), types.Tuple(both))

    _numba_type_ = property(lambda self: self._item and types.DictType(*self._item.types))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(*self._cast((key, value)))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(*self._cast((key, default)))

    def update(self, other: Any) -> None:  # type: ignore[override]
        super().update(map(self._cast, dict(other).items()))

    def copy(self) -> "Dict":
        return Dict(self, self._item)


def _as_type(given: Any) -> Type:
    given = table.translated(given)
    return given if isinstance(given, Type) else types.from_dtype(given)


def _constructed(cls: Any, args: Any, kwargs: dict[str, Any]) -> Container:
    base = list if cls is List else dict
    if kwargs or len(args) > 1:
        raise refusal(f"in compiled code, typed.{cls.__name__} takes only its items")
    container = heap.new(base, _site(base, (), True))
    return growing.filled(container, *args) if args else container


table.functions(_constructed, List, Dict)
