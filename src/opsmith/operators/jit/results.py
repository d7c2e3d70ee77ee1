"""The results of a `jit` function's graph that share memory with its operands, or with each other.

A graph's outputs are new. So it gives the tensors that such results come from, and the framework
takes the views again, which also tells its autograd of them.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from opsmith.errors import TraceError
from opsmith.frontend.array import views
from opsmith.frontend.capture.passing import Builder, Context, Passed
from opsmith.frontend.capture.state import current
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.frontend.staging import origins, routes
from opsmith.frontend.staging.carried import kin
from opsmith.frontend.staging.unions import Either
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.lineage import How, Lineage, lineage_of
from opsmith.frontend.tracing.memory import Memory, Place
from opsmith.frontend.tracing.replay import replay_for
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node, ordered
from opsmith.ir.sizes import Dim

_MOST_CHOICES = 4
Way = tuple[int, ...]  # a result, and then which base to follow at each step
Sources = dict[str, Sequence[Any]]


class _Given(NamedTuple):
    source: str  # "operands", "values" or "extras"
    position: int


class _Size(NamedTuple):
    position: int  # among the extras


class _Made(NamedTuple):
    how: How
    bases: tuple[int | None, ...]  # positions in the plan
    by: Any
    has_gradient: bool
    own: int | None  # the position of its own output, where the bases do not say everything


class Plan(NamedTuple):
    """One trace's way from its outputs to its results. Each entry follows those that it needs."""

    entries: list[_Given | _Made]
    results: list[int]
    values: int
    extras: int
    codes: routes.Codes
    framework: str

    def restore(self, values: list[Any], codes: Sequence[int], given: Sources) -> bool:
        """Puts what a loop has picked in the place of its copy. False if that cannot be done."""
        if self.codes.lost in codes:
            return False
        picks = {k: self.codes.decoded(x) for k, x in enumerate(codes) if x > origins.NEW}
        wholes = {x: values[k] for k, (x, route, _) in reversed(picks.items()) if not route.steps}
        alone: dict[int, int] = {}  # the first view of each whole that the graph does not give
        for k, (whole, route, slots) in picks.items():
            if routes.is_operand(whole):
                values[k] = given["operands"][whole - 1]
            elif whole in wholes:
                values[k] = wholes[whole]
            elif codes[first := alone.setdefault(whole, k)] == codes[k]:
                values[k] = values[first]
                continue
            else:
                return False
            for how, by, has_gradient in _filled({**given, "slots": slots}, route.steps):
                values[k] = replay_for(self.framework).derived(how, values[k], by, has_gradient)
        return True

    def followed(self, **given: Sequence[Any]) -> list[Any]:
        made: dict[int, Any] = {}
        return [self._made(position, given, made) for position in self.results]

    def _made(self, position: int, given: Sources, made: dict[int, Any]) -> Any:
        """Only the sides that were taken are made, for the others may be out of bounds."""
        if isinstance(x := self.entries[position], _Given):
            return _filled(given, x)
        if position not in made:
            replay, by, base = replay_for(self.framework), _filled(given, x.by), x.bases[0]
            if x.how is How.CHOICE:
                base = None if (holds := replay.integer(by)) is None else x.bases[not holds]
            own = None if x.own is None else self._made(x.own, given, made)
            tensor = own if base is None else self._made(base, given, made)
            made[position] = replay.derived(x.how, tensor, by, x.has_gradient, own)
        return made[position]


def _filled(given: Sources, thing: Any) -> Any:
    if isinstance(thing, _Given):
        return given[thing.source][thing.position]
    if isinstance(thing, _Size):
        return given["extras"][thing.position].shape[-1]
    if isinstance(thing, routes.Slot):
        return given["slots"][thing.position]
    return tuple(_filled(given, x) for x in thing) if type(thing) is tuple else thing


def as_output(*shape: Dim) -> Value:
    """The length of an empty tensor can be read under any transform, and waits for no GPU."""
    return views.filled((0, *(from_dim(sizes.positive_part(n)) for n in shape)), 0, INT64)


