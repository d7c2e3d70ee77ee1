"""What a `for` can go over without its length being fixed."""

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.frontend.capture import calls, natives
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.capture.standins import Container, Flat, Range, TableView
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import is_listed
from opsmith.frontend.staging import regions
from opsmith.frontend.staging.unions import chosen
from opsmith.frontend.tracing.conversion import refuse_wide
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.scopes import Staging
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.special_values import Extreme
from opsmith.frontend.tracing.trace import Frozen, located
from opsmith.frontend.tracing.value import Value, apply, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.sizes import Dim


def prange(*bounds: int) -> range:
    """As `range`. Under `ops.jit`, its loop runs on several threads if no trip can see another."""
    return range(*bounds)


_MOST_UNROLLED = 32
PARALLEL: list[Any] = [prange]


@dataclass(frozen=True)
class Items(Frozen):
    count: Dim  # there are none if it is negative
    at: Callable[[Dim], Any]
    is_parallel: bool = False
    # Of a list that the loop may change, in place of `count`.
    length: Callable[[], Any] | None = None
    grid: "Grid | None" = None


class Grid(NamedTuple):
    """Items as a nest of loops sees them, which needs no division to find an index."""

    counts: tuple[Dim, ...]
    at: Callable[[tuple[Dim, ...]], Any]

    def items(self) -> Items:
        def at(k: Dim) -> Any:
            counts = self.counts
            steps = [sizes.floordiv(k, sizes.product(counts[d:])) for d in range(len(counts) + 1)]
            return self.at(
                tuple(b - a * n for n, a, b in zip(counts, steps, steps[1:], strict=False))
            )

        return Items(math.prod(self.counts), at, grid=self if self.counts else None)

    def position(self, index: tuple[Dim, ...]) -> Dim:
        return sum(k * sizes.product(self.counts[d:]) for d, k in enumerate(index, 1))


def _bound(number: Any) -> Dim:
    if isinstance(number, Value) and number.is_number and not current().procedure:
        if number.weak:
            refuse_wide(number)
        return regions.size_of(number, "n")
    return as_dim(number)


