"""Chooses how a GPU runs each loop whose trips are apart.

Array statements (vectorise.py) are best where they make one kernel. Otherwise the loop is marked
parallel, and becomes one kernel as it stands. A trip that works on single elements gets a thread,
and one that works on slices gets a block of them (scalarise.py).
"""

from collections.abc import Mapping
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.graph import Node, ordered
from opsmith.ir.primitives import Primitive
from opsmith.ir.procedure import (
    Allocate,
    Block,
    Buffer,
    If,
    Jump,
    Load,
    Loop,
    Move,
    Procedure,
    PythonCall,
    Return,
    Statement,
    Store,
    dims_of,
    operands_of,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import Slice, View
from opsmith.passes.batching import Unbatchable
from opsmith.passes.computes import Aliases, is_single
from opsmith.passes.parallel import Serial
from opsmith.passes.scalarise import Scalariser
from opsmith.passes.vectorise import Sums, Vectoriser, start_of, sums_of, vectorised_loop

# With fewer trips, launching each one's own kernels keeps more of the device busy.
_FEWEST_THREADS = 8
# Likewise with fewer blocks than a device has multiprocessors, unless their slices are short.
_FEWEST_BLOCKS, _SHORT_SLICE = 128, 1 << 14
_MOST_TEMPORARY_BYTES = 1 << 28
_MOST_NUMBERS = 56  # of the 64 operands that a step may have, since `_numbers_in` only estimates


def _suits_a_thread(item: Statement) -> bool:
    match item:
        case Node(op, args):
            return op.aliases or not args or (isinstance(op, Primitive) and is_single(item))
        case Store(value=value):
            return is_single(value)
        case Allocate(_, held) | Move(buffers=held):
            return not held
    return not isinstance(item, PythonCall | Return)


def _with_all_in(loop: Loop[Node]) -> Block:
    return [loop, *walk(loop.body)]


def _numbers_in(loop: Loop[Node]) -> int:
    """How many sizes, addresses and scalars its kernel would take from the host."""
    items = _with_all_in(loop)
    nodes = {x for item in items for x in (*getattr(item, "args", ()), *operands_of(item))}
    nodes = {x for x in ordered(nodes, lambda x: x.op.aliases) if x.number is None}
    dims = [dim for item in (*items, *nodes) for dim in dims_of(item)]
    layouts = (x.op.buffer.layout for x in nodes if isinstance(x.op, Load))
    dims += (dim for x in layouts for dim in (x.address, *x.strides))
    used: set[object] = {x for x in nodes if not isinstance(x.op, Load)}
    return len(used.union(*map(sizes.symbols, dims)).difference(items, *map(targets_of, items)))


def _loops(block: Block) -> list[Loop[Node]]:
    """Those that the host would run."""
    return [x for x in walk(block) if isinstance(x, Loop) and x.reason]


def _summing(loop: Loop[Node], sums: Sums) -> Block:
    """Each thread starts its sums anew and stores them, and a reduction adds them up."""
    assert loop.counter
    own, body = Vectoriser(loop, sums), [Move([(x, start_of(x.dtype)) for x in sums]), *loop.body]
    firsts = [own.add(View((), ()), x) for x in sums]
    rows = [Buffer.dense((own.count,), x.dtype) for x in sums]
    steps = Slice((loop.counter.size,), (1,), (1,)), View((), ())
    for x, buffer in zip(sums, rows, strict=True):
        place = buffer.layout.sliced(steps[0]).picked((), ())
        own.out.append(Allocate(None, buffer))
        body.append(Store(buffer, place, x, loop.location, steps))
    own.out.append(replace(loop, body=body))
    parts = (own.each(Load(x, 0), dtype=x.layout.dtype) for x in rows)
    triples = zip(sums, firsts, parts, strict=True)
    totals = [(x, own.total(first, part, sums[x])) for x, first, part in triples]
    return [*own.out, Move(totals)]


class _Chooser:
    def __init__(self, procedure: Procedure[Node], examples: Mapping[Symbol, Dim]) -> None:
        self.procedure, self.examples = procedure, examples
        self.guards: list[Dim] = []

    def block(self, block: Block, is_asked: bool = False) -> Block:
        done: Block = []
        for item in block:
            if isinstance(item, If):
                sides = (self.block(side, is_asked) for side in (item.yes, item.no))
                done.append(If(item.condition, *sides))
            else:
                done += self._loop(item, is_asked) if isinstance(item, Loop) else [item]
        return done

    def _sums(self, loop: Loop[Node], is_asked: bool) -> Sums | None:
        try:
            return sums_of(loop, self.procedure, is_asked or loop.is_asked)
        except Serial:
            return None

    def _races(self, outer: Loop[Node], inner: Loop[Node]) -> bool:
        """Whether the rest of the outer trip reads memory that the inner loop writes."""
        aliases, items = Aliases(self.procedure.overlaps), set(walk(inner.body))
        written = {m for x in items if isinstance(x, Store) for m in aliases.of(x.buffer)}
        reads = (x for x in walk(outer.body) if isinstance(x, Node) and x not in items)
        sources = ordered(filter(is_single, reads), lambda x: x.op.aliases)
        return any(isinstance(x.op, Load) and written & aliases.of(x.op.buffer) for x in sources)

    def _nest(self, loop: Loop[Node], is_asked: bool) -> Loop[Node]:
        """An inner loop gets threads too, if each can do the rest of the outer trip for itself."""
        is_asked, body = is_asked or loop.is_asked, list(loop.body)
        busy = [x for x in body if any(isinstance(y, Loop | Store | Jump) for y in walk([x]))]
        if len(busy) == 1 and isinstance(inner := busy[0], Loop) and not self._sums(loop, is_asked):
            varying = {x for item in _with_all_in(loop) for x in targets_of(item)}
            is_even = varying.isdisjoint(sizes.symbols(inner.count))
            if is_even and self._sums(inner, is_asked) == {} and not self._races(loop, inner):
                body[body.index(inner)] = self._nest(inner, is_asked)
        return replace(loop, body=body, is_parallel=True)

    def _at_most(self, dim: Dim) -> float:
        """In the call at hand."""
        return sizes.bounds(sizes.substitute(dim, self.examples))[1]

    def _exceeds(self, dim: Dim, limit: int) -> bool:
        """A call on the other side of the limit gets a plan of its own."""
        exceeds = self._at_most(dim) > limit
        if isinstance(sizes.substitute(dim, self.examples), int):
            self.guards.append(sizes.largest(limit + 1 - dim if exceeds else dim - limit, 0))
        return exceeds

    def _in_blocks(self, loop: Loop[Node], sums: Sums, arrays: Block) -> Block | None:
        """None if it cannot be one kernel, or is better off as `arrays`."""
        if not _loops(arrays) and sum(isinstance(x, Store) for x in walk(arrays)) < 2:
            return None
        try:
            own = Scalariser(loop, Aliases(self.procedure.overlaps))
        except Unbatchable:
            return None
        # Where the data give a slice's ends, its bound is loose.
        whole = [sizes.product(n.size for n in x.shape) for x in self.procedure.operands]
        is_long = all(any(self._exceeds(n, _SHORT_SLICE) for n in x) for x in (own.widths, whole))
        if is_long and not self._exceeds(loop.count, _FEWEST_BLOCKS - 1):
            return None
        memory = sum(x.layout.bytes for x in own.temporaries)
        if _numbers_in(own.loop) > _MOST_NUMBERS or self._exceeds(memory, _MOST_TEMPORARY_BYTES):
            return None
        made = (Allocate(None, x) for x in own.temporaries)
        return [*made, *(_summing(own.loop, sums) if sums else [own.loop])]

    def _is_worth(self, nest: Loop[Node], sums: Sums, arrays: Block) -> bool:
        loops = [x for x in _with_all_in(nest) if isinstance(x, Loop)]
        if not _loops(arrays):
            is_flat = not sums and all(x.is_parallel for x in loops)
            return is_flat and sum(isinstance(x, Store) for x in walk(arrays)) > 1
        threads = sizes.product(x.count for x in loops if x.is_parallel)
        has_arrays = any(isinstance(x, Node) and not _suits_a_thread(x) for x in walk(arrays))
        may_launch_each = has_arrays and len(_loops(arrays)) == 1 and len(loops) > 1
        return not may_launch_each or self._exceeds(threads, _FEWEST_THREADS - 1)

    def _loop(self, loop: Loop[Node], is_asked: bool) -> Block:
        arrays, sums = vectorised_loop(loop, self.procedure, is_asked), self._sums(loop, is_asked)
        if sums is not None and all(map(_suits_a_thread, walk(loop.body))):
            nest = self._nest(loop, is_asked)
            if self._is_worth(nest, sums, arrays) and _numbers_in(nest) <= _MOST_NUMBERS:
                return _summing(nest, sums) if sums else [nest]
        elif sums is not None and (blocks := self._in_blocks(loop, sums, arrays)):
            return blocks
        if isinstance(own := arrays[0] if arrays else None, Loop) and own.reason:
            return [replace(own, body=self.block(loop.body, is_asked or loop.is_asked))]
        return arrays


def spread_loops(procedure: Procedure[Node], examples: Mapping[Symbol, Dim]) -> Procedure[Node]:
    """A loop that stays on the host has the reason. `examples` has the sizes of a call."""
    body = (chooser := _Chooser(procedure, examples)).block(procedure.body)
    return replace(procedure, body=body, guards=(*procedure.guards, *filter(None, chooser.guards)))
