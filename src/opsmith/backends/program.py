"""Encodes a plan as the words that native/runtime/program.h runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import TypeVar

from opsmith.backends.protocol import Error, Needs, Program, StepCode
from opsmith.backends.registers import Block, Register, Registers, Word
from opsmith.backends.tables import STATUSES, STEP_KINDS
from opsmith.errors import InvalidValueError
from opsmith.ir import sizes
from opsmith.ir.graph import Check, Requirement
from opsmith.ir.regions import Bind, Cond, Loop
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.kernels import Standalone
from opsmith.passes.memory import buffers, plan_workspace, safe_overwrites
from opsmith.passes.plan import Nested, Plan, Step

Spelling = TypeVar("Spelling")


def step_words(
    step: Step, units: Sequence[Spelling], first_error: int, value: Callable[[Dim], Spelling]
) -> list[Spelling | int]:
    """What `Step::read` decodes, for a program or a procedure. `value` spells a size."""
    parameters, operands = [*units, *map(value, step.parameters)], (*step.reads, *step.writes)
    return [
        *(STEP_KINDS[step.kernel.step_kind], first_error, len(parameters)),
        *parameters,
        *(len(step.shape), len(operands)),
        *map(value, step.shape),
        *(value(dim) for layout in operands for dim in (layout.address, *layout.strides)),
    ]


def step_errors(step: Step, checks: Sequence[Check] = ()) -> list[Error]:
    """In the order of the statuses that its driver gives."""
    errors = [(check.kind, check.message) for check in checks]
    if isinstance(step.kernel, Standalone) and (failure := step.kernel.op.failure):
        errors.append((failure[0], f"{step.lines[0]}: {failure[1]}"))
    return errors


class StepLabel:
    """A place between two steps."""


@dataclass
class Encoded:
    """A step. If it jumps, the target's two words follow these."""

    words: Sequence[Word]
    target: StepLabel | None = None
    runs_kernel: bool = False


class StepWriter:
    """Flattens a plan and its regions into one list of steps, with jumps."""

    def __init__(self, registers: Registers, codes: Iterable[StepCode], errors: list[Error]):
        self.registers, self.codes, self.errors = registers, iter(codes), errors
        self.items: list[Encoded | Block | StepLabel] = []
        self.kinds: set[str] = set()
        self.places: list[int] = []

    def _emit(self, kind: str, *words: Word, target: StepLabel | None = None) -> None:
        self.kinds.add(kind)
        self.items.append(Encoded([STEP_KINDS[kind], *words], target))

    def _set_by(self, kind: str, *words: Word) -> Register:
        """A step that sets a register. The instructions that need it run next."""
        block = self.registers.new_block()
        (register,) = self.registers.given([0])
        self._emit(kind, register, *words)
        self.items.append(block)
        return register

    def _truth(self, test: Dim | bool) -> Register:
        if isinstance(test, bool):
            return self.registers.value(int(test))
        return self._set_by("read", self.registers.checked(test), 1)

    def _require(self, pending: list[Requirement], unbound: set[Symbol]) -> None:
        for own in [x for x in pending if unbound.isdisjoint(sizes.symbols(x.violation))]:
            pending.remove(own)
            self.errors.append((own.kind, own.message))
            self._emit("require", self.registers.checked(own.violation), len(self.errors))

    def plan(self, plan: Plan, workspace: Register, first_slot: int = 0) -> None:
        """The slots that it allocates are numbered from `first_slot`."""
        registers, (slots, slot_of) = self.registers, plan_workspace(plan)
        registers.constants |= plan.constants
        registers.held_sizes |= plan.held_sizes
        offsets = list(accumulate(map(registers.value, slots), registers.add))
        for symbol, slot in slot_of.items():
            own = registers.add(workspace, offsets[slot - 1]) if slot else workspace
            registers.atoms[symbol] = own
        late, allocated = plan_workspace(plan, True) if plan.running else ([], {})
        pending, unbound = list(plan.requirements), set(plan.running) - registers.atoms.keys()
        self._require(pending, unbound)
        for step in plan.steps:
            written = set().union(*map(buffers, step.writes)) if allocated else set()
            for symbol in [x for x in allocated if x in written]:
                size = registers.checked(plan.temporaries[symbol])
                slot = first_slot + allocated.pop(symbol)
                registers.atoms[symbol] = self._set_by("allocate", slot, size)
            match step.kernel:
                case Standalone(op=Bind(symbol)):
                    registers.atoms[symbol] = self._size(step)
                    unbound.remove(symbol)
                    self._require(pending, unbound)
                case Standalone(op=Cond() | Loop() as op) if nested := step.nested:
                    layouts = (*step.reads, *step.writes)
                    for port, layout in zip(nested.ports, layouts, strict=True):
                        registers.atoms[port] = registers.checked(layout.address)
                    if isinstance(op, Loop):
                        self._loop(op, nested, first_slot + len(late))
                    else:
                        self._cond(nested, first_slot + len(late))
                case _:
                    self._kernel(step)

    def _size(self, step: Step) -> Register:
        if step.parameters:
            return self.registers.checked(step.parameters[0])
        return self._set_by("read", self.registers.checked(step.reads[0].address), 8)

    def _kernel(self, step: Step) -> None:
        registers, code = self.registers, next(self.codes)
        for dim in (*step.shape, *step.parameters, *(x.address for x in step.reads + step.writes)):
            registers.checked(dim)
        units = [
            registers.value(x) if isinstance(x, int) else registers.entry(x) for x in code.units
        ]
        words = step_words(step, units, len(self.errors), registers.value)
        self.items.append(Encoded(words, runs_kernel=True))
        self.errors += step_errors(step, code.checks)
        self.kinds.add(step.kernel.step_kind)

    def _region(self, nested: Nested, index: int, first_slot: int) -> None:
        with self.registers.scope():
            self.plan(nested.plans[index], self.registers.value(nested.workspace), first_slot)

    def _cond(self, nested: Nested, first_slot: int) -> None:
        otherwise, end = StepLabel(), StepLabel()
        self._emit("branch", self._truth(nested.test), target=otherwise)
        self._region(nested, 0, first_slot)
        self._emit("branch", self.registers.value(0), target=end)
        self.items.append(otherwise)
        self._region(nested, 1, first_slot)
        self.items.append(end)

    def _loop(self, op: Loop, nested: Nested, first_slot: int) -> None:
        registers, top, end = self.registers, StepLabel(), StepLabel()
        count = registers.checked(2**63 - 1 if op.count is None else op.count)
        self.items.append(registers.new_block())
        counter = registers.zero()
        self._emit("branch", count, target=end)
        if nested.test is not True:
            self._emit("branch", self._truth(nested.test), target=end)
        self._region(nested, 0, first_slot)
        self.items += top, registers.new_block()
        with registers.scope():
            registers.atoms[op.counter] = registers.copy(counter)
            self._region(nested, 1, first_slot)
            self._emit("loop", counter, count, self._truth(nested.goes_on), target=top)
        self.items += end, registers.new_block()
        assert nested.trips
        registers.atoms[nested.trips] = registers.copy(counter)

    def words(self) -> list[Word]:
        """Once the registers have their numbers."""
        steps: list[Encoded] = []
        labels: dict[StepLabel, int] = {}
        for item in self.items:
            if isinstance(item, StepLabel):
                labels[item] = len(steps)
            elif isinstance(item, Encoded):
                steps.append(item)
            elif item.computed:
                self.kinds.add("evaluate")
                first, (checked, others) = min(x.number for x in item.computed), item.words()
                steps.append(Encoded([STEP_KINDS["evaluate"], first, *checked, *others]))
        starts = list(accumulate((len(x.words) + 2 * bool(x.target) for x in steps), initial=0))
        words: list[Word] = [len(steps)]
        for end, step in enumerate(steps, 1):
            words += step.words
            if step.runs_kernel:
                self.places.append(len(steps) + 1 - end)
            if step.target:
                words += starts[labels[step.target]] - starts[end], labels[step.target] - end
        return words


