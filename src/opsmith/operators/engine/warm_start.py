"""Keeps each trace's guards and program in the disk cache, so that a new process traces nothing.

An entry is for one function and one kind of call, and has a variant for each of the last few
states of what the function captures. It is trusted as far as the compiled code beside it is.
"""

import marshal
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from opsmith import settings
from opsmith.backends import cache as disk
from opsmith.backends.cpu import loader, targets
from opsmith.errors import separate_refusals
from opsmith.frontend.capture.guards import Guard, Test
from opsmith.frontend.capture.portable import NotPortable, Objects, digest
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.registry import TENSOR_FRAMEWORKS, is_loaded

_MOST_VARIANTS = 8
_MOST_BYTES = 16 << 20  # of a variant, with its constants
_SUFFIX = "trace"
_FAILURES = NotPortable, RecursionError, ValueError  # the last for data too deep or too long


@cache
def _toolchain(*_: Any) -> tuple[str, ...]:
    """Searching for the compiler would take a sixth of each warm start. The arguments pick it."""
    return loader.toolchain()


def _environment() -> tuple[Any, ...]:
    loaded = filter(is_loaded, ("opsmith", "numpy", "ml_dtypes", *TENSOR_FRAMEWORKS))
    versions = [str(getattr(sys.modules[name], "__version__", None)) for name in loaded]
    toolchain = _toolchain(os.environ.get("CXX"), os.environ.get("PATH"), targets.host())
    return disk.INSTALLATION, sys.version, versions, toolchain


class Variant(NamedTuple):
    guards: list[Guard]  # which hold now
    numbers: list[Guard]  # as in `Captures`
    program: Any

    def add_to(self, captures: Captures) -> None:
        for guard in self.guards:
            captures.guards.add(guard)
        captures.numbers += self.numbers


class Entry:
    """`call` has the definition, and all of a call that a trace assumes with no guard."""

    def __init__(self, *call: Any) -> None:
        self._objects, self._name = Objects(), None
        if settings.debug() or not disk.INSTALLATION:  # debugging shows each trace
            return
        with suppress(*_FAILURES), separate_refusals():
            self._name = digest((_environment(), self._objects.described(call)))

    def _read(self) -> list[bytes]:
        content = self._name and disk.read(self._name, _SUFFIX)
        return marshal.loads(content) if content else []

    def variants(self, arguments: Sequence[Any]) -> Iterator[Variant]:
        """Those whose guards hold, newest first."""
        for content in self._read():
            stored, numbers, program = marshal.loads(content)
            objects = self._objects.copy()
            try:
                guards = list(objects.guards(stored, arguments))
                variant = Variant(guards, [guards[k] for k in numbers], objects.decoded(program))
            except _FAILURES:
                continue
            yield variant

    def add(self, captures: Captures, program: Callable[[], Any]) -> None:
        """Call it before the program runs, which may change what the guards describe."""
        if not (self._name and captures.is_portable):
            return
        # An operand's path may start at an object that only a later guard reaches.
        guards = sorted(captures.guards.all.values(), key=lambda x: x.test is Test.OPERAND)
        paths, objects = {x.path for x in captures.numbers}, self._objects.copy()
        numbers = [k for k, x in enumerate(guards) if x.test is Test.EQUALS and x.path in paths]
        with suppress(*_FAILURES):
            content = marshal.dumps((objects.stored(guards), numbers, objects.encoded(program())))
            if len(content) <= _MOST_BYTES:
                variants = [*dict.fromkeys((content, *self._read()))][:_MOST_VARIANTS]
                disk.write(self._name, marshal.dumps(variants), _SUFFIX)
