"""Takes a code object apart into instructions, and assembles one from changed instructions."""

import dis
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

_EXTENDED_ARG = dis.opmap["EXTENDED_ARG"]
_NO_COLUMNS, _NO_LINE = 13, 15  # forms of an entry in CPython's table of locations


class Instruction(NamedTuple):
    name: str
    arg: int = 0
    caches: int = 0  # the words after it that the interpreter keeps for itself
    target: int | None = None  # of a jump: an offset in the original code


@dataclass
class Original:
    """An instruction of the original code, and those that take its place."""

    offset: int  # in words, of its first EXTENDED_ARG
    line: int | None
    instruction: Instruction
    replacement: Sequence[Instruction] = ()


def decode(code: CodeType) -> list[Original]:
    raw, lines = code.co_code, [position[0] for position in code.co_positions()]
    opcodes, found = raw[::2] + b"\xff", []
    start = at = arg = 0
    while at < len(opcodes) - 1:
        opcode, arg, end = opcodes[at], arg << 8 | raw[2 * at + 1], at + 1
        if opcode != _EXTENDED_ARG:
            while opcodes[end] == 0:
                end += 1
            name = dis.opname[opcode]
            target = end + (-arg if "BACKWARD" in name or name == "END_ASYNC_FOR" else arg)
            own = Instruction(name, arg, end - at - 1, target if opcode in dis.hasjrel else None)
            found.append(Original(start, lines[at], own))
            start, arg = end, 0
        at = end
    return found


def exception_entries(code: CodeType) -> list[Any]:
    """Their offsets are in bytes."""
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined, no-any-return]


def _words(arg: int) -> int:
    return max(1, (arg.bit_length() + 7) // 8)


def _digits(number: int) -> list[int]:
    """In base 64, the least first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _continued(digits: list[int]) -> list[int]:
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]


def _locations(line: int, spans: Iterator[tuple[int | None, int]]) -> Iterator[int]:
    """`spans` has each line with its count of words."""
    for own, count in spans:
        for length in (min(8, count - done) for done in range(0, count, 8)):
            yield 128 | (_NO_LINE if own is None else _NO_COLUMNS) << 3 | length - 1
            if own is not None:
                yield from _continued(_digits(abs(own - line) << 1 | (own < line)))
                line = own


def _exception_table(code: CodeType, offsets: dict[int, int]) -> Iterator[int]:
    for entry in exception_entries(code):
        start, end, target = (offsets[x // 2] for x in (entry.start, entry.end, entry.target))
        fields = start, end - start, target, entry.depth << 1 | entry.lasti
        first, *rest = (byte for field in fields for byte in _continued(_digits(field)[::-1]))
        yield from (first | 128, *rest)


def assemble(code: CodeType, originals: Sequence[Original], **changes: Any) -> CodeType:
    instructions = [x for original in originals for x in original.replacement]
    counts = [len(original.replacement) for original in originals]
    firsts = list(itertools.accumulate(counts, initial=0))
    args = [x.arg if x.target is None else 0 for x in instructions]
    jumps = [(k, x.target) for k, x in enumerate(instructions) if x.target is not None]
    old_offsets = [*(original.offset for original in originals), len(code.co_code) // 2]
    lengths: list[int] = []
    # A jump that grows needs an EXTENDED_ARG, which may make another grow.
    while lengths != (lengths := [_words(a) + x.caches for a, x in zip(args, instructions)]):  # noqa: B905
        starts = list(itertools.accumulate(lengths, initial=0))
        offsets = {old: starts[first] for old, first in zip(old_offsets, firsts, strict=True)}
        for k, target in jumps:
            args[k] = abs(offsets[target] - starts[k + 1])
    raw = bytearray()
    for x, arg in zip(instructions, args, strict=True):
        *high, low = arg.to_bytes(_words(arg))
        for byte in high:
            raw += bytes((_EXTENDED_ARG, byte))
        raw += bytes((dis.opmap[x.name], low)) + bytes(2 * x.caches)
    spans = ((x.line, starts[firsts[k + 1]] - starts[firsts[k]]) for k, x in enumerate(originals))
    return code.replace(
        co_code=bytes(raw),
        co_linetable=bytes(_locations(code.co_firstlineno, spans)),
        co_exceptiontable=bytes(_exception_table(code, offsets)),
        **changes,
    )
