"""Encodes a plan as the words that native/runtime/program.h runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import TypeVar

from opsmith.backends.protocol import Error, Needs, Program, StepCode
from opsmith.backends.tables import INSTRUCTIONS, STATUSES, STEP_KINDS
from opsmith.errors import InvalidValueError
from opsmith.ir import sizes
from opsmith.ir.graph import Check, Requirement
from opsmith.ir.sizes import Atom, Call, Dim, Symbol
from opsmith.passes.kernels import Standalone
from opsmith.passes.memory import plan_workspace, safe_overwrites
from opsmith.passes.plan import Plan, Step

_CONSTANT, _ADD, _MULTIPLY, _FLOORDIV, _MAX, _TABLE, _ADDRESS_OF, _WEIGHT = (
    INSTRUCTIONS[name]
    for name in "Constant Add Multiply FloorDivide Max Table AddressOf Weight".split()
)


Word = TypeVar("Word")


def step_words(
    step: Step, units: Sequence[Word], first_error: int, value: Callable[[Dim], Word]
) -> list[Word | int]:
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


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.count = 0
        self.atoms: dict[Atom, int] = {}
        self.known: dict[object, int] = {}
        self.pending: list[int] = []
        self.table: list[object] = []
        self.errors: list[tuple[type[Exception], str]] = []

    def pushed(self, dims: Iterable[Dim]) -> list[int]:
        """Registers that the caller fills. Each gives its symbol a value, if it is the first."""
        registers = []
        for dim in dims:
            if isinstance(symbol := sizes.lone_atom(dim), Symbol):
                self.atoms.setdefault(symbol, self.count)
            registers.append(self.count)
            self.count += 1
        return registers

    def instruction(self, op: int, a: int, b: int = 0) -> int:
        if (op, a, b) not in self.known:
            self.pending += [op, a, b]
            self.known[op, a, b] = self.count
            self.count += 1
        return self.known[op, a, b]

    def flush(self) -> list[int]:
        words, self.pending = [len(self.pending) // 3, *self.pending], []
        return words

    def entry(self, item: object, op: int = _TABLE) -> int:
        self.table.append(item)
        return self.instruction(op, len(self.table) - 1)

    def atom(self, atom: Atom) -> int:
        if atom not in self.atoms:
            if isinstance(atom, Call):
                op = _MAX if atom.op == "max" else _FLOORDIV
                self.atoms[atom] = self.instruction(op, self.value(atom.a), self.value(atom.b))
            elif atom in self.plan.constants:
                self.atoms[atom] = self.entry(self.plan.constants[atom], _WEIGHT)
            else:
                held = self.value(self.plan.held_sizes[atom])
                self.atoms[atom] = self.instruction(_ADDRESS_OF, held)
        return self.atoms[atom]

    def value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            high, low = divmod(max(-(2**63), min(dim, 2**63 - 1)), 2**32)
            return self.instruction(_CONSTANT, low - (low >> 31 << 32), high)
        if dim not in self.known:
            if any(atom not in self.atoms for atoms in dim.terms for atom in atoms):
                for call in sizes.calls(dim):  # in order, so that no depth of them recurses
                    self.atom(call)
            terms = []
            for atoms, factor in dim.terms.items():
                factors = [*map(self.atom, atoms)] + [self.value(factor)] * (
                    factor != 1 or not atoms
                )
                terms.append(reduce(lambda a, b: self.instruction(_MULTIPLY, a, b), factors))
            self.known[dim] = reduce(lambda a, b: self.instruction(_ADD, a, b), terms)
        return self.known[dim]

    def step(self, step: Step, code: StepCode) -> list[int]:
        units = [self.value(x) if isinstance(x, int) else self.entry(x) for x in code.units]
        words = step_words(step, units, len(self.errors), self.value)
        self.errors += step_errors(step, code.checks)
        return words

    def write(
        self,
        codes: Sequence[StepCode],
        guards: Mapping[Dim, str],
        requirements: Sequence[Requirement],
        follows: Sequence[int],
        names: Sequence[str],
    ) -> Program:
        plan = self.plan
        given = [self.pushed((x.address, *x.shape, *x.strides))[1:] for x in plan.inputs]
        assumed = []
        for name, layout, registers in zip(names, plan.inputs, given, strict=True):
            for d, (dim, register) in enumerate(zip(layout.shape, registers, strict=False)):
                if self.atoms.get(sizes.lone_atom(dim)) != register:  # type: ignore[arg-type]
                    difference = self.instruction(_ADD, register, self.value(-dim))
                    assumed.append((difference, f"dimension {d} of {name} must be {dim}"))
        tests = []
        for register, reason in (*assumed, *((self.value(x), why) for x, why in guards.items())):
            tests += [register, STATUSES["Unfit"] - len(self.errors)]
            self.errors.append((InvalidValueError, reason))
        for requirement in requirements:
            self.errors.append((requirement.kind, requirement.message))
            tests += [self.value(requirement.violation), len(self.errors)]

        slots, slot_of = plan_workspace(plan)
        offsets = [self.value(0)]
        for size in slots:
            offsets.append(self.instruction(_ADD, offsets[-1], self.value(size)))
        outputs = []
        for index, (layout, safe) in enumerate(
            zip(plan.outputs, safe_overwrites(plan), strict=True)
        ):
            outputs += [
                len(layout.shape),
                self.value(sum(1 << k for k in safe if k < 63)),
                int(index in plan.contiguous),
            ]
            outputs += [self.value(0 if index in plan.contiguous else follows[index] % 2**63)]
            outputs += map(self.value, layout.shape)
        early = self.flush()

        for layout in plan.outputs:
            self.pushed((layout.address, *layout.strides))
        (workspace,) = self.pushed([0])
        for symbol, slot in slot_of.items():
            self.atoms[symbol] = self.instruction(_ADD, workspace, offsets[slot])
        # The rest may wrap. A kernel wants only the low bits of a size that it reads as a number,
        # and a stride can overflow only along a dimension that is never stepped over.
        for step in plan.steps:
            addresses = (layout.address for layout in (*step.reads, *step.writes))
            for dim in (*step.shape, *step.parameters, *addresses):
                if sizes.lone_atom(dim) not in plan.held_sizes:
                    self.value(dim)
        checked = self.flush()
        steps = [word for pair in zip(plan.steps, codes, strict=True) for word in self.step(*pair)]
        code = [self.count, *early, len(tests) // 2, *tests, offsets[-1], *outputs]
        code += *checked, *self.flush()
        dtypes = [layout.dtype for layout in plan.outputs]
        kinds = frozenset(step.kernel.step_kind for step in plan.steps)
        needs = Needs(
            max(map(len, (*(x.shape for x in plan.steps), *(x.shape for x in plan.outputs), ()))),
            max((len(step.reads) + len(step.writes) for step in plan.steps), default=0),
            sum(sizes.bounds(size)[1] for size in slots),
        )
        code += len(plan.steps), *steps
        return Program(code, self.table, self.errors, dtypes, kinds, needs)


def encode(
    plan: Plan,
    codes: Sequence[StepCode],
    guards: Mapping[Dim, str],
    requirements: Sequence[Requirement],
    follows: Sequence[int],
    names: Sequence[str],
) -> Program:
    """`follows` has a bit for each input whose order in memory an output takes."""
    return _Writer(plan).write(codes, guards, requirements, follows, names)