def _tensor(index: int, _: list[Any], context: Context) -> Any:
    return context.held[index]


def _key(x: Value) -> Any:
    return x.placed().lineage or x.placed().memory


def _lineage(x: Value) -> Lineage | None:
    """A code says which side was taken after many choices, since each costs outputs in a plan, and
    beside a loop, after which the backward pass may part into other paths."""
    lineage = lineage_of(x)
    if lineage and lineage.how is How.CHOICE:
        return None if lineage.choices > _MOST_CHOICES or current().scopes.running else lineage
    return lineage


def _is_independent(x: Value) -> bool:
    """Whether it comes from no tensor that needs a gradient, though the call has one."""
    tracked = current().eager.tracked
    is_plain = x.type.kind in "fc" and not x.placed().memory.is_choice
    return is_plain and any(tracked.values()) and not any(map(tracked.get, ordered([x.node])))


def _bases(x: Value) -> list[Value]:
    lineage = _lineage(x)
    return [base for base in lineage.bases if base.place] if lineage else []


class Returned(Passed):
    """`build` takes the tensors that the `plan` makes as its context's `held`."""

    def __init__(self, structure: Any) -> None:
        self._tensors: list[Value] = []
        super().__init__(structure)
        self.extras: list[Value] = []  # integers that the plan needs, and that have no gradient
        self._entries: list[_Given | _Made] = []
        self._positions: dict[Any, int] = {}
        self._uses, self._reaches = Counter[Any](), dict[Any, bool]()
        self._own: dict[int, How] = {}  # the values that stand by for a `_Made`
        self._slots: dict[Any, int] = {}
        # Every trace has an output for each result, so a backward pass needs no forward's plan.
        # Only the `roots`, which no result is, must agree: each is named by a result that needs it.
        self.roots: list[int] = []
        self.ways: list[Way] = []  # to each of those
        self._outputs, self._held = set[Memory](), set[Memory]()
        for x in self._tensors:
            self._count(x)
            self._slots.setdefault(_key(x), len(self.values))
            self.values.append(Value(x.node) if current().differentiating else origins.code(0))
        results, count = list[int](), len(self.values)
        for k, x in enumerate(self._tensors):
            results.append(self._position(x, (k,)))
            self.roots += [k] * (len(self.values) - count - len(self.roots))
        self._add_wholes()
        self.codes = [self._code(k, x) for k, x in enumerate(self.values)]
        is_picked = any(x is not None for k, x in enumerate(self.codes) if k not in self._own)
        known = current().eager.routes if is_picked else ()
        picked = [x._replace(steps=self._passed(x.steps)) for x in known]
        meaning = routes.codes()._replace(routes=picked)
        self.plan = Plan(
            self._entries, results, len(self.values), len(self.extras), meaning, callers.framework()
        )

    def _value(self, x: Value) -> Builder:
        is_tensor = x.place and not (x.weak or isinstance(x, Either))
        if not is_tensor or callers.framework() not in TENSOR_FRAMEWORKS:
            return super()._value(x)
        self.outline.append(Value)
        self._tensors.append(x)
        return partial(_tensor, len(self._tensors) - 1)

    def loop_may_share(self) -> bool:
        """Whether a loop may have left one result in the memory of another."""
        held = {memory for memory in self._held if not memory.argument or memory.is_choice}
        return len(self._slots) > 1 and any(len(kin(x) & held) > 1 for x in held if x.is_choice)

    def _add_wholes(self) -> None:
        """What the body made before a loop is an output too, if the loop may pick views of it."""
        eager = current().eager
        picked = {y for x in self._outputs if x.is_choice for y in kin(x)} - self._outputs
        births, picked = eager.births or {}, picked & eager.viewed
        for memory in (x for _, x in births.values() if x in picked):
            if isinstance(content := current().path.contents.get(memory, memory.first), Node):
                self.values.append(Value(content).at(Place(memory), content))
                self.roots.append(-1)
                self.ways.append((0, 2))  # which leads nowhere

    def take_roots(self, roots: list[int], ways: Sequence[Way]) -> None:
        """Those of a trace that kept a loop which this one has unrolled, if it has them."""
        found = []
        for k, *turns in ways:
            x = self._tensors[k]
            for turn in turns:
                if not (lineage := _lineage(x)) or turn >= len(lineage.bases):
                    return
                x = lineage.bases[turn]
            found.append(Value(x.node))
        self.values[len(self.values) - len(self.roots) :], self.roots = found, roots
        self.codes = []

    def _code(self, index: int, x: Value) -> Value | None:
        """Of origins.py, for what the plan does not say itself."""
        if x.weak or self._own.get(index) is How.RULE or (code := origins.of(x)) is None:
            return None
        return FUNCTIONS["minimum"](code, origins.NEW) if index in self._own else code

    def _count(self, x: Value) -> None:
        pending = [x]
        while pending:
            self._uses[_key(x := pending.pop())] += 1
            self._held |= set() if _lineage(x) else {x.placed().memory}
            pending += _bases(x) if self._uses[_key(x)] == 1 else ()

    def _is_shared(self, x: Value) -> bool:
        """Whether the caller may have it, or something that it comes from, by another way."""
        if (key := _key(x)) not in self._reaches:
            is_callers = not _lineage(x) and origins.may_be_callers(x)
            self._reaches[key] = (
                is_callers or self._uses[key] > 1 or any(map(self._is_shared, _bases(x)))
            )
        return self._reaches[key]

    def _added(self, entry: _Given | _Made) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _output(self, x: Value, way: Way, stands_by: How | None = None) -> int:
        index, memory = self._slots.get(_key(x), len(self.values)), x.placed().memory
        self.ways += [way] * (index == len(self.values))
        if not stands_by and memory in self._outputs:
            problem = "two results share updated memory, but not a gradient. Return a `.clone()`"
            raise TraceError(located(problem))
        self._outputs |= set() if stands_by else {memory}
        self.values[index : index + 1] = [Value(x.node).at(x.place, x.seen)]
        self._own |= {index: stands_by} if stands_by else {}
        return self._added(_Given("values", index))

    def _position(self, x: Value, way: Way) -> int:
        if (key := _key(x)) not in self._positions:
            if (lineage := _lineage(x)) and any(map(self._is_shared, _bases(x))):
                self._positions[key] = self._derived(x, lineage, way)
            elif (index := origins.operand_of(x)) is not None:
                self._positions[key] = self._added(_Given("operands", index))
            elif _is_independent(x):
                base = self._output(x, way)
                self._positions[key] = self._added(
                    _Made(How.STEP, (base,), ("untracked",), True, None)
                )
            else:
                self._positions[key] = self._output(x, way)
        return self._positions[key]

    def _derived(self, x: Value, lineage: Lineage, way: Way) -> int:
        how, by = lineage.how, lineage.by
        if how is How.STEP and (by := replay_for(callers.framework()).described(by)) is None:
            return self._output(x, way)
        bases = tuple(
            self._position(base, (*way, k)) if base.place and self._is_shared(base) else None
            for k, base in enumerate(lineage.bases)
        )
        own = self._output(x, way, how) if how in (How.CHOICE, How.RULE) else None
        return self._added(_Made(how, bases, self._passed(by), lineage.has_gradient, own))

    def _passed(self, thing: Any) -> Any:
        if type(thing) is tuple:
            return tuple(map(self._passed, thing))
        if not isinstance(thing, Value | sizes.Size):
            return thing
        extra = Value(thing.node) if isinstance(thing, Value) else as_output(thing)
        nodes = [x.node for x in self.extras]
        self.extras += [extra] * (extra.node not in nodes)
        position = [*nodes, extra.node].index(extra.node)
        return _Given("extras", position) if isinstance(thing, Value) else _Size(position)
