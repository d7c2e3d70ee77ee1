"""Spares a loop's trips the stores that would write what is already there.

A stencil fills an array with zeros, and then writes its interior. When a later trip gets the same
buffer, the border is still in place.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.coalesce import address_symbol, moved
from opsmith.passes.kernels import Kernel
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step


def _symbols(layouts: Iterable[Layout]) -> set[Symbol]:
    dims = (dim for x in layouts for dim in (x.address, *x.shape, *x.strides))
    return set().union(*map(sizes.symbols, dims))


def _parts(layouts: Iterable[Layout], buffer: Symbol) -> list[Layout]:
    return [x for x in layouts if buffer in buffers(x)]


class InvariantStores:
    """It changes the plan of a loop's `body`. `state` has the carried values that a trip gets."""

    def __init__(self, body: Plan, counter: Symbol, state: Sequence[Layout]) -> None:
        self._body, self._counter = body, counter
        # What may differ between trips, or has no meaning outside the body.
        self._own = {counter, *body.running, *body.temporaries, *body.constants, *body.held_sizes}
        self._own.update(map(address_symbol, (*state, *body.outputs)))

    def _first_store(self, buffer: Symbol) -> Step | None:
        """The first step to write it, if a later trip that has the same buffer can skip that."""
        users = [x for x in self._body.steps if _parts((*x.reads, *x.writes), buffer)]
        writers = [x for x in users if _parts(x.writes, buffer)]
        if not writers or any(_parts(x.reads, buffer) for x in users[: len(writers)]):
            return None
        # An elementwise kernel writes all of its layout, so a trip replaces what the last one left.
        first, *later = writers
        if not all(isinstance(x.kernel, Kernel) for x in writers) or len(first.writes) > 1:
            return None
        replaced = (x for step in later for x in _parts(step.writes, buffer))
        used = _symbols((*first.reads, *first.writes, *replaced)) - {buffer}
        may_fail = any(x.checks for x in first.kernel.graphs)
        return first if self._own.isdisjoint(used) and not may_fail else None

    def hoist(self, prologue: Plan, allocate: Callable[[Dim], Dim]) -> None:
        """Moves those of temporaries to the prologue. `allocate` gives the address of some bytes
        that last as long as the loop."""
        body = self._body
        for symbol, size in list(body.temporaries.items()):
            if self._own.isdisjoint(sizes.symbols(size)) and (store := self._first_store(symbol)):
                is_invariant = sum(bool(_parts(x.writes, symbol)) for x in body.steps) == 1
                home = {symbol: allocate(body.temporaries.pop(symbol))}
                prologue.steps += moved([store], home)
                body.steps = moved([x for x in body.steps if x is not store], home)
                self._own |= set() if is_invariant else sizes.symbols(home[symbol])

    def fill_once(self, spare: Symbol, others: Sequence[Symbol]) -> None:
        """For a ring buffer, in whose spare member a trip computes a new value."""
        steps = self._body.steps
        if any(_parts(step.writes, x) for step in steps for x in others):
            return
        if (store := self._first_store(spare)) and store.shape:
            is_first_turn = sizes.minimum(sizes.largest(len(others) + 1 - self._counter.size, 0), 1)
            shape = (*store.shape[:-1], store.shape[-1] * is_first_turn)
            self._body.steps = [replace(x, shape=shape) if x is store else x for x in steps]
