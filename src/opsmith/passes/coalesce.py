"""Removes copies between a plan's buffers, so that a loop updates its arrays in place."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.kernels import Kernel
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step


def moved(steps: Iterable[Step], homes: Mapping[Symbol, Dim]) -> list[Step]:
    """With other addresses for these symbols."""

    def own(layouts: Sequence[Layout]) -> tuple[Layout, ...]:
        return tuple(replace(x, address=sizes.substitute(x.address, homes)) for x in layouts)

    return [replace(step, reads=own(step.reads), writes=own(step.writes)) for step in steps]


class _Coalescer:
    def __init__(
        self,
        plan: Plan,
        inputs: Collection[Layout],
        outputs: Collection[Layout],
        pinned: Collection[Layout],
    ) -> None:
        self.steps, self.temporaries = list(plan.steps), dict(plan.temporaries)
        # The bytes of each buffer that a copy may take over, and of each that it may fill.
        self.sources = self.temporaries | {address_symbol(x): x.bytes for x in inputs}
        self.targets = self.temporaries | {address_symbol(x): x.bytes for x in (*outputs, *pinned)}
        self.pinned = set(map(address_symbol, pinned))
        self.memory = {*self.temporaries, *(address_symbol(x) for x in (*inputs, *plan.outputs))}
        self.kept: dict[Symbol, Symbol] = {}

    def _touched(self, *layouts: Layout) -> set[Symbol]:
        return set().union(*map(buffers, layouts)) & self.memory

    def _uses(self, step: Step) -> set[Symbol]:
        return self._touched(*step.reads, *step.writes)

    def _conflicts(self, a: Step, b: Step) -> bool:
        """Whether their order matters."""
        return "bind" in (a.label, b.label) or bool(
            self._touched(*a.writes) & self._uses(b) or self._touched(*b.writes) & self._uses(a)
        )

    def _whole_copy(self, step: Step) -> tuple[Symbol, Symbol] | None:
        (read, *_), (written, *_) = step.reads, step.writes
        source, target = sizes.lone_atom(read.address), sizes.lone_atom(written.address)
        if not (isinstance(source, Symbol) and isinstance(target, Symbol)):
            return None
        is_whole = self.sources.get(source) == self.targets.get(target) == written.bytes
        is_same = replace(read, address=written.address) == written
        return (source, target) if is_whole and is_same else None

    def _drop_copy(self, index: int) -> bool:
        """The two buffers become one, if the source's other readers can all run first."""
        copy = self.steps[index]
        if copy.label != "start" or not (found := self._whole_copy(copy)):
            return False
        source, target = found
        if target in self.pinned and source not in self.temporaries:
            return False
        before, after = self.steps[:index], [copy]
        if any(target in self._uses(step) for step in before):
            return False
        for step in self.steps[index + 1 :]:
            (after if any(self._conflicts(x, step) for x in after) else before).append(step)
        if any(source in self._uses(step) for step in after[1:]):
            return False
        old, new = target, source
        if target not in self.temporaries:  # an output, which must stay as it is to the end
            del self.sources[source]
            if source in self.temporaries:
                old, new = source, target
            else:
                self.kept[target] = source
        self.temporaries.pop(old, None)
        self.steps = moved([*before, *after[1:]], {old: new.size})
        return True

    def _store_directly(self, index: int) -> bool:
        """The kernel that computes an update's value writes it in its place."""
        update = self.steps[index]
        if update.label != "update" or update.reads[0].dtype is not update.writes[0].dtype:
            return False
        (value,), (part,) = update.reads, update.writes
        symbol = sizes.lone_atom(value.address)
        users = [k for k, step in enumerate(self.steps) if symbol in self._uses(step)]
        if symbol not in self.temporaries or users[1:] != [index]:
            return False
        maker, between = self.steps[users[0]], self.steps[users[0] + 1 : index]
        written = [x for x in maker.writes if symbol in buffers(x)]
        if not isinstance(maker.kernel, Kernel) or [x.address for x in written] != [value.address]:
            return False
        loops = list(zip(maker.shape, written[0].strides, strict=True))
        pairs = zip(value.shape, value.strides, part.strides, strict=True)
        strides = {(n, own): stride for n, own, stride in pairs if n != 1}
        if not len(loops) == len(strides) == sum(n != 1 for n in part.shape) or (
            set(loops) != strides.keys()
        ):
            return False
        place = replace(part, shape=maker.shape, strides=tuple(strides[x] for x in loops))
        # It may read the array that it writes, but only each element that it is about to replace.
        others = (*(x for x in maker.reads if x != place), *maker.writes)
        if self._touched(part) & self._touched(*others):
            return False
        maker = replace(maker, writes=tuple(place if x in written else x for x in maker.writes))
        before, after = list[Step](), [maker]
        for step in between:
            follows = any(self._conflicts(x, step) for x in after[1:])
            follows |= self._conflicts(self.steps[users[0]], step)
            if follows and self._conflicts(update, step):
                return False
            (after if follows else before).append(step)
        self.steps[users[0] : index + 1] = *before, *after
        del self.temporaries[symbol]
        return True

    def run(self) -> None:
        for rewrite in (self._drop_copy, self._store_directly):
            index = 0
            while index < len(self.steps):
                index += not rewrite(index)


def address_symbol(layout: Layout) -> Symbol:
    (symbol,) = buffers(layout)
    return symbol


def coalesce(
    plan: Plan,
    inputs: Collection[Layout] = (),
    outputs: Collection[Layout] = (),
    pinned: Collection[Layout] = (),
) -> tuple[Plan, dict[Symbol, Symbol]]:
    """The plan may overwrite these of its inputs, and leave these of its outputs in them. This also
    gives the address of each output that it does leave there, with that of the input.
    `pinned` outputs stay in their own memory, which may also serve for temporaries."""
    own = _Coalescer(plan, inputs, outputs, pinned)
    own.run()
    return replace(plan, steps=own.steps, temporaries=own.temporaries), own.kept
