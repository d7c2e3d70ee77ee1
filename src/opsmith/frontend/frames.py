"""Reads the running code: whose it is, and whether it is in a `try`."""

import dis
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from opsmith.ir.graph import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A message points at the line that called them. This decides nothing else.
_LIBRARIES = (sys.stdlib_module_names - {"builtins"}).union(
    "numpy scipy pandas xarray opsmith torch paddle typer click".split()
)
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
TRACED: set[CodeType] = set()  # of ours, which is traced as a user's code is


class TracedScope(dict[str, Any]):
    """The globals of a function whose bytecode calls our hooks."""


def on_behalf(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that a hook makes for the body. What it raises, the body would have raised."""
    return function(*args, **kwargs)


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_ours(function: Any) -> bool:
    """Whether it is opsmith's own code, which works on traced values as it is."""
    function = function.func if type(function) is partial else function
    if type(function) is not FunctionType or is_traced_function(function):
        return False
    return is_our_code(function.__code__) and function.__code__ not in TRACED


def is_traced(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, TracedScope)


def is_traced_function(function: FunctionType) -> bool:
    return isinstance(function.__globals__, TracedScope)


def is_bodys(frame: FrameType) -> bool:
    """Whether it is a body, and not our own code, that uses a traced value from this frame."""
    return frame.f_code is on_behalf.__code__ or is_traced(frame)


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_location() -> Location | None:
    """The innermost line that is the user's."""
    frame = next(filter(is_users, outwards(sys._getframe(1))), None)
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def from_this_line(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls it from a frame like the body's present one, where logging and warnings look."""
    traced = [x for x in outwards(sys._getframe(1)) if is_traced(x)]
    if not traced:
        return function
    frame, scope = traced[0], traced[0].f_globals
    names = (x.f_code.co_name for x in traced if not x.f_code.co_name.startswith("_opsmith"))
    place = frame.f_code.co_filename, next(names, frame.f_code.co_name), frame.f_lineno
    return FromLine(function, getattr(scope, "original", scope), *place)


@dataclass
class FromLine:
    function: Any
    scope: dict[str, Any]
    file: str
    name: str
    line: int

    def __post_init__(self) -> None:
        names: dict[str, Any] = dict.fromkeys(("co_name", "co_qualname"), self.name)
        code = _RELAY.replace(co_filename=self.file, co_firstlineno=self.line, **names)
        self._relay, self.__name__ = FunctionType(code, self.scope), self.function.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._relay(self.function, args, kwargs)


def name_of(thing: Any) -> str | None:
    """The variable by which a traced function knows it."""
    for frame in filter(is_traced, outwards(sys._getframe(1))):
        for name, own in frame.f_locals.items():
            if own is thing and name.isidentifier() and not name.startswith("_opsmith"):
                return name
    return None


def tracebacks(error: BaseException) -> Iterator[TracebackType]:
    """Outermost first."""
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def place_of_error(error: BaseException) -> str:
    """The user's innermost line, to start a message with."""
    lines = [x for x in tracebacks(error) if is_users(x.tb_frame)]
    return f"{lines[-1].tb_frame.f_code.co_filename}:{lines[-1].tb_lineno}: " if lines else ""


def is_raised_by_user(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` of traced code threw it."""
    *_, last = tracebacks(error)
    opcode = last.tb_frame.f_code.co_code[last.tb_lasti]
    return is_traced(last.tb_frame) and dis.opname[opcode] in ("RAISE_VARARGS", "RERAISE")


def is_raised_by_python(error: BaseException) -> bool:
    """Whether Python or a library threw it for the body, with none of our code between."""
    ours = [
        x.tb_frame
        for x in tracebacks(error)
        if is_our_code(x.tb_frame.f_code) or is_traced(x.tb_frame)
    ]
    return bool(ours) and is_bodys(ours[-1])


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "NOP")]


@lru_cache(maxsize=4096)
def _is_handled(code: CodeType, offset: int) -> bool:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((e for e in entries if e.start <= offset < e.end), None):
        first, second, *_ = [x.opname for x in instructions(code) if x.offset >= entry.target] * 2
        if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
            return True
        offset = entry.target
    return False


def handlers(root: FrameType | None) -> list[FrameType]:
    """The traced frames inside `root` that are in a `try`."""
    found = []
    for frame in outwards(sys._getframe(1)) if root else ():
        if frame is root:
            break
        if (
            is_traced(frame)
            and frame.f_code.co_exceptiontable
            and _is_handled(frame.f_code, frame.f_lasti)
        ):
            found.append(frame)
    return found
