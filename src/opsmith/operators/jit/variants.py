"""The compiled variants of a `jit` function: how one is made, stored and run."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opsmith import _core
from opsmith.backends.cpu.loaded import Loaded
from opsmith.backends.cpu.table import Table
from opsmith.frontend.capture import structures
from opsmith.frontend.capture.passing import Context, Lease
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.versions import Captures, History
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.frontend.tracing.value import Value
from opsmith.operators.engine import warm_start
from opsmith.operators.jit.calls import JitCall
from opsmith.operators.jit.procedures import TracedProcedure
from opsmith.operators.jit.tensors import Tensors
from opsmith.passes.schedule import schedule, written_operands

_NO_CONTEXT = Context()


class _Operands(NamedTuple):
    number: int
    written: set[int]
    are_plain: bool  # they are NumPy's own, and Python gets no other object
    holds_objects: bool
    tried: Any  # what `_as_tried` gave, if the kinds of some results were learnt by trial


def _as_tried(operands: list[Any]) -> list[Any]:
    return [x.shape if type(x) is np.ndarray else repr(x) for x in operands]


def _unless_built(error: Exception) -> Any:
    """None for one with values in it, which a call of Python builds and raises first."""
    parts = structures.leaves(structures.parts(error))
    return None if any(isinstance(x, Value | StandIn) for x in parts) else error


class _NativeVersion(_core.Dispatcher):
    def __init__(self, *parts: Any) -> None:
        self._parts = parts  # which the base class borrows
        self.configure_procedure(*parts)


@dataclass(frozen=True)
class Variant:
    captures: Captures
    operands: _Operands
    code: tuple[Any, ...]
    framework: str | None
    rules: Promotion

    def run(self, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
        """NotImplemented, with nothing written, if it is for other calls."""
        if (things := self.captures.guards.check(arguments)) is None:
            return NotImplemented
        if self.operands.are_plain:
            return _core.run_procedure(self.code, things, _NO_CONTEXT, False)
        if tensors.framework != self.framework or tensors.rules() is not self.rules:
            return NotImplemented
        arrays = list(map(tensors.array, things[: self.operands.number]))
        if tensors.obstacle:
            return NotImplemented
        context = Context(things[self.operands.number :], {}, tensors.result)
        try:
            return _core.run_procedure(self.code, arrays, context, self.framework == "torch")
        finally:
            for held in context.held.values():
                if isinstance(held, Lease):
                    held.end()
            for k in self.operands.written:
                tensors.note_written(things[k])

    def native(self, form: tuple[Any, ...]) -> _core.Dispatcher | None:
        """A version for the native core to run by itself. None if a call needs Python."""
        own = self.operands
        if not (own.are_plain or (self.framework == "torch" and not own.holds_objects)):
            return None
        context = _NO_CONTEXT if own.are_plain else Context(convert=Tensors("", "torch").result)
        guards, written = self.captures.guards.native, tuple(own.written)
        return _NativeVersion(form[0], form[1:], guards, self.code, context, written)


class NewCall:
    """One that no variant in this process serves."""

    def __init__(self, call: JitCall, tensors: Tensors, arguments: tuple[Any, ...]) -> None:
        self._name, self._tensors, self._arguments = call.name, tensors, arguments
        kinds = [
            (x.dtype.char, x.ndim) if type(x) is np.ndarray else type(x).__name__ for x in arguments
        ]
        self._entry = warm_start.Entry(
            call.definition.identity, call.names, call.keywords, kinds, tensors.rules()
        )

    def _variant(self, captures: Captures, operands: _Operands, loaded: Loaded) -> Variant:
        tensors = self._tensors
        return Variant(captures, operands, loaded.code(), tensors.framework, tensors.rules())

    def stored(self, history: History) -> Iterator[Variant]:
        """Those of the disk cache that may serve it. Only their code knows the sizes they take."""
        for stored in self._entry.variants(self._arguments):
            operands, interface, items = stored.program
            stored.add_to(captures := Captures(history))
            things = (captures.guards.check(self._arguments) or [])[: operands.number]
            arrays = list(map(self._tensors.array, things))
            if _core.describe_operands(arrays) != interface.key:
                continue
            if operands.tried in (None, _as_tried(arrays)) and (table := Table.restored(items)):
                yield self._variant(captures, operands, Loaded(interface, table))

    def compiled(self, traced: TracedProcedure) -> Variant:
        things = [path.fetch(self._arguments) for path in traced.paths]
        arrays = list(map(self._tensors.array, things))
        are_numpys = not self._tensors.framework and all(map(operator.is_, arrays, things))
        operands = _Operands(
            len(things),
            written_operands(traced.procedure),
            are_numpys and not traced.holds_objects,
            traced.holds_objects,
            _as_tried(arrays) if traced.has_trials else None,
        )
        loaded = Loaded.compiled(
            self._name, schedule(traced.procedure), traced.key, structures.remade
        )
        own = loaded.interface._replace(errors=list(map(_unless_built, loaded.interface.errors)))
        self._entry.add(traced.captures, lambda: (operands, own, loaded.table.stored()))
        return self._variant(traced.captures, operands, loaded)
