"""What is known of an operand as the model is traced: its elements, its sizes, or what made it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from opsmith.frameworks.onnx import narrow_types
from opsmith.frontend.array import views
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import INT64, DType
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.interpret import interpret
from opsmith.ir.leaves import Captured, Input, Parameter
from opsmith.ir.regions import Control, symbols_of
from opsmith.ir.sizes import Dim, Size
from opsmith.ir.structural import Array
from opsmith.models.folding import Folder
from opsmith.models.symbolic import SymbolicSizes, Unknown, is_size, is_small

_active: ContextVar["Knowledge"] = ContextVar("knowledge")


class Call(NamedTuple):
    """A node that has been traced."""

    operator: str
    inputs: list[Any]
    attributes: Mapping[str, Any]
    is_read_once: bool


class Knowledge:
    """One trace's. If the `given` inputs are a call's own, it may compile some of them in."""

    def __init__(
        self, given: Mapping[Node, Array], seed: Callable[[], Value], byte: DType, core: str
    ) -> None:
        self.learned: set[Constant] = set()
        self.folder = Folder(self.constant)
        self.sizes = SymbolicSizes(self.folder)
        self.calls: dict[Node, Call] = {}  # by their first results
        self.given, self.pinned = given, set[int]()
        self.seed, self.draws = seed, 0
        self.byte = byte  # that the target multiplies
        self.core = core  # the target, if it is a microcontroller
        self.trips: list[Dim] = []  # the counters of the loops round the node at hand

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def constant(self, array: Array) -> Value:
        own = narrow_types.held(array)
        x = views.reshape(lift(own.reshape(())), own.shape) if own.size == 1 else lift(own)
        if isinstance(x.node.op, Captured):
            self.learned.add(x.node.op.constant)
        return narrow_types.typed(x, array.dtype)

    def simplified(self, x: Value) -> Value:
        """Constant parts are worked out, and so is arithmetic on sizes."""
        node = x.node
        if is_small(node) and node.args and not self.folder.is_constant(node):
            found = self.sizes.elements(node)
            if all(isinstance(own, int) for own in found.flat):
                return self.constant(found.astype(node.dtype.numpy))
            if found.size == 1 and isinstance(size := found.item(), Size):
                return views.reshape(astype(from_dim(size), node.dtype), node.shape)
        return self.folder.folded(x)

    def pin(self, node: Node) -> Array | None:
        """Its elements in the given call, if small inputs decide them."""
        cone = ordered([node])
        inputs = [x for x in cone if isinstance(x.op, Input)]
        if any(isinstance(x.op, Parameter | Control) or symbols_of(x) for x in cone):
            return None
        if not all(x in self.given and self.given[x].size <= 64 for x in inputs):
            return None
        self.pinned.update(x.op.index for x in inputs if isinstance(x.op, Input))
        return interpret(Graph(tuple(self.given), (node,)), list(self.given.values()))[0]


def knowledge() -> Knowledge:
    return _active.get()


def made_by(x: Value, *operators: str) -> Call | None:
    call = knowledge().calls.get(x.node)
    return call if call and call.operator in operators else None


def constant_or_none(x: Value) -> Array | None:
    folder = knowledge().folder
    return folder.array(x.node) if folder.is_constant(x.node) else None


def number_or_none(x: Value) -> Any:
    """Of a constant that has one element."""
    found = None if x.node.squeezed_rank else constant_or_none(x)
    return None if found is None else found.item()


def constant(x: Any, name: str) -> Array:
    """Of an attribute, or of an operand that decides the form of the code."""
    if not isinstance(x, Value):
        return np.asarray(x)
    if (found := constant_or_none(x)) is None and (found := knowledge().pin(x.node)) is None:
        raise refusal(f"its {name} must be constant, and not depend on an input")
    return found


def ints(x: Any, name: str) -> list[int]:
    return [int(n) for n in constant(x, name).flat]


def _bound(x: Unknown, low: float) -> Dim:
    if (found := knowledge().pin(x.node)) is not None:
        return int(found[x.position])
    number = astype(views.reshape(Value(x.node)[x.position], ()), INT64)
    return regions.count_of(number, None) if low == 0 else regions.size_of(number, "size")


def dims(x: Any, low: float = -np.inf) -> list[Dim]:
    """Integers as sizes. One that depends on the data is bound as the model runs. If `low` is 0, a
    negative one then counts as 0."""
    if not isinstance(x, Value):
        return [int(n) for n in np.ravel(x)]
    x = astype(x, INT64)
    if not is_small(x.node):
        return list(ints(x, "list of sizes"))
    found = knowledge().sizes.elements(x.node).flat
    return [own if is_size(own) else _bound(own, low) for own in found]


def dim(x: Any, low: float = -np.inf) -> Dim:
    if len(found := dims(x, low)) != 1:
        raise refusal(f"one number is needed, not {len(found)}")
    return found[0]


def sizes_or_none(x: Value) -> list[Dim] | None:
    """If all of its elements are whole, and known without the data."""
    found: list[Any] = list(knowledge().sizes.elements(x.node).flat) if is_small(x.node) else [None]
    return found if all(map(is_size, found)) else None


def scalar(x: Value) -> Value:
    return views.reshape(x, ())


def choice(name: str, given: Any, options: Mapping[Any, Any]) -> Any:
    if given not in options:
        raise refusal(f"its {name} is {given!r}, and must be one of {list(options)}")
    return options[given]
