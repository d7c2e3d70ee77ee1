"""The hooks for globals, and for variables of the functions round a body."""

import operator
import sys
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from opsmith.errors import eager
from opsmith.frontend import frames
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.trace import Frozen, located

_CONTENTS = CellType.cell_contents


class Scope(frames.TracedScope):
    """The globals of a function that is traced."""

    def __init__(self, function: Any, ours: dict[str, Any]) -> None:
        self.original, self._builtins = function.__globals__, function.__builtins__
        own = {name: self.original.get(name) for name in ("__name__", "__package__", "__spec__")}
        super().__init__(ours, __builtins__=self._builtins, **own)

    def __missing__(self, name: str) -> Any:
        trace, path = current(), Path.root(self.original)
        found = trace.stores.read(path, name, path.member(name))
        if (
            found is ABSENT
            and (found := trace.reads.see(Path.root(self._builtins).member(name))) is ABSENT
        ):
            raise KeyError(name)
        return found


def store_global(name: str, is_update: bool, value: Any) -> None:
    scope = next(x.f_globals for x in frames.outwards(sys._getframe()) if frames.is_traced(x))
    assert isinstance(scope, Scope)
    trace = current()
    path, owner = Path.root(scope.original), trace.reads.adopt(scope.original, "")
    call = operator.setitem, owner, name, value
    trace.stores.store(path, name, path.member(name), value, is_update, *call)


@dataclass(frozen=True)
class Captured(Frozen):
    """What a traced function's cell holds in place of a variable from before the trace."""

    cell: Path
    name: str

    @property
    def contents(self) -> Path:
        return self.cell.descriptor(_CONTENTS)


def closure(function: FunctionType, path: Path) -> tuple[CellType, ...]:
    cells = []
    for k, name in enumerate(function.__code__.co_freevars):
        cell = (function.__closure__ or ())[k]
        # A function that may be new in each call has new cells too.
        own = path.attribute("__closure__").item(k, name) if path.parent else Path.root(cell, name)
        held = (
            current().reads.see(own.descriptor(_CONTENTS))
            if name == "__class__"
            else Captured(own, name)
        )
        cells.append(CellType(held))
    return tuple(cells)


def load(variable: Captured) -> Any:
    if (found := current().stores.read(variable.cell, None, variable.contents)) is ABSENT:
        raise eager(NameError, located(f"`{variable.name}` has not been set"))
    return found


def store(is_update: bool, value: Any, variable: Captured) -> None:
    trace = current()
    call = setattr, trace.reads.see(variable.cell), "cell_contents", value
    trace.stores.store(variable.cell, None, variable.contents, value, is_update, *call)


def store_enclosing(name: str) -> None:
    """No loop or branch in the variable's own function would know of this."""
    current().effects.touch(name, name)


def assigned(function: str, name: str, value: Any) -> Any:
    dialect = current().dialect
    return dialect.assigned(function, name, value) if dialect else value
