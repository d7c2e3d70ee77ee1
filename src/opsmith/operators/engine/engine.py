"""What `ufunc`, `compile` and `jit` all hold: a definition, its versions, and the way of a call."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from opsmith import _core
from opsmith.errors import Unfinished, finish
from opsmith.frontend.capture.versions import Captures, History
from opsmith.frontend.tracing.trace import Frozen
from opsmith.operators.definition import Definition
from opsmith.operators.observers import ObservedCall


@dataclass
class BoundCall:
    """One that has been matched to its definition."""

    is_traced: bool  # it comes from another body


C = TypeVar("C", bound=BoundCall)


class Engine(_core.Dispatcher, Frozen, Generic[C]):
    """The native base class takes each call that one of its `versions` serves as it comes.

    A version is an engine for one state of what a user's body captures. The definition's options
    say what its traces become: one kernel, a program or a procedure.
    """

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        self.definition = d = definition
        self.captures = captures or Captures(policy=d.policy)
        self.versions: list[Any] | None = [] if d.is_users and not captures else None
        self.operator: Any = None  # that users hold it by
        self.root: Any = self  # that it is a version or a form of
        form = len(d.tensors), d.keywords, d.defaults, d.static, d.mutated, not d.elementwise
        self.configure(
            *form, self.captures.guards.native, self.captures.makers, self.versions, Unfinished
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.root.operator and self.definition is self.root.definition:  # it may go by its name
            return _core.dispatcher_of, (self.root.operator,)
        return type(self), (self.definition,)

    @property
    def history(self) -> History:
        return self.captures.history

    def call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> Any:
        """For any other call."""
        call = self.bind_call(args, kwargs, in_place)
        if call.is_traced:
            return self.trace_call(call)
        try:
            return self.run_call(call)
        except Unfinished as caught:
            error = caught
        finish(error, lambda: self.in_python(call))

    @abstractmethod
    def bind_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> C: ...

    @abstractmethod
    def trace_call(self, call: C) -> Any:
        """Adds it to the body that is being traced."""

    @abstractmethod
    def run_call(self, call: C) -> Any:
        """Finds or makes its version, and runs that."""

    @abstractmethod
    def in_python(self, call: C) -> None:
        """Runs the body itself on a call that has failed, for the values in its error."""

    @abstractmethod
    def observed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> ObservedCall | None:
        """What a recording keeps of a call that has succeeded."""
