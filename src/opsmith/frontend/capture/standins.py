"""What a body holds in place of an object that is only known when the function runs."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from opsmith.errors import NeedsProcedure, TraceError
from opsmith.frontend.capture import state, structures
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import Frozen, current, located, refusal
from opsmith.frontend.tracing.value import Value, apply, as_dim, from_dim, lift
from opsmith.ir import sizes


class StandIn(Frozen, ABC):
    """The hooks answer for it. Where they have no rule, they take `concrete()`."""

    stands_for: type

    @abstractmethod
    def concrete(self) -> Any: ...


class Range(StandIn):
    """A `range` with traced bounds."""

    stands_for = range

    def __init__(self, *bounds: Any) -> None:
        self.bounds = bounds
        self.start, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

    def concrete(self) -> range:
        return range(*map(operator.index, self.bounds))

    def has(self, item: Value) -> Value:
        """Whether a loop that has stepped to it goes on."""
        before, after = item < self.stop, item > self.stop
        if not isinstance(self.step, Value):
            return before if self.step > 0 else after
        current().check((self.step == 0).node, ValueError, located("a range's step cannot be zero"))
        return where(self.step > 0, before, after)


class Deferred(StandIn):
    """The result of `function(*args, **kwargs)`, which Python calls as the function runs."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def concrete(self) -> Any:
        raise NeedsProcedure(located("this is only made when the function runs"))


class Held(StandIn):
    """An object that a procedure gets from a call of Python, such as a generator of random numbers.
    It is kept in a slot of the call. Trials use the `example`."""

    def __init__(self, slot: int, example: Any) -> None:
        self.slot, self.example, self.stands_for = slot, example, type(example)

    def concrete(self) -> Any:
        what = f"this {self.stands_for.__name__} is only made when the function runs"
        is_grid = self.stands_for in (np.ndindex, np.ndenumerate)
        remedy = ". To go over it, make it in the `for` line" * is_grid
        raise NeedsProcedure(
            located(f"{what}, so it can only be passed on, or its methods called{remedy}")
        )


class Container(StandIn):
    """A list, a dict or a set that a procedure keeps in memory. `header` is a `List` of
    native/runtime/frame.h. capture/growing.py has its methods."""

    def __init__(self, base: type, site: Any, header: Value) -> None:
        self.base, self._site, self.header = base, site, header

    site = property(lambda self: self._site.root)
    stands_for = property(lambda self: self.site.cls)

    def __repr__(self) -> str:
        return f"a {self.base.__name__}"

    def concrete(self) -> Any:
        what = f"this {self.base.__name__} is only filled when the function runs"
        raise NeedsProcedure(located(f"{what}. Go over it in a `for`, or make an array of it"))

    def method(self, name: str) -> Any:
        return FUNCTIONS["container_method"](self, name)


class TableView(StandIn):
    """The keys, values or items of such a dict: one part of each entry, or with None both."""

    def __init__(self, table: Container, part: int | None) -> None:
        self.table, self.part = table, part
        self.stands_for = type({0: {}.keys, 1: {}.values, None: {}.items}[part]())

    def concrete(self) -> Any:
        return self.table.concrete()


class Reading(StandIn):
    """A time, in a graph. It may be reported, as its trace's, but no result may depend on it."""

    def __init__(self, number: Any) -> None:
        self.number, self.stands_for = number, type(number)

    def concrete(self) -> Any:
        raise refusal("this uses the time, but a body runs once. Pass it in, or use @ops.jit")


@dataclass(frozen=True)
class Unavailable(Frozen):
    """What a call of a graph leaves where its body keeps a traced value for its own use."""

    place: str

    def __repr__(self) -> str:
        return f"<not kept: {self.place}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"{self.place} was last set inside a compiled body, whose values are not kept. "
            "Return it from the body, or compute it again outside"
        )

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name[0] == "_" else self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        given = structures.leaves((args, kwargs))
        next(x for x in given if isinstance(x, cls))._refuse()  # noqa: SLF001

    __array__ = __bool__ = __float__ = __int__ = __len__ = __getitem__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __le__ = __ge__ = _refuse


class Flat(StandIn):
    """`x.flat`. It reaches an element where it lies, whatever the array's order in memory."""

    stands_for = np.flatiter

    def __init__(self, array: Value) -> None:
        self.array = array
        self._barriers = state.current().effects.position()[0]
        self._reader: object = None

    def reader(self) -> Callable[[tuple[Any, ...]], Any]:
        """Gives one loop the element at an index. A second loop would have to resume it."""
        may_repeat = state.current().effects.position()[0] != self._barriers

        def read(index: tuple[Any, ...]) -> Any:
            if may_repeat or self._reader not in (None, read):
                problem = "a loop may have gone over this `.flat` before"
                raise refusal(f"{problem}. Write `for v in x.flat` at each loop")
            self._reader = read
            return apply("getitem", self.array, index)

        return read

    def items(self) -> Any:
        return apply("flatten", self.reader()((...,)))

    def concrete(self) -> Any:
        return apply("flatten", self.array)

    def _index(self, key: Any) -> tuple[Any, ...]:
        shape, trace = self.array.node.shape, current()
        count = from_dim(sizes.product(shape))
        positions = apply("arange", count)
        if trace.procedure and isinstance(key, int | Value) and lift(key).is_scalar_index:
            found = trace.procedure.index(lift(key), as_dim(count), 0)
            flat = from_dim(found) if found is not None else key + count * (key < 0)
        else:
            flat = positions[key]
        index = []
        for size in map(from_dim, shape[:0:-1]):
            flat, rest = apply("divmod", flat, apply("maximum", size, 1))
            index.append(rest)
        return flat, *reversed(index)

    def _view(self) -> Value | None:
        is_dense = self.array.ndim < 2 or self.array.placed().gaps(True) == 0
        return apply("reshape", self.array, -1) if is_dense else None

    def __getitem__(self, key: Any) -> Any:
        view = self._view()
        found = self.array[self._index(key)] if view is None else view[key]
        return handed_over(Value(found.node))

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self._view()
        target, key = (self.array, self._index(key)) if view is None else (view, key)
        target[key] = apply("ravel", value) if lift(value).ndim > 1 else value
