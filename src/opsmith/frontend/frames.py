"""Reads the running code: whose it is, and what it is doing with a traced value."""

import dis
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, TracebackType
from typing import Any

from opsmith.ir.graph import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Their Python code runs as it is, and a message never points into it.
LIBRARIES = frozenset(
    "numpy scipy opsmith torch paddle copy functools typing abc contextlib runpy typer click "
    "random threading concurrent".split()
)
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def location_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno)


def user_location() -> Location | None:
    """The innermost line that is the user's."""
    return next(map(location_of, filter(is_users, outwards(sys._getframe(1)))), None)


def tracebacks(error: BaseException) -> Iterator[TracebackType]:
    """Outermost first."""
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def place_of_error(error: Exception) -> str:
    """The user's innermost line, to start a message with."""
    lines = [x for x in tracebacks(error) if is_users(x.tb_frame)]
    return f"{lines[-1].tb_frame.f_code.co_filename}:{lines[-1].tb_lineno}: " if lines else ""


def is_raised_by_user(error: Exception) -> bool:
    """Whether their own `raise` or `assert` threw it."""
    *_, last = tracebacks(error)
    opcode = last.tb_frame.f_code.co_code[last.tb_lasti]
    return is_users(last.tb_frame) and dis.opname[opcode] in ("RAISE_VARARGS", "RERAISE")


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "NOP")]


def _start(instruction: dis.Instruction) -> Any:
    return instruction.positions and (instruction.positions[0], instruction.positions[2])


@lru_cache(maxsize=4096)
def _expression(code: CodeType, offset: int) -> tuple[list[dis.Instruction], int]:
    """The instructions that start where this one does in the source, and its place among them.
    In `f(x).y` they are the load of `f`, the call, and the load of `y`."""
    own = [x for x in instructions(code) if x.offset <= offset][-1]
    found = [x for x in instructions(code) if _start(x) == _start(own)]
    found = [x for x in found if x is own or x.opname not in ("PUSH_NULL", "PRECALL", "KW_NAMES")]
    return found, found.index(own)


def next_use(frame: FrameType) -> dis.Instruction | None:
    """What takes the value that is being loaded as its left operand."""
    found, place = _expression(frame.f_code, frame.f_lasti)
    return next(iter(found[place + 1 :]), None)


def is_called(frame: FrameType) -> bool:
    """Whether the attribute that is being loaded is then called."""
    found, place = _expression(frame.f_code, frame.f_lasti)
    return found[place].opname == "LOAD_METHOD" or getattr(next_use(frame), "opname", "") in _CALLS


def is_in_raise(frame: FrameType) -> bool:
    """Whether the code at hand goes on to raise, before it stores or decides anything."""
    later = (x.opname for x in instructions(frame.f_code) if x.offset > frame.f_lasti)
    ends = (x for x in later if x.startswith(("RAISE", "STORE", "RETURN", "POP_")))
    return next(ends, "").startswith("RAISE")


def is_compared_by_identity(frame: FrameType) -> bool:
    """Whether what is being loaded is an operand of `is`."""
    after = next((x for x in instructions(frame.f_code) if x.offset > frame.f_lasti), None)
    return any(x and x.opname == "IS_OP" for x in (after, next_use(frame)))


def is_testing_class(frame: FrameType) -> bool:
    """Whether Python code asks for `__class__`. C code that asks would go on to cast the object."""
    found, place = _expression(frame.f_code, frame.f_lasti)
    own, callee = found[place], found[place - 1]
    if own.opname in ("PRECALL", *_CALLS):
        return callee.argval in ("isinstance", "_abc_instancecheck")
    return own.opname == "MATCH_CLASS" or own.argval == "__class__"


@lru_cache(maxsize=4096)
def _is_handled(code: CodeType, offset: int) -> bool:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((e for e in entries if e.start <= offset < e.end), None):
        first, second, *_ = [x.opname for x in instructions(code) if x.offset >= entry.target] * 2
        is_with = second == "WITH_EXCEPT_START"
        if first == "PUSH_EXC_INFO" and (not is_with or "suppress" in code.co_names):
            return True
        offset = entry.target
    return False


def handlers(root: FrameType | None) -> list[FrameType]:
    """The user's frames inside `root` that are in a `try`."""
    found = []
    for frame in outwards(sys._getframe(1)) if root else ():
        if frame is root:
            break
        if is_users(frame) and _is_handled(frame.f_code, frame.f_lasti):
            found.append(frame)
    return found
