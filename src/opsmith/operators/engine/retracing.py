"""The one loop that traces a body again.

A body is the user's own Python, so it shows what it needs only as it runs. Its trace notes that,
whether or not it reaches the end. Each concession reads the notes of one concern.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from opsmith.errors import TraceError, Unfoldable
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.versions import Folding
from opsmith.frontend.tracing.trace_state import Strategy

T = TypeVar("T")
_MOST_TRACES = 128


class Concession:
    """One way in which a later trace may differ from the first."""

    def apply(self, trace: BodyTrace) -> None:
        """Before the body runs."""

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        """From a trace that has ended. Gives whether another would differ."""
        return False

    def withdraw(self) -> None:
        """A dearer concession has been made, which may do without this one."""

    def blamed(self, error: Exception) -> Exception:
        """The error for the user, if the last trace ends in this one."""
        return error


class Strategies(Concession):
    """`len` gives a size, unless the body needs an int: it is then traced for each length.
    NumPy makes the arrays of fixed sizes, unless the body writes traced values to them."""

    def __init__(self) -> None:
        self.withdraw()

    def withdraw(self) -> None:
        self._fixes_lengths = self._creates_values = False

    def apply(self, trace: BodyTrace) -> None:
        trace.strategy = Strategy(self._fixes_lengths, creates_values=self._creates_values)

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        noted = trace.strategy
        if error and noted.gave_length and trace.shapes.undeclared and not self._fixes_lengths:
            self._fixes_lengths = True
        elif error and noted.wants_values and not noted.creates_values:
            self._fixes_lengths, self._creates_values = False, True
        else:
            return False
        return True


class CompiledIn(Concession):
    """A body may need the values of its operands, as a loop's bound or for a library's code."""

    def __init__(self, most: Folding) -> None:
        self._most = most
        self.withdraw()

    def withdraw(self) -> None:
        self._folding, self._has_operands = Folding.NONE, False
        self._first: Exception | None = None

    def apply(self, trace: BodyTrace) -> None:
        trace.reads.folding = self._folding

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        self._has_operands |= trace.reads.used_operands
        if not (error and self._has_operands) or self._folding >= self._most:
            return False
        if self.blamed(error) is not error:
            return False
        self._folding, self._first = Folding(self._folding + 1), self._first or error
        return True

    def blamed(self, error: Exception) -> Exception:
        return self._first if self._first and isinstance(error, Unfoldable) else error


def settled(
    name: str,
    start: Callable[[], BodyTrace],
    run: Callable[[BodyTrace], T],
    concessions: Sequence[Concession],
) -> tuple[BodyTrace, T]:
    """Traces until nothing more is learnt. The cheapest concessions come first."""
    for _ in range(_MOST_TRACES):
        trace, result, error = start(), None, None
        for concession in concessions:
            concession.apply(trace)
        try:
            result = run(trace)
        except Exception as caught:
            error = caught
        if error is None:
            if not [x for x in concessions if x.learn(trace, None)]:
                return trace, cast(T, result)
            continue
        for k, concession in enumerate(concessions):
            if concession.learn(trace, error):
                for cheaper in concessions[:k]:
                    cheaper.withdraw()
                break
            error = concession.blamed(error)
        else:
            raise error
    raise TraceError(f"{name}: the types of what its containers hold never settle")
