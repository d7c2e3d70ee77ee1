"""Traced values that stand for more than an array or a number."""

from collections.abc import Callable, Iterator
from typing import Any

from opsmith.frontend.functions import FUNCTIONS
from opsmith.frontend.registry import METHODS
from opsmith.frontend.value import Value, apply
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