def _range(*bounds: Any) -> Items:
    start, stop, step = map(_bound, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    insist(lift(from_dim(step)) != 0, located("a range's step cannot be zero"), InvalidValueError)
    shapes = current().shapes
    if shapes.is_declared(step):
        sign = 2 * (sizes.positive_part(step) - sizes.positive_part(step - 1)) - 1
    else:
        sign = -1 if shapes.is_negative(step) else 1
    count = sizes.floordiv((stop - start + step) * sign - 1, step * sign)
    return Items(count, lambda k: from_dim(start + step * k))


def items_of(thing: Any) -> Items | None:
    if isinstance(thing, range) and max(map(abs, (thing.start, thing.stop))) < 2**62:
        return _range(thing.start, thing.stop, thing.step)
    if isinstance(thing, Range):
        return _range(*thing.bounds)
    if isinstance(thing, Flat):
        return _indices(thing.array.shape, thing.reader())
    if isinstance(thing, np.ndarray) and current().procedure:  # a constant
        thing = natives.plain(thing)
    if isinstance(thing, Value) and thing.ndim and not isinstance(thing, Extreme):
        return Items(thing.node.shape[0], lambda k: apply("getitem", thing, from_dim(k)))
    if isinstance(thing, Encoded) and thing.dims:
        return Items(thing.dims[0], lambda k: thing[from_dim(k)])
    if isinstance(thing, Container | TableView):
        return FUNCTIONS["items_in"](thing)  # type: ignore[no-any-return]
    return thing if isinstance(thing, Items) else None


def _indices(shape: Sequence[Any], item: Callable[[tuple[Any, ...]], Any]) -> Items:
    """An item for each index of an array of this shape."""
    dims = tuple(map(as_dim, shape))
    for dim in dims:
        current().require(sizes.positive_part(-dim), "{} has a negative size", dims)
    return Grid(dims, lambda index: item(tuple(map(from_dim, index)))).items()


def is_staged(items: Items) -> bool:
    """In a graph, whether a loop over them is one of its loops, rather than unrolled."""
    trace = current()
    if trace.elementwise or trace.handlers():
        return False
    is_long = not isinstance(items.count, int) or items.count > _MOST_UNROLLED
    needed = Staging.RUN_TIME if regions.is_running(items.count) else Staging.LONG
    return is_long and trace.scopes.staging >= needed


def unrolled(thing: Any) -> Any:
    """For Python's own iteration, which fixes the length."""
    if not isinstance(thing, Items):
        return thing
    return [thing.at(k) for k in range(operator.index(from_dim(thing.count)))]


def _as_it_is_now(thing: Any) -> Any:
    """`itertools.product` takes all of its arguments' items before it gives any. Rows are views."""
    if isinstance(thing, Flat):
        return thing.items()
    if isinstance(thing, Container | TableView):
        return calls.call(list, thing)
    if len(thing.dims) == 1 if isinstance(thing, Encoded) else getattr(thing, "ndim", 0) == 1:
        return calls.call(np.copy, thing)
    return thing


def _combined(own: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Items | None:
    """What `enumerate`, `zip` or one of their kin gives."""
    if own is np.ndindex and args:
        shape = tuple(map(natives.plain, args))
        return _indices(
            shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape, tuple
        )
    elif own is np.ndenumerate and len(args) == 1 and isinstance(array := args[0], Value):
        return _indices(array.shape, lambda at: (at, apply("getitem", array, at)))
    elif own is itertools.product and args and all(map(items_of, args)):
        factors = [x for x in map(items_of, map(_as_it_is_now, args)) if x] * kwargs.get(
            "repeat", 1
        )
        return Grid(
            tuple(sizes.positive_part(x.count) for x in factors),
            lambda index: tuple(x.at(k) for x, k in zip(factors, index, strict=True)),
        ).items()
    elif own is enumerate and args and (items := items_of(args[0])):
        start = as_dim(kwargs.get("start", (*args, 0)[1]))
        if grid := items.grid:
            return Grid(
                grid.counts, lambda k: (from_dim(start + grid.position(k)), grid.at(k))
            ).items()
        at = items.at
        return Items(items.count, lambda k: (from_dim(start + k), at(k)), length=items.length)
    elif own is reversed and len(args) == 1 and (items := items_of(args[0])):
        return Items(items.count, lambda k: items.at(items.count - 1 - k))
    elif own is zip and args and all(found := list(map(items_of, args))):
        every = [x for x in found if x]
        counts = [sizes.positive_part(x.count) for x in every]
        for count in counts if kwargs.get("strict") else ():
            current().match(counts[0], count, "zip's arguments differ in length")
        count = reduce(sizes.minimum, counts)

        def length() -> Any:
            now = (as_dim(x.length()) if x.length else x.count for x in every)
            return from_dim(reduce(sizes.minimum, now))

        may_change = any(x.length for x in every)
        return Items(
            count, lambda k: tuple(x.at(k) for x in every), length=length if may_change else None
        )
    return None


def called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the head of a `for`."""
    if function is unordered:
        return unordered(*args)
    trace, is_parallel = current(), is_listed(function) and any(function is x for x in PARALLEL)
    if (
        trace.procedure
        and (function is range or is_parallel)
        and 1 <= len(args) <= 3
        and not kwargs
    ):
        items = items_of(whole := calls.call(range, *args))
        is_parallel &= not trace.dialect or trace.dialect.is_parallel
        return replace(items, is_parallel=is_parallel) if items else whole
    if trace.procedure or (trace.scopes.staging and not trace.elementwise):
        if (items := _combined(function, args, kwargs)) and (trace.procedure or is_staged(items)):
            return items
    return calls.call(function, *map(unrolled, args), **kwargs)


def is_builtin(function: Any, name: str) -> bool:
    return bool(current().procedure) and function is getattr(builtins, name)


def may_grow(function: Any = None, name: str | None = None) -> bool:
    """Whether a comprehension, or a call of this built-in function, is traced as its loop."""
    trace = current()
    is_known = name is None or function is getattr(builtins, name)
    return is_known and trace.records_statements and bool(trace.staged().lessons)


def unordered(things: Any) -> Any:
    """For a loop whose result does not depend on their order."""
    return FUNCTIONS["in_any_order"](things)


def better(function: Any, so_far: Any, item: Any) -> Any:
    """A step of `min` or `max`. What it keeps is whether there was an item, and the best one."""
    found, best = so_far
    if found is False:
        return True, item
    if found is True:
        return True, calls.call(function, best, item)
    return True, chosen(found.node, calls.call(function, best, item), item)


def best(so_far: Any) -> Any:
    insist(so_far[0], located("there is no item to pick from"), ValueError)
    return so_far[1]
