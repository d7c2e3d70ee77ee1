"""A model as a function that can be traced. Each format's reader is a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from opsmith.errors import FileError, InvalidValueError, OpsmithError, TraceError
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.array import views
from opsmith.frontend.array.windows import part
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.graph import Location, Requirement
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Array
from opsmith.operators.definition import define, with_parameters
from opsmith.operators.engine.arguments import Operand
from opsmith.operators.engine.stateful import StatefulEngine
from opsmith.operators.engine.tracer import Traced


class ModuleLocation(Location):
    """A place in a model. Its `line` only keeps the nodes in order."""

    def __str__(self) -> str:
        return self.file


class Rounding(NamedTuple):
    """What `--weights` does to a product."""

    weights: float = 0  # the relative error of a matrix
    quantises: bool = False  # the other operand, to 8 bits


class Difference(NamedTuple):
    name: str
    error: float
    bound: float


class Example(NamedTuple):
    """The right results of a call that a new library is tried on."""

    oracle: str  # what gave them
    # Takes "result 0", "the input x" and "the buffer y", and any tolerance. Gives one that is
    # outside its bound, or else the result that differs most.
    compare: Callable[[Mapping[str, Array], Rounding, float | None], Difference]


class NoExample(Exception):
    """Says why."""


class Model(ABC):
    def __init__(self, path: Path, strict: bool) -> None:
        self.path, self.strict = path, strict
        self.learned: set[Constant] = set()  # what its parameters became
        # The result and the axis of each size that depends on the data.
        self.result_sizes: list[tuple[int, int]] = []
        self.has_state = False  # which is then its first argument
        self.has_room = False  # as results.py says
        self.written_names: list[str] = []  # of its arguments
        self.operator_names: list[str] = []  # those of PyTorch's that it uses
        # For each requirement, its place and whether the model itself needs it.
        self._causes: dict[Dim, tuple[str, bool]] = {}

    @abstractmethod
    def function(self, operator: str, captures: Captures) -> StatefulEngine:
        """It serves all the sizes that the model declares."""

    @abstractmethod
    def _trace(self, *arguments: Value) -> tuple[Value, ...]: ...

    @abstractmethod
    def _explained(self, error: OpsmithError) -> str:
        """With the place that the trace had reached."""

    @abstractmethod
    def example_shapes(self) -> list[tuple[int, ...]]:
        """Of its arguments, but for a state."""

    @abstractmethod
    def example_inputs(self) -> dict[str, Array]: ...

    @abstractmethod
    def example(self, inputs: Mapping[str, Array]) -> Example: ...

    def written_buffers(self, state: Array) -> dict[str, Array]:
        return {}

    def warnings(self) -> list[str]:
        """Once its function has been compiled."""
        return []

    def _traced(
        self,
        operator: str,
        captures: Captures,
        types: dict[str, Tensor],
        shapes: Sequence[tuple[int, ...]],
    ) -> Traced:
        """Makes its engine. Only the body's questions go by the `shapes`."""
        definition = define(with_parameters(partial(self._trace), list(types), ()), operator)
        definition = replace(definition, annotations=types, promotion=TORCH, strict=self.strict)
        self._engine = StatefulEngine(definition, captures)
        arguments = tuple(Operand(as_dtype(x.dtype), not x.shape) for x in types.values())
        try:
            return self._engine.tracer.traced(arguments, shapes)
        except OpsmithError as error:
            kind = FileError if isinstance(error, FileError) else TraceError
            raise kind(f"{self.path}: {self._explained(error)}") from None

    def _note_requirements(self, place: Location) -> None:
        """Gives the new ones their place. A library cannot trace again, so what an operator
        assumed of the sizes is required too."""
        shapes = current().shapes
        for guard in shapes.guards:
            message = f"{place}: it was compiled only for sizes where {guard} is 0"
            shapes.require(guard, InvalidValueError, message)
            self._causes.setdefault(guard, (str(place), False))
        shapes.guards.clear()
        for violation in shapes.requirements.keys() - self._causes:
            self._causes[violation] = str(place), True
            cause = shapes.requirements[violation].message.removeprefix(f"{place}: ")
            shapes.requirements[violation] = Requirement(
                violation, shapes.requirements[violation].kind, f"{place}: {cause}"
            )

    def _results(
        self, values: Sequence[Value], places: Sequence[Location], room: Callable[[int, int], Shape]
    ) -> tuple[Value, ...]:
        """The caller owns the outputs, so one whose size depends on the data is as large as it can
        be, and a further result has the true sizes. With no bound, `room` gives one. It takes
        the result's number, and the most such sizes that any result has."""
        results, lengths, self.result_sizes = [], list[Dim](), []
        axes = [[d for d, n in enumerate(x.node.shape) if regions.is_running(n)] for x in values]
        for k, (value, place) in enumerate(zip(values, places, strict=True)):
            shape = list(value.node.shape)
            with current().at(place):
                for slot, d in enumerate(axes[k]):
                    self.result_sizes.append((k, d))
                    lengths.append(shape[d])
                    if (most := ceiling(shape[d], current().scopes.running)) is None:
                        most = room(k, max(map(len, axes)))[slot]
                        value = part(value, d, 0, sizes.minimum(shape[d], most))
                    shape[d] = sizes.positive_part(most)
                results.append(Value(regions.padded_to(value.node, tuple(shape))))
        own = [Value(lift(from_dim(dim)).node) for dim in lengths]
        return (*results, views.stack(own)) if own else tuple(results)