def _tests(
    registers: Registers,
    plan: Plan,
    guards: Mapping[Dim, str],
    requirements: Sequence[Requirement],
    names: Sequence[str],
) -> tuple[list[Word], list[Error]]:
    """Of the inputs' shapes: each a register that must be zero, and a status."""
    given = [registers.given((x.address, *x.shape, *x.strides))[1:] for x in plan.inputs]
    assumed = []
    for name, layout, own in zip(names, plan.inputs, given, strict=True):
        for d, (dim, register) in enumerate(zip(layout.shape, own, strict=False)):
            if registers.atoms.get(sizes.lone_atom(dim)) is not register:  # type: ignore[arg-type]
                difference = registers.add(register, registers.value(-dim))
                assumed.append((difference, f"dimension {d} of {name} must be {dim}"))
    tests: list[Word] = []
    errors: list[Error] = []
    for register, reason in (*assumed, *((registers.value(x), why) for x, why in guards.items())):
        tests += [register, STATUSES["Unfit"] - len(errors)]
        errors.append((InvalidValueError, reason))
    for requirement in requirements:
        errors.append((requirement.kind, requirement.message))
        tests += [registers.value(requirement.violation), len(errors)]
    return tests, errors


def _outputs(registers: Registers, plan: Plan) -> list[Word]:
    words: list[Word] = []
    for index, (layout, safe) in enumerate(zip(plan.outputs, safe_overwrites(plan), strict=True)):
        words += [
            len(layout.shape),
            registers.value(sum(1 << k for k in safe if k < 63)),
            int(index in plan.contiguous),
            int(index in plan.orders),
            *plan.orders.get(index, ()),
            *map(registers.value, layout.shape),
        ]
    return words


def encode(
    plan: Plan,
    codes: Sequence[StepCode],
    guards: Mapping[Dim, str],
    requirements: Sequence[Requirement],
    names: Sequence[str],
) -> Program:
    registers, slots = Registers(), plan_workspace(plan)[0]
    tests, errors = _tests(registers, plan, guards, requirements, names)
    workspace_bytes = reduce(registers.add, map(registers.value, slots or [0]))
    outputs = _outputs(registers, plan)

    early, late = registers.blocks[0], registers.new_block()
    for layout in plan.outputs:
        registers.given((layout.address, *layout.strides))
    writer = StepWriter(registers, codes, errors)
    writer.plan(plan, registers.given([0])[0])

    words = [registers.number(), *early.words()[0], len(tests) // 2, *tests, workspace_bytes]
    words += *outputs, *(word for own in late.words() for word in own), *writer.words()
    steps = list(plan.kernel_steps())
    needs = Needs(
        max(map(len, (*(x.shape for x in steps), *(x.shape for x in plan.outputs), ()))),
        max((len(step.reads) + len(step.writes) for step in steps), default=0),
        sum(sizes.bounds(size)[1] for size in slots),
        sum({step.reads[0].dtype.size for step in steps if step.kernel.step_kind == "take"}),
    )
    code = [word.number if isinstance(word, Register) else word for word in words]
    dtypes = [layout.dtype for layout in plan.outputs]
    kinds = frozenset(writer.kinds)
    takes_any_order = not plan.contiguous and kinds <= {"map", "reduce"}
    return Program(
        code, registers.table, errors, dtypes, kinds, needs, writer.places, takes_any_order
    )
