"""Encodes a plan as the words that runtime/native/program.h runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from opsmith.codegen.units import Gemm, Unit
from opsmith.errors import BoundsError, InvalidValueError
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.graph import Requirement
from opsmith.ir.sizes import Atom, Call, Dim, Symbol
from opsmith.passes.kernels import Attention, Matmul
from opsmith.passes.layouts import Layout
from opsmith.passes.memory import plan_workspace, safe_overwrites
from opsmith.passes.plan import Plan, Step, checks_of

STEP_NUMBERS = {"map": 0, "copy": 0, "reduce": 1, "scan": 1, "matmul": 2, "take": 3, "attention": 4}
_UNFIT = -16  # less the index of its reason among the errors, as in native/program.h


class _Op(IntEnum):
    CONSTANT, ADD, MULTIPLY, FLOORDIV, MAX, TABLE, ADDRESS_OF = range(7)


@dataclass(frozen=True)
class Program:
    code: list[int]
    table: list[Unit | Constant]
    errors: list[tuple[type[Exception], str]]  # for each status, from 1


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.count = 0
        self.atoms: dict[Atom, int] = {}
        self.known: dict[object, int] = {}
        self.pending: list[int] = []
        self.table: list[Unit | Constant] = []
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

    def instruction(self, op: _Op, a: int, b: int = 0) -> int:
        if (op, a, b) not in self.known:
            self.pending += [op, a, b]
            self.known[op, a, b] = self.count
            self.count += 1
        return self.known[op, a, b]

    def flush(self) -> list[int]:
        words, self.pending = [len(self.pending) // 3, *self.pending], []
        return words

    def entry(self, item: Unit | Constant) -> int:
        self.table.append(item)
        return self.instruction(_Op.TABLE, len(self.table) - 1)

    def atom(self, atom: Atom) -> int:
        if atom not in self.atoms:
            if isinstance(atom, Call):
                op = _Op.MAX if atom.op == "max" else _Op.FLOORDIV
                self.atoms[atom] = self.instruction(op, self.value(atom.a), self.value(atom.b))
            elif atom in self.plan.constants:
                self.atoms[atom] = self.entry(self.plan.constants[atom])
            else:
                held = self.value(self.plan.held_sizes[atom])
                self.atoms[atom] = self.instruction(_Op.ADDRESS_OF, held)
        return self.atoms[atom]

    def value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return self.instruction(_Op.CONSTANT, max(-(2**63), min(dim, 2**63 - 1)))
        if dim not in self.known:
            if any(atom not in self.atoms for atoms in dim.terms for atom in atoms):
                for call in sizes.calls(dim):  # in order, so that no depth of them recurses
                    self.atom(call)
            terms = []
            for atoms, factor in dim.terms.items():
                factors = [*map(self.atom, atoms)] + [self.value(factor)] * (
                    factor != 1 or not atoms
                )
                terms.append(reduce(lambda a, b: self.instruction(_Op.MULTIPLY, a, b), factors))
            self.known[dim] = reduce(lambda a, b: self.instruction(_Op.ADD, a, b), terms)
        return self.known[dim]

    def operand(self, layout: Layout) -> list[int]:
        return [self.value(dim) for dim in (layout.address, *layout.strides)]

    def step(self, step: Step) -> list[int]:
        parameters = [self.entry(step.kernel)] if step.kernel else []
        if isinstance(step.kernel, Matmul | Attention):
            parameters.append(self.entry(Gemm(step.reads[1].dtype)))
        parameters += [*map(self.value, step.parameters), 0, 0]
        operands = (*step.reads, *step.writes)
        words = [
            STEP_NUMBERS[step.kind],
            len(self.errors),
            *parameters[:3],
            len(step.shape),
            len(operands),
        ]
        self.errors += [(check.kind, check.message) for check in checks_of(step)]
        if step.kind == "take":
            self.errors.append((BoundsError, f"{step.lines[0]}: an index is out of bounds"))
        words += map(self.value, step.shape)
        return words + [word for layout in operands for word in self.operand(layout)]

    def write(
        self,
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
                    difference = self.instruction(_Op.ADD, register, self.value(-dim))
                    assumed.append((difference, f"dimension {d} of {name} must be {dim}"))
        tests = []
        for register, reason in (*assumed, *((self.value(x), why) for x, why in guards.items())):
            tests += [register, _UNFIT - len(self.errors)]
            self.errors.append((InvalidValueError, reason))
        for requirement in requirements:
            self.errors.append((requirement.kind, requirement.message))
            tests += [self.value(requirement.violation), len(self.errors)]

        slots, slot_of = plan_workspace(plan)
        offsets = [self.value(0)]
        for size in slots:
            offsets.append(self.instruction(_Op.ADD, offsets[-1], self.value(size)))
        outputs = []
        for index, (layout, safe) in enumerate(
            zip(plan.outputs, safe_overwrites(plan), strict=True)
        ):
            outputs += [
                len(layout.shape),
                sum(1 << k for k in safe if k < 63),
                int(index in plan.contiguous),
            ]
            outputs += [0 if index in plan.contiguous else follows[index]]
            outputs += map(self.value, layout.shape)
        early = self.flush()

        for layout in plan.outputs:
            self.pushed((layout.address, *layout.strides))
        (workspace,) = self.pushed([0])
        for symbol, slot in slot_of.items():
            self.atoms[symbol] = self.instruction(_Op.ADD, workspace, offsets[slot])
        steps = [word for step in plan.steps for word in self.step(step)]
        code = [self.count, *early, len(tests) // 2, *tests, offsets[-1], *outputs, *self.flush()]
        return Program([*code, len(plan.steps), *steps], self.table, self.errors)


def encode(
    plan: Plan,
    guards: Mapping[Dim, str],
    requirements: Sequence[Requirement],
    follows: Sequence[int],
    names: Sequence[str],
) -> Program:
    """`follows` has a bit for each input whose order in memory an output takes."""
    return _Writer(plan).write(guards, requirements, follows, names)
