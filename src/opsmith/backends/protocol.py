"""What a back end does. cpu/backend.py and cuda/backend.py each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import numpy as np

from opsmith.backends.tables import CONTROL_KINDS, STATUSES
from opsmith.errors import InvalidValueError, Unfinished, error_like
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Check, Node
from opsmith.ir.sizes import Dim
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Kernel
from opsmith.passes.plan import Plan

Error = tuple[type[Exception], str]
_FAULTS = {
    STATUSES["NoMemory"]: (MemoryError, "there is not enough memory for its buffers"),
    STATUSES["TooLarge"]: (InvalidValueError, "a size does not fit in 64 bits"),
    STATUSES["UnknownStep"]: (RuntimeError, "a step is of no known kind"),
}


def fault(name: str, status: int) -> Exception:
    kind, message = _FAULTS[status]
    return error_like(kind, f"{name}: {message}")


class StepCode(NamedTuple):
    """What a step's driver gets: the addresses of these units (an int stands for itself), and
    then the step's parameters."""

    units: Sequence[Any]
    checks: Sequence[Check] = ()  # in the order of the statuses that it returns


class Needs(NamedTuple):
    """The most that a program takes, for a target that sets its memory aside ahead of time."""

    rank: int = 0  # of a step or a result
    operands: int = 0
    workspace: float = 0  # in bytes; infinite if a size has no bound
    taken_sizes: int = 31  # a mask of the sizes of the elements that it gathers


@dataclass(frozen=True)
class Program:
    code: list[int]  # that native/runtime/program.h runs
    table: list[Any]  # units and constants
    errors: list[Error]  # for each status, from 1
    outputs: list[DType]
    step_kinds: frozenset[str]
    needs: Needs
    places: Sequence[int] = ()  # of each step that runs a kernel, counted from the end
    takes_any_order: bool = False  # it runs as fast when its operands and results share another


@dataclass(frozen=True)
class Compiled:
    """Loaded code, as the native core reads it."""

    name: str
    address: int
    outputs: Sequence[DType]
    errors: Sequence[Error]
    keep_alive: Any = None
    in_c_order: bool = False  # an elementwise kernel's new results
    unfinish: Callable[[Exception], Exception] | None = (
        None  # if all of its errors are `Unfinished`
    )

    @classmethod
    def of_program(
        cls, name: str, program: Program, addresses: Sequence[int], owners: object
    ) -> Self:
        code, table = np.array(program.code, np.int32), np.array(addresses, np.uintp)
        has_control = not program.step_kinds.isdisjoint(CONTROL_KINDS)
        head = np.array([code.ctypes.data, table.ctypes.data, has_control], np.uintp)
        held = head, code, table, owners
        return cls(name, head.ctypes.data, program.outputs, program.errors, held)

    @cached_property
    def output_codes(self) -> bytes:
        return bytes(map(dtypes.ALL.index, self.outputs))

    @cached_property
    def keeps_inputs(self) -> bool:
        """Python needs them as they were, to finish an error."""
        return any(self.unfinish or issubclass(kind, Unfinished) for kind, _ in self.errors)

    def fail(self, status: int | str) -> NoReturn:
        """A string is a GPU driver's error."""
        if isinstance(status, str):
            raise error_like(RuntimeError, f"{self.name}: {status}")
        if status < 0:
            raise fault(self.name, status)
        kind, message = self.errors[status - 1]
        error = error_like(kind, f"{self.name}: {message}")
        raise self.unfinish(error) if self.unfinish else error


class LoopCode(NamedTuple):
    """A procedure's parallel loop, as one kernel of a GPU."""

    unit: Any
    threads: Dim
    numbers: Sequence[Node]  # that it takes from the host
    errors: Sequence[Exception]  # for each status, from 1


class Backend(Protocol):
    """Equal back ends give equal code. A unit is what one of them compiles as a whole."""

    @property
    def policy(self) -> Policy:
        """How a graph is lowered for it."""

    def code(self, plan: Plan) -> list[StepCode]:
        """For each of its `kernel_steps`."""

    def elementwise_code(self, kernel: Kernel) -> StepCode:
        """For a kernel that is a whole operator."""

    def source(self, units: Sequence[Any], /) -> str:
        """One self-contained translation unit."""

    def link(self, name: str, program: Program) -> Compiled:
        """Compiles and loads the program's table."""
