"""Paddle's tracer does not say what a body has read, so all that it could reach gets a guard."""

from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from opsmith.frontend.capture import structures
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, is_listed, kind_of
from opsmith.frontend.capture.versions import Folding
from opsmith.frontend.frames import is_ours


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_paddles(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "paddle"


def _next_to(thing: Any) -> Iterator[Any]:
    reads = current().reads
    if not (path := reads.path_of(thing)) or is_listed(thing) or isinstance(thing, ModuleType):
        yield from structures.parts(thing) if isinstance(thing, tuple) else ()
    elif isinstance(thing, FunctionType) and not (_is_paddles(thing) or is_ours(thing)):
        cells = (
            Path.root(x, path.name).attribute("cell_contents") for x in thing.__closure__ or ()
        )
        names = _names(thing.__code__)
        found = [reads.see(Path.root(thing.__globals__).member(x)) for x in names]
        for module in [x for x in found if isinstance(x, ModuleType)]:
            found += (reads.see(Path.root(vars(module)).member(x)) for x in names & {*vars(module)})
        reads.pin(thing)
        yield from (*found, *map(reads.see, (*cells, path.attribute("__defaults__"))))
    elif isinstance(thing, MethodType):
        yield from (reads.see(path.attribute(name)) for name in ("__self__", "__func__"))
    elif isinstance(thing, type):
        for base in (
            x for x in thing.__mro__ if structures.is_mutable_class(x) and not _is_paddles(x)
        ):
            names = {x for x in vars(base) if not x.startswith("__") or x == "__call__"}
            yield from (reads.see(Path.root(base, base.__name__).attribute(x)) for x in names)
    elif kind_of(type(thing)) is Kind.ARRAY:
        reads.opened(thing)
    elif not isinstance(thing, FunctionType) and structures.outline(thing):
        yield from (type(thing), *structures.parts(reads.opened(thing)))


def guard_all(*roots: Any) -> None:
    reads = current().reads
    before, reads.folding = reads.folding, Folding.ALL
    try:
        found = {id(x): x for x in (reads.adopt(x, "self") for x in roots)}
        for thing in (queue := list(found.values())):
            new = {id(x): x for x in _next_to(thing) if id(x) not in found}
            found |= new
            queue += new.values()
    finally:
        reads.folding = before
