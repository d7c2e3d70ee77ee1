"""Traced values that stand for more than an array or a number."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from opsmith.frontend.registry import METHODS
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.value import Value, apply
from opsmith.ir.graph import Node


class Extreme(Value):
    """`x.max(axis)` of PyTorch's tensor: its pair of values and indices. Used as a tensor, which
    PyTorch would refuse, it is the values, as in NumPy."""

    __slots__ = ("pair",)
    is_pair = True

    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(apply(name, *args, **kwargs).node)
        (x, *axis), keep = args, kwargs.get("keepdims", False)
        self.pair: Callable[[], Any] = lambda: METHODS["torch"].call(
            name, (x, *(axis or [kwargs["axis"]]), keep), {}
        )

    values = property(lambda self: self.pair()[0])
    indices = property(lambda self: self.pair()[1])

    def __iter__(self) -> Iterator[Value]:
        yield from self.pair()

    def __len__(self) -> int:
        return 2

    def __getitem__(self, key: Any) -> Any:
        return self.pair()[key] if type(key) is int else super().__getitem__(key)


FUNCTIONS["values_and_indices"] = Extreme


class Member(Value):
    """A member of an IntEnum, which one depending on the data."""

    __slots__ = ("cls",)

    def __init__(self, node: Node, cls: type) -> None:
        super().__init__(node, weak=True)
        self.cls = cls


def subclass_of_number(thing: Any) -> type | None:
    """Its class, if that is more than a kernel's plain number can stand for."""
    cls = thing.cls if isinstance(thing, Member) else type(thing)
    is_plain = cls in (bool, int, float, complex) or issubclass(cls, np.generic)
    return cls if issubclass(cls, int | float | complex) and not is_plain else None


def enum_of(things: Iterable[Any]) -> type | None:
    """The IntEnum of which they are all members, if there is one."""
    cls, *others = set(map(subclass_of_number, things))
    return cls if cls and not others and issubclass(cls, Enum) and issubclass(cls, int) else None
