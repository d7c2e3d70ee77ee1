"""The hooks for lists, dicts and sets that a procedure keeps in memory: where one is made in place
of Python's own, and how it becomes an array, or Python's again."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from types import FunctionType
from typing import Any

from opsmith.errors import NeedsProcedure
from opsmith.frontend.capture import algorithms, calls, entries, table
from opsmith.frontend.capture.natives import as_it_is
from opsmith.frontend.capture.standins import Container, Deferred, TableView
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import heap
from opsmith.frontend.staging.lessons import Site, or_in_memory, wanting
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, apply

_METHODS: dict[type, type] = {list: algorithms.Lists, dict: algorithms.Dicts, set: algorithms.Sets}


def site_here(*more: Any) -> Site | None:
    """None where every container must be Python's own."""
    trace = current()
    lessons = trace.records_statements and trace.staged().lessons
    return lessons.site_here(*more) if lessons else None


def filled(container: Container, things: Any) -> Container:
    calls.call(container.method("extend" if container.base is list else "update"), things)
    return container


@traced()
def made(base: type, make: Callable[[], Any], things: Any = None) -> Any:
    """A new container. `make` gives Python's own, which is of these things, if they are given."""
    if not (site := site_here(base)) or site.is_barred:
        return make()
    trace = current()
    is_empty = type(things) is tuple and not things
    is_late = isinstance(things, Container | TableView)
    if not (site.is_wanted or is_late or (is_empty and trace.dialect)):
        with or_in_memory(site):
            return trace.effects.made_at(site, make())
    site.cls, site.is_boxed = base, bool(trace.dialect)
    return filled(heap.new(base, site), make() if things is None else things)


@traced()
def repeated(items: list[Any], count: Value) -> Any:
    """`items * count`."""
    if not (site := site_here(list)) or site.is_barred:
        return as_it_is(operator.mul, (items, count), {})
    site.is_wanted = True
    return calls.call(made(list, list, items).method("__imul__"), count)


@traced()
def container_method(container: Container, name: str) -> Any:
    own = getattr(_METHODS[container.base], name, None)
    if not isinstance(own, FunctionType):
        what = f"a {container.base.__name__} that changes as the function runs"
        raise NeedsProcedure(located(f"{what} has no `{name}` here; write it as a loop"))
    return calls.born(partial(current().reads.adopt(own, name), container))


traced()(entries.items_in)
traced()(entries.in_any_order)


@traced()
def as_array(container: Container) -> Any:
    """For NumPy's functions, which only read it."""
    if container.base is not list:
        container.concrete()

    def stacked(x: Any) -> Any:
        if not isinstance(x, tuple | Value):
            container.concrete()
        return apply("stack", list(map(stacked, x)), axis=1) if isinstance(x, tuple) else x

    item = container.site.item
    if item is None:
        current().staged().used_sites.add(container.site)
        found = apply("zeros", 0)
    elif any(isinstance(x, int) for x in item.fields()):
        found = calls.call(current().reads.adopt(algorithms.stacked, "stacked"), container)
    else:
        found = handed_over(Value(stacked(heap.load(container, None)).node))
    found.placed().memory.argument = "a list, as an array"
    found.placed().memory.is_of_list = not current().dialect
    return found


def _rows(like: Any, columns: Any) -> list[Any]:
    """Python's items, of an array for each of their numbers."""
    if isinstance(columns, tuple):
        cls, *parts = like
        pairs = zip(parts, columns, strict=True)
        rows = zip(*[repeat(b) if a is None else _rows(a, b) for a, b in pairs], strict=False)
        return list(rows if cls is tuple else map(cls._make, rows))
    return columns.tolist() if like else list(columns)


def _leaves(x: Any) -> list[Any]:
    return [leaf for part in x for leaf in _leaves(part)] if isinstance(x, tuple) else [x]


def _outline(item: heap.ItemType, is_boxed: bool) -> Any:
    """For `_rows`: a tuple's class and parts, whether a number is Python's, or None."""
    if isinstance(item, heap.Tuples):
        return item.cls, *(_outline(x, is_boxed) for x in item.parts)
    return is_boxed or item.kinds[0][1] if isinstance(item, heap.Numbers) else None


def _made(items: list[Any], base: type, cls: Any, *more: Any) -> Any:
    return items if cls is list else cls((key for key, _ in items) if base is set else items, *more)


def _unboxed(kind: tuple[Any, ...], box: Any) -> Any:
    return _made(box.items, *kind)


def _of_columns(kind: tuple[Any, ...], like: Any, columns: Any) -> Any:
    return _made(_rows(like, columns), *kind)


@traced()
def for_python(container: Container) -> Deferred:
    site = container.site
    more = () if site.cls is container.base else (site.cls.described(site.item),)
    kind = container.base, site.cls, *more
    if isinstance(site.item, heap.Fixed) or not heap.is_flat(site.item):
        with current().setting(dialect=None):
            box = calls.call(current().reads.adopt(algorithms.handed, "handed"), container)
        return Deferred(partial(_unboxed, kind), (box,), {})
    entries.compact_size(container)
    make = partial(_of_columns, kind, _outline(site.item, site.is_boxed))
    return Deferred(make, (heap.load(container, None),), {})


@traced()
def row_width(container: Container) -> int | None:
    """0 for a list of Python's numbers, and their count for one of short tuples of them."""
    site = container.site
    if site.cls is not list or isinstance(site.item, heap.Fixed) or not heap.is_flat(site.item):
        return None
    match _outline(site.item, site.is_boxed):
        case True:
            return 0
        case (cls, *parts) if cls is tuple and 0 < len(parts) <= 16:
            return len(parts) if all(x is True for x in parts) else None
    return None


def on_lists(otherwise: table.Handler) -> table.Handler:
    """The handler of a function of `heapq` or `bisect`."""

    def handler(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trace, own = current(), getattr(algorithms, function.__name__)
        if not args or kwargs or len(args) != own.__code__.co_argcount:
            return otherwise(function, tuple(args), kwargs)
        site = trace.effects.site_of(args[0])
        is_traced = any(
            isinstance(x, Value) for x in _leaves((*args[1:], *(args[0] if site else ())))
        )
        if site and is_traced and not site.is_barred:
            raise wanting(site, NeedsProcedure(located(f"{own.__name__} needs the list in memory")))
        if not isinstance(args[0], Container):
            return otherwise(function, tuple(args), kwargs)
        return calls.call(trace.reads.adopt(own, own.__name__), *args)

    return handler


_STEPS = (x for x in vars(entries).values() if isinstance(x, FunctionType))
table.functions(as_it_is, *(x for x in _STEPS if x.__module__ in (entries.__name__, heap.__name__)))
table.all_traced_as_written(algorithms)
