"""The sizes that an export declares, and samples of them that a build must serve."""

import math
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import traceback

from opsmith.frameworks.torch import fakes, guards
from opsmith.frameworks.torch.places import module_of
from opsmith.frontend.tracing.value import as_tuple

Sample = dict[Any, int]  # a value for each of PyTorch's symbols
Shapes = dict[str, tuple[int, ...]]  # of each input
_FAR = 1 << 14  # stands for a bound that is missing


def _sizes(fake: Any) -> list[Any]:
    tensors = (x for x in as_tuple(fake) if isinstance(x, torch.Tensor))
    return [n.node.expr if isinstance(n, torch.SymInt) else n for x in tensors for n in x.shape]


def value_at(expression: Any, sample: Sample) -> Any:
    return sympy.sympify(expression).xreplace({x: sympy.Integer(n) for x, n in sample.items()})


class DeclaredSizes:
    """It is made before the program is decomposed, for that may change the symbols themselves."""

    def __init__(self, program: Any) -> None:
        self._program, self._ranges = program, dict(program.range_constraints)
        nodes = {node.name: node.meta.get("val") for node in program.graph.nodes}
        names = (x for x in program.graph_signature.user_inputs if isinstance(x, str))
        inputs = {x: nodes[x] for x in names if isinstance(nodes.get(x), torch.Tensor)}
        self._shapes = {name: _sizes(fake) for name, fake in inputs.items()}
        self._environment = None
        self.example: Sample = {}
        self.labels: dict[Any, str] = {}  # a size is named after where it first appears
        for name, fake in inputs.items():
            for d, (size, own) in enumerate(zip(fake.shape, self._shapes[name], strict=True)):
                for symbol in getattr(own, "free_symbols", ()):  # it is linear in one symbol
                    offset = int(own.subs(symbol, 0))
                    hint = (fakes.hint(size) - offset) // int(own.coeff(symbol))
                    self.example.setdefault(symbol, hint)
                    self.labels.setdefault(own, f"{name}_dim{d}")
                    self._environment = size.node.shape_env
        found = {n for fake in nodes.values() for n in _sizes(fake) if not isinstance(n, int)}
        self._inner = [n for n in found if n.free_symbols <= self.example.keys()]
        self.assumptions: dict[Any, str] = {}  # each condition, and the place that needs it

    def note_assumptions(self) -> None:
        """Notes each guard that PyTorch adds from now on, with the operator that asked for it."""
        noted, symbols = self.assumptions, self.example.keys()

        class Guards(list[Any]):
            def append(self, guard: Any) -> None:
                super().append(guard)
                meta = traceback.get_current_meta()
                operator = "".join(str(x.target) for x in meta.get("from_node", [])[-1:])
                if guard.expr.free_symbols <= symbols:
                    noted.setdefault(guard.expr, f"{module_of(meta)} ({operator})")

        if self._environment:
            self._environment.guards = Guards(self._environment.guards)

    def broken_assumption(self, sample: Sample) -> str | None:
        """The place of the first that does not hold."""
        return next(
            (place for x, place in self.assumptions.items() if not value_at(x, sample)), None
        )

    def shapes(self, sample: Sample) -> Shapes:
        return {x: tuple(int(value_at(n, sample)) for n in own) for x, own in self._shapes.items()}

    def describe(self, sample: Sample) -> str:
        values = {name: value_at(x, sample) for x, name in self.labels.items()}
        usual = {name: value_at(x, self.example) for x, name in self.labels.items()}
        changed = [x for x in values if values[x] != usual[x]] or values
        return ", ".join(f"{name} = {values[name]}" for name in list(changed)[:4])

    def _allows(self, sample: Sample) -> bool:
        """PyTorch traces as if no dynamic size were 0 or 1, so those promise nothing."""
        ranges = (x for x in self._ranges.items() if x[0].free_symbols <= sample.keys())
        try:
            return (
                all(own.lower <= value_at(x, sample) <= own.upper for x, own in ranges)
                and guards.hold(self._program, self.shapes(sample))
                and all(
                    value_at(n, sample) >= min(2, value_at(n, self.example)) for n in self._inner
                )
            )
        except ZeroDivisionError:
            return False

    def _candidates(self, symbol: Any) -> list[int]:
        usual, bounds = self.example[symbol], self._ranges.get(symbol)
        low = max(2, int(bounds.lower)) if bounds else 2
        high = int(bounds.upper) if bounds and float(bounds.upper) < math.inf else _FAR * usual
        near = (usual + step for step in (-2, -1, 1, 2))
        return [low, low + 1, *near, usual // 2, 2 * usual, 3 * usual, 8 * usual, high - 1, high]

    def samples(self) -> list[Sample]:
        """The example, and then others from the smallest: each size changes alone, and all do."""
        values = {symbol: self._candidates(symbol) for symbol in self.example}
        rows = [tuple((self.example | {x: n}).values()) for x, own in values.items() for n in own]
        rows = sorted({*rows, *zip(*values.values(), strict=True)}, key=lambda x: (math.prod(x), x))
        others = (dict(zip(self.example, row, strict=True)) for row in rows)
        return [self.example, *(x for x in others if x != self.example and self._allows(x))]
