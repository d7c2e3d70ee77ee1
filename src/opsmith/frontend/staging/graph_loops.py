"""A Python loop over whole arrays, as one loop of a graph.

It carries the variables that a trip changes, and the content of each memory that a trip writes to.
The body is traced until no more of those turn up.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opsmith.errors import NeedsProcedure
from opsmith.frontend.array import views
from opsmith.frontend.autodiff.loop_gradients import last_state
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging import origins, regions
from opsmith.frontend.staging.branches import UNSET, UNSETTLED, explore
from opsmith.frontend.staging.carried import Leaf, Sharing
from opsmith.frontend.staging.element_loops import (
    DONE,
    GOES_ON,
    RETURNS,
    depends_on_constants_alone,
)
from opsmith.frontend.staging.phis import Mismatch
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.memory import Memory, serials
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.primitive_calls import branch, where
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, constant, from_dim, lift, tuple_like
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim

# Takes the number of earlier trips and the variables. Gives how it ended, whether the loop's test
# holds after it, what it returned, and the variables.
TripCode = Callable[[Dim, Sequence[Any]], tuple[int, Any, Any, Sequence[Any]]]
_MOST_ROUNDS = 16


def _leaves(like: Any, thing: Any, name: str) -> Iterator[Any]:
    """The items of nested tuples, which must be nested as `like` is."""
    if not isinstance(like, tuple):
        yield thing
    elif type(thing) is type(like) and len(thing) == len(like):
        yield from (x for pair in zip(like, thing, strict=True) for x in _leaves(*pair, name))
    else:
        raise Mismatch(located(f"{name} is not the same kind of tuple after each trip"))


def _rebuilt(like: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(like, tuple):
        return next(leaves)
    items = [_rebuilt(x, leaves) for x in like]
    return (
        like if all(a is b for a, b in zip(like, items, strict=True)) else tuple_like(like)(items)
    )


def _placeholder(thing: Any) -> Any:
    """Stands for what a loop returns, until it does."""
    if not isinstance(thing, Value):
        return thing
    if any(map(regions.is_running, thing.last_node.shape)):
        raise NeedsProcedure(located("this loop returns an array whose size varies"))
    zeros = Value(views.filled(thing.last_node.shape, 0, thing.type).node, thing.weak)
    zeros.is_boxed = bool(thing.place)
    return handed_over(zeros)


def _chosen(test: Node, yes: Sequence[Value], no: Sequence[Value]) -> tuple[Value, ...]:
    pairs = zip(yes, no, strict=True)
    return tuple(a if a.node is b.node else Value(branch(Value(test), a, b).node) for a, b in pairs)


class GraphLoop:
    def __init__(
        self, code: TripCode, names: Sequence[str], given: Sequence[Any], count: Dim | None
    ) -> None:
        self.code, self.counter = code, regions.new_counter(count)
        self.count, self.location = count, user_location()
        self.names, self.given = [*(f"`{name}`" for name in names), "the result"], [*given, UNSET]
        self.leaves = [
            Leaf(name, leaf)
            for name, x in zip(self.names, self.given, strict=True)
            for leaf in _leaves(x, x, name)
        ]
        self.returned: Any = UNSET  # an example of the result
        self.written: list[Memory] = []
        self.outdated: set[Memory] = set()
        self.with_origins: list[Leaf | Memory] = []  # each also carries its code of origins.py

    def _values(self) -> list[Any]:
        leaves = (leaf.value for leaf in self.leaves)
        return [_rebuilt(x, leaves) for x in self.given]

    def _path(self) -> Any:
        """For one way through a trip: whether to go on, how it ended, and the carried values."""
        *own, kept = self._values()
        ending, holds, result, values = self.code(self.counter.size, own)
        if ending == RETURNS and self.returned is UNSET:
            self.returned = result
            return UNSETTLED
        values = *values, result if ending == RETURNS else kept
        found = [x for own in map(_leaves, self.given, values, self.names) for x in own]
        pairs = list(zip(self.leaves, found, strict=True))
        if not all([leaf.accepts(x) for leaf, x in pairs]):
            self.written, self.outdated = [], set()
            return UNSETTLED
        goes_on = convert(lift(holds if ending == GOES_ON else False), BOOL)
        code = constant(DONE if ending == GOES_ON else ending, INT64)
        before = self.with_origins
        codes = self._origins({leaf: origins.of(x) for leaf, x in pairs if leaf.is_array})
        if self.with_origins != before:
            return UNSETTLED
        carried = (Value(leaf.node_for(x)) for leaf, x in pairs if leaf.seen)
        return Value(goes_on), code, *carried, *codes

    def _origins(self, of_leaves: dict[Leaf, Value | None]) -> list[Value]:
        """Those that it carries, as they are now."""
        found: dict[Leaf | Memory, Value | None] = {}
        found.update(of_leaves.items())
        found.update((x, origins.of_content(x, x.content())) for x in self.written)
        kept = [x for x in found if x in self.with_origins or found[x] is not None]
        self.with_origins = kept
        return [origins.or_new(found[x]) for x in kept]

    def _note_origins(self, contents: dict[Memory, Node], codes: Sequence[Node]) -> None:
        for owner, node in zip(self.with_origins, codes, strict=True):
            if isinstance(owner, Leaf):
                origins.give(owner.value, Value(node))
            else:
                origins.note(owner, contents[owner], Value(node))

    def _trip(self, contents: dict[Memory, Node], carried: Sequence[Leaf]) -> list[Node]:
        """It gives no outputs if the loop turns out to carry more than it was traced for."""
        trace, oldest = current(), next(serials)
        for memory in self.outdated:
            memory.change(self.location)
        for memory, content in contents.items():
            memory.change(content)
        before = dict(trace.path.contents)
        trace.eager.trips.append((self.first_serial, self.counter.size))
        try:
            if (found := explore(self._path, _chosen)) is UNSETTLED:
                return []
        finally:
            trace.eager.trips.pop()
        state = [x.node for x in found]
        after = trace.path.contents
        changed = [x for x in after if x.serial < oldest and after[x] is not before.get(x, x.first)]
        self.sharing = Sharing(carried, oldest)
        outer = [x for x in changed if x not in self.sharing.own.values()]
        lost = {*self.sharing.outdated_by(changed)}
        lost.update(x for x in outer if not isinstance(after[x], Node))
        lost |= self.outdated
        written = [x for x in dict.fromkeys((*self.written, *outer)) if x not in lost]
        if (written, lost) != (self.written, self.outdated):
            self.written, self.outdated = written, lost
            return []
        return [*state, *(after[x] for x in self.written)]

    def _attempt(self, begins: Node) -> regions.Trips:
        if self.given[-1] is UNSET and self.returned is not UNSET:
            found = list(map(_placeholder, _leaves(self.returned, self.returned, "")))
            self.given[-1] = _rebuilt(self.returned, iter(found))
            self.leaves[-1:] = [Leaf(self.names[-1], x) for x in found]
        carried = [leaf for leaf in self.leaves if leaf.seen]
        self.first_serial = next(serials)  # the carried arrays' memories are new in each trip too
        done, contents = constant(DONE, INT64).node, {x: x.content() for x in self.written}
        own = {x: regions.parameter(node) for x, node in contents.items()}
        pairs = [(regions.parameter(done), done), *(leaf.enter() for leaf in carried)]
        firsts = self._origins({x: origins.of(x.seen[0]) for x in carried if x.is_array})
        codes = [regions.parameter(x.node) for x in firsts]
        self._note_origins(own, codes)
        pairs += zip(codes, (x.node for x in firsts), strict=True)
        pairs += ((own[x], contents[x]) for x in self.written)
        parameters, starts = zip(*pairs, strict=True)
        with current().effects.barrier(True):
            body = regions.traced(lambda: self._trip(own, carried))
        return regions.Trips(begins, self.count, self.counter, starts, parameters, body)

    def traced(self, begins: Node) -> regions.Trips:
        for _ in range(_MOST_ROUNDS):
            if (trips := self._attempt(begins)).body.outputs:
                return trips
        raise NeedsProcedure(located("the types of this loop's variables never settle"))

    def is_fixed(self, trips: regions.Trips) -> bool:
        """Whether constants alone decide how long it runs."""
        goes_on, *following = trips.body.outputs
        state = dict(zip(trips.parameters, following, strict=True))
        starts = dict(zip(trips.parameters, trips.starts, strict=True))
        return depends_on_constants_alone([trips.begins, goes_on], state, starts)

    def results(self, trips: regions.Trips) -> tuple[Any, Any, list[Any]]:
        """How it ended, what it returned, and the variables."""
        ending, *last = last_state(trips)
        carried = [leaf for leaf in self.leaves if leaf.seen]
        for leaf, node in zip(carried, last, strict=False):
            leaf.leave(node)
        count = len(carried) + len(self.with_origins)
        contents = dict(zip(self.written, last[count:], strict=True))
        for memory, node in contents.items():
            memory.change(node)
        self._note_origins(contents, last[len(carried) : count])
        for memory in self.outdated:
            memory.change(self.location)
        is_long = self.count is None or sizes.bounds(self.count)[0] > 0
        self.sharing.note_doubts(is_long and bool(trips.begins.number))
        *values, result = self._values()
        is_plain = trips.body.outputs[1].number == DONE
        return DONE if is_plain else Value(ending), result, values


def count_if_reached(count: Dim) -> Dim:
    """Both sides of a graph's branch are computed, so a loop on the other side makes no trip."""
    count, reached = sizes.positive_part(count), current().is_reached()
    if reached.number:
        return count
    return regions.size_of(where(Value(reached), from_dim(count), 0), "count", 0)
