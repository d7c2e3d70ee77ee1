"""Warm starts of `ufunc` and `compile`, for calls on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opsmith.backends.cpu import backend
from opsmith.backends.protocol import Compiled
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.ir.dtypes import DType
from opsmith.ir.orders import Ranks
from opsmith.operators.definition import Definition
from opsmith.operators.engine import warm_start
from opsmith.operators.engine.arguments import Argument, Static, in_any_layout
from opsmith.operators.engine.tracer import Domain, Sizes

Code = tuple[Domain | None, Compiled]  # an elementwise kernel serves any sizes


class _Layout(NamedTuple):
    """What picks a call's code, but not its trace."""

    columns: tuple[bool, ...]
    outs: tuple[DType, ...]
    ranks: tuple[Ranks, ...]  # of the strides


class _Program(NamedTuple):
    operands: list[tuple[Path, type]]  # of its version
    examples: list[Any]  # their dtypes and shapes
    passed: Any  # how they reach the kernels, and which need a gradient
    layout: _Layout
    read: list[Path]  # which a backward pass must find as they were
    packings: dict[int, Any]
    makers: dict[int, Any]
    domain: Domain | None
    compiled: Any


def _examples(operands: Sequence[tuple[Path, type]]) -> list[Any]:
    things = (path.fetch(()) for path, _ in operands)
    return [(str(getattr(x, "dtype", "")), tuple(getattr(x, "shape", ()))) for x in things]


class StoredCalls:
    """The code of one version of an operator, which comes from the disk cache where it can."""

    def __init__(self, definition: Definition, promotion: Promotion, captures: Captures) -> None:
        self._definition, self._promotion, self._captures = definition, promotion, captures
        self._known: dict[Any, list[tuple[_Layout, Code]]] = {}
        self._missed: set[Any] = set()  # calls that the disk lacked, and that have no code yet
        self.untraced: tuple[tuple[Argument, ...], Sizes] | None = None  # a call that was spared it

    def _is_stored(self) -> bool:
        d = self._definition
        # A pattern that fails to trace leaves no guards, and an alias's need the call's arguments.
        history = self._captures.history
        if d.captured is None or not d.is_users or d.rewrites or history.pairs or history.questions:
            return False
        return self._captures.guards.check(()) is not None  # not so for a backward pass's state

    def knows(self, arguments: tuple[Argument, ...], shapes: Sizes) -> bool:
        """Whether some trace has served this call, in any layout. If a stored one fetched more than
        this version does, one like that takes its place."""
        return self._found(arguments, shapes, None) is not None

    def code(
        self,
        arguments: tuple[Argument, ...],
        shapes: Sizes,
        outs: tuple[DType, ...],
        ranks: tuple[Ranks, ...],
        make: Callable[[], Code],
    ) -> Compiled:
        layout = _Layout(tuple(getattr(x, "column", False) for x in arguments), outs, ranks)
        if found := self._found(arguments, shapes, layout):
            return found
        made, key = make(), (in_any_layout(arguments), tuple(map(len, shapes)))
        self._missed.discard(key)
        if self._is_stored():
            self._entry(*key).add(self._captures, lambda: self._program(key[0], layout, *made))
            self._known.setdefault(key, []).append((layout, made))
        return made[1]

    def _found(
        self, given: tuple[Argument, ...], shapes: Sizes, layout: _Layout | None
    ) -> Compiled | None:
        key = (arguments := in_any_layout(given)), tuple(map(len, shapes))
        for own, (domain, compiled) in self._known.get(key, ()):
            if layout in (None, own) and (domain is None or domain.has(shapes)):
                return compiled
        if key in self._missed or not self._is_stored():
            return None
        if found := self._restored(arguments, shapes, layout):
            self.untraced = arguments, shapes
            self._known.setdefault(key, []).append(found)
            return found[1][1]
        self._missed.add(key)
        return None

    def _entry(self, arguments: tuple[Argument, ...], ranks: tuple[int, ...]) -> warm_start.Entry:
        """All versions share it, so it has only the call's own tensors and its keywords."""
        d, ambient = self._definition, self._promotion.ambient
        count = len(d.tensors) - len(d.captured or ())
        own = (*arguments[:count], *arguments[len(d.tensors) :])
        return warm_start.Entry(
            d.identity,
            d.tensors[:count],
            (self._promotion.name, self._promotion.default_float),
            ambient and ambient._replace(tracked=tuple(k for k in ambient.tracked if k < count)),
            [(x.value,) if isinstance(x, Static) else x for x in own],
            ranks[: sum(not isinstance(x, Static) for x in own[:count])],
        )

    def _passed(self, arguments: tuple[Argument, ...]) -> Any:
        end = len((d := self._definition).tensors)
        return arguments[end - len(d.captured or ()) : end], self._promotion.ambient

    def _program(
        self,
        arguments: tuple[Argument, ...],
        layout: _Layout,
        domain: Domain | None,
        compiled: Compiled,
    ) -> _Program:
        captures = self._captures
        operands = list((captures.operands or {}).items())
        call = operands, _examples(operands), self._passed(arguments), layout
        tuples = captures.packings, captures.makers
        return _Program(*call, [*captures.things], *tuples, domain, backend.stored(compiled))

    def _restored(
        self, arguments: tuple[Argument, ...], shapes: Sizes, layout: _Layout | None
    ) -> tuple[_Layout, Code] | None:
        captures = self._captures
        operands = list((captures.operands or {}).items())
        for variant in self._entry(arguments, tuple(map(len, shapes))).variants(()):
            program: _Program = variant.program
            if program.operands[: len(operands)] != operands:
                continue
            if _examples(program.operands) != program.examples:
                continue
            if len(program.operands) > len(operands):
                if layout:
                    continue
                captures.history.outgrow(captures, dict(program.operands))  # as a trace would
                return None
            if program.passed != self._passed(arguments) or layout not in (None, program.layout):
                continue
            if not (program.domain is None or program.domain.has(shapes)):
                continue
            if any(captures.packings.get(n, x) != x for n, x in program.packings.items()):
                continue  # a trace then says what is wrong
            if compiled := backend.restored(program.compiled):
                variant.add_to(captures)
                captures.things |= {
                    x: x.fetch(()) for x in program.read if x not in captures.things
                }
                captures.packings |= program.packings
                captures.makers |= program.makers
                return program.layout, (program.domain, compiled)
        return None
