"""The places where a body's paths meet: after an `if`, and where a jump goes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from opsmith.errors import Signal, is_refusal
from opsmith.frontend.capture import managers, outside, passing, raising
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging.branches import UNSET
from opsmith.frontend.staging.phis import Phi, phi_for
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.value import Value
from opsmith.ir.procedure import Draft, Jump, Label, Move, Return

MOST_ROUNDS = 12  # of tracing a block, until its variables keep their types


class Jumped(Signal):
    """A `break`, a `continue` or a `return`, on its way to its join."""

    def __init__(self, kind: str, value: Any = None) -> None:
        self.kind, self.value = kind, value


class Unreachable(Signal):
    """Every path to here has jumped away, or failed."""


class Variables:
    """Those that a statement assigns to. `reader` is a function that mentions them all."""

    def __init__(self, reader: Callable[[], Any] = lambda: None) -> None:
        self.cells = dict(zip(reader.__code__.co_freevars, reader.__closure__ or (), strict=True))

    def get(self) -> dict[str, Any]:
        values = dict.fromkeys(self.cells, UNSET)
        for name, cell in self.cells.items():
            with suppress(ValueError):  # it is empty
                values[name] = cell.cell_contents
        return values

    def set(self, values: dict[str, Any]) -> None:
        """Those that it lacks are unset."""
        for name, cell in self.cells.items():
            cell.cell_contents = values.get(name, UNSET)
            if cell.cell_contents is UNSET:
                del cell.cell_contents


def assign(block: Draft, phis: dict[str, Phi], values: dict[str, Any]) -> None:
    with current().staged().inside(block):
        move = Move()
        for name, phi in phis.items():
            phi.assign(move, values[name])
        block.append(move)


class Join:
    """`live` names the variables that later code may read. A `return` brings its own value."""

    def __init__(self, kind: str, variables: Variables, live: Sequence[str] = ()) -> None:
        self.kind, self.variables, self.live = kind, variables, live
        self.recorder = current().staged()
        self.arrivals: list[tuple[Draft, dict[str, Any]]] = []
        self.since = 0  # the time of the last of them
        self._mark, self._label = self.recorder.mark(), Label()

    def arrive(self, value: Any = None) -> None:
        """Ends the path at hand."""
        self.since = current().effects.now()
        values = self.variables.get()
        own = {"the result": value} | {f"`{name}`": values[name] for name in self.live}
        self.arrivals.append((self.recorder.add([]), own))
        self.recorder.add(Jump(self._label))

    def run(self, body: Callable[[], Any]) -> Any:
        """Runs code that may jump to here, and then goes on from here."""
        self.recorder.joins.append(self)
        try:
            value = body()
        except (Jumped, Unreachable, Exception) as ending:
            is_own = isinstance(ending, Jumped) and ending.kind == self.kind
            if not self.arrivals and not is_own:
                raise
            if not self.arrivals:
                return ending.value  # type: ignore[union-attr]
            end_path(ending)
        else:
            if not self.arrivals:
                return value
            self.arrive(value)
        finally:
            self.recorder.joins.pop()
        return self.finish()

    def finish(self) -> Any:
        self.recorder.forget(self._mark)
        if not self.arrivals:
            raise Unreachable
        names = self.arrivals[0][1]
        phis = {name: phi_for([own[name] for _, own in self.arrivals], name) for name in names}
        for block, values in self.arrivals:
            assign(block, phis, values)
        self.recorder.add(self._label)
        self.recorder.turn()
        self.variables.set({name: phis[f"`{name}`"].value for name in self.live})
        return phis["the result"].value


def _plain_format(result: Any, values: list[Value]) -> bytes:
    """For `plain_result` of native/extension/procedure.cpp. Empty if Python must build it."""
    parts, codes, at = result if type(result) is tuple else (result,), [], 0
    for part in parts:
        if isinstance(part, Container) and (width := FUNCTIONS["row_width"](part)) is not None:
            codes.append(2 + width)
            at += max(width, 1)
        elif at < len(values) and part is values[at] and not passing.is_from_list(part):
            if part.place and not part.place.is_writable:
                return b""
            codes.append(part.weak)
            at += 1
        else:
            return b""
    return bytes([parts is result, *codes]) if at == len(values) else b""


class Exit(Join):
    """The end of the call. Each path returns for itself, so their results need not be alike."""

    def __init__(self) -> None:
        super().__init__("return", Variables())
        self.is_next = False  # the function that is about to begin is the outermost

    def arrive(self, value: Any = None) -> None:
        passed = passing.Passed(value)
        form = _plain_format(value, passed.values)
        self.recorder.add(Return(None if value is None else passed.build, passed.operands(), form))


def checkpoint() -> Callable[[], None]:
    """Gives a function that undoes all that has been recorded since."""
    recorder, stores = current().staged(), current().stores
    size, mark, contents = len(recorder.block), recorder.mark(), dict(stores.contents)
    arrivals = [(join, len(join.arrivals), join.since) for join in recorder.joins]
    inlined = dict(recorder.inlined)

    def rewind() -> None:
        del recorder.block[size:]
        recorder.forget(mark)
        for join, count, since in arrivals:
            join.arrivals, join.since = join.arrivals[:count], since
        stores.contents, recorder.inlined = dict(contents), dict(inlined)

    return rewind


def end_path(ending: BaseException) -> None:
    """Records how the path at hand ends. Raises a refusal again."""
    recorder = current().staged()
    if isinstance(ending, Jumped):
        target = next(join for join in reversed(recorder.joins) if join.kind == ending.kind)
        managers.leave_for(recorder.joins.index(target))
        target.arrive(ending.value)
    elif isinstance(ending, Exception):
        if is_refusal(error := raising.as_in_python(ending)) or not raising.is_eager(error):
            raise error
        outside.fail(error.with_traceback(None))


def record(block: Draft, body: Callable[[], Any]) -> None:
    with current().staged().inside(block):
        try:
            body()
        except (Jumped, Unreachable, Exception) as ending:
            end_path(ending)


def region(block: Draft, body: Callable[[], Any]) -> None:
    """Records code that the function may not reach, or may reach many times."""
    with current().effects.barrier(True):
        record(block, body)
