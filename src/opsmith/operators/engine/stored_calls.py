"""Warm starts of `ufunc` and `compile`, for calls on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from opsmith.backends.cpu import backend
from opsmith.backends.protocol import Compiled
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.ir.dtypes import DType
from opsmith.operators.definition import Definition
from opsmith.operators.engine import warm_start
from opsmith.operators.engine.arguments import Argument, Static
from opsmith.operators.engine.tracer import Domain, Sizes

Code = tuple[Domain | None, Compiled]  # an elementwise kernel serves any sizes
_OF_VERSION = "tensors", "signature", "captured", "fixed", "promotion"  # fields of a definition


class _Program(NamedTuple):
    operands: list[tuple[Path, type]]  # of its version
    examples: list[Any]  # their dtypes and shapes
    passed: Any  # how they reach the kernels, and which need a gradient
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
        self._known: dict[Any, list[Code]] = {}
        self._refused: set[Any] = set()  # calls whose last trace failed, which skip the disk
        self.untraced: tuple[tuple[Argument, ...], Sizes] | None = None  # a call that was spared it

    def code(
        self,
        arguments: tuple[Argument, ...],
        shapes: Sizes,
        outs: tuple[DType, ...],
        make: Callable[[], Code],
    ) -> Compiled:
        d, captures = self._definition, self._captures
        # A pattern that fails to trace leaves no guards, and an alias's need the call's arguments.
        if d.captured is None or not d.is_users or d.rewrites or captures.history.pairs:
            return make()[1]
        ranks = tuple(map(len, shapes))
        known = self._known.setdefault(key := (arguments, ranks, outs), [])
        for domain, compiled in known:
            if domain is None or domain.has(shapes):
                return compiled
        if captures.guards.check(()) is None:  # an earlier state, as for a backward pass
            return make()[1]
        count, end = len(d.tensors) - len(d.captured), len(d.tensors)
        own = (*arguments[:count], *arguments[end:])
        entry = cache(partial(self._entry, count, own, ranks, outs))
        passed = arguments[count:end], self._promotion.ambient
        if key not in self._refused and (found := self._restored(entry(), passed, shapes)):
            self.untraced = arguments, shapes
        else:
            self._refused.add(key)
            found = made = make()
            self._refused.discard(key)
            entry().add(captures, lambda: self._program(passed, *made))
        known.append(found)
        return found[1]

    def _entry(
        self, count: int, own: tuple[Argument, ...], ranks: tuple[int, ...], outs: Any
    ) -> warm_start.Entry:
        """All versions share it, so it has only the call's `count` tensors and its keywords."""
        ambient = self._promotion.ambient
        return warm_start.Entry(
            [x for name, x in vars(self._definition).items() if name not in _OF_VERSION],
            self._definition.tensors[:count],
            (self._promotion.name, self._promotion.default_float),
            ambient and ambient._replace(tracked=tuple(k for k in ambient.tracked if k < count)),
            [(x.value,) if isinstance(x, Static) else x for x in own],
            ranks[: sum(not isinstance(x, Static) for x in own[:count])],
            outs,
        )

    def _program(self, passed: Any, domain: Domain | None, compiled: Compiled) -> _Program:
        captures = self._captures
        operands = list((captures.operands or {}).items())
        tuples = captures.packings, captures.makers
        own = backend.stored(compiled)
        return _Program(
            operands, _examples(operands), passed, [*captures.things], *tuples, domain, own
        )

    def _restored(self, entry: warm_start.Entry, passed: Any, shapes: Sizes) -> Code | None:
        captures = self._captures
        operands = list((captures.operands or {}).items())
        for variant in entry.variants(()):
            program: _Program = variant.program
            if program.operands[: len(operands)] != operands:
                continue
            if _examples(program.operands) != program.examples:
                continue
            if len(program.operands) > len(operands):  # as a trace would find
                raise captures.history.outgrow(captures, dict(program.operands))
            if program.passed != passed or not (
                program.domain is None or program.domain.has(shapes)
            ):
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
                return program.domain, compiled
        return None
