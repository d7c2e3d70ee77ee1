"""Tells recordings of each call. The native core calls in here only while one is open."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from opsmith import _core


class Role(Enum):
    TENSOR = auto()  # or a list of them
    NUMBER = auto()  # that is passed at run time
    STATIC = auto()
    DEFAULT = auto()  # a static one that has its default


class Given(NamedTuple):
    name: str
    role: Role
    value: Any
    optional: bool = False


@dataclass(frozen=True)
class ObservedCall:
    name: str  # of the variant
    arguments: list[Given]  # in its schema's order
    engine: Any = None  # that ran it, with its own tensors and keywords
    tensors: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    training: bool = False
    runs: bool = True  # False only says that a backward pass went through the operator
    jit: tuple[Any, Any, str | None] | None = None  # its options, example and framework


Observer = Callable[[ObservedCall], None]
active: tuple[Observer, ...] = ()
_changing = threading.Lock()


def keyword_role(static: bool, value: Any, default: Any) -> Role:
    if not static:
        return Role.NUMBER
    same = value is not None and type(value) is type(default) and repr(value) == repr(default)
    return Role.DEFAULT if same else Role.STATIC


def notify(call: ObservedCall | None) -> None:
    for observer in active if call else ():
        observer(call)  # type: ignore[arg-type]


def notify_training(name: str) -> None:
    if active:
        notify(ObservedCall(name, [], training=True, runs=False))


def _on_native_call(engine: Any, *call: Any) -> None:
    notify(engine.observed(*call))


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    global active
    with _changing:
        active = (*active, observer)
        _core.set_recorder(_on_native_call)
    try:
        yield
    finally:
        with _changing:
            active = tuple(other for other in active if other is not observer)
            _core.set_recorder(_on_native_call if active else None)
