"""Writes a microcontroller's GEMM microkernels for bytes, in Thumb assembly.

One takes A in r0, the micro-panels in r1 and the int32 sums in r2, and multiplies up to MR rows by
every panel. It needs every register, and so a compiler would spill in its loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from opsmith.passes.byte_panels import Core

Code = Iterator[str]
_MOST_OFFSET = 1020  # of `strd`


def _add(to: str, base: str, number: int) -> Code:
    """An immediate has twelve low bits, or eight anywhere."""
    name, size = "add" if number >= 0 else "sub", abs(number)
    for part in filter(None, (size & 0xFFF, size & 0xFF000, size & 0xFF00000)):
        yield f"{name}{'w' * (part <= 0xFFF)} {to}, {base}, #{part}"
        base = to
    if base != to:
        yield f"mov {to}, {base}"


@dataclass(frozen=True)
class Microkernel:
    core: Core
    rows: int
    nr: int
    steps: int
    panels: int
    a_stride: int  # in bytes, where the rows are not interleaved

    @property
    def loops(self) -> bool:
        return self.steps > self.core.straight

    @property
    def weight_bytes(self) -> int:
        return self.panels * self.steps * self.nr * self.core.kr

    def acc(self, row: int, column: int) -> str:
        raise NotImplementedError

    def step(self, index: int, starts: bool) -> Code:
        """One that `starts` the sums sets the accumulators."""
        raise NotImplementedError

    def over_k(self, enter: list[str], repeat: list[str]) -> Code:
        """The steps that fill no trip of the loop come first."""
        head = self.steps % self.core.unroll if self.loops else self.steps
        for index in range(head):
            yield from self.step(index, index == 0)
        if not head:
            yield from (
                f"mov {self.acc(i, j)}, #0" for i in range(self.rows) for j in range(self.nr)
            )
        if self.loops:
            yield from (*enter, "2:")
            for index in range(self.core.unroll):
                yield from self.step(index, False)
            yield from repeat

    def store(self, c: str) -> Code:
        """Leaves `c` at the next panel's sums."""
        stride, at = 4 * self.nr * self.panels, 0
        pairs = [(i, j) for i in range(self.rows) for j in range(0, self.nr, 2)]
        for i, j in pairs[1:]:
            if (offset := i * stride + 4 * j) - at > _MOST_OFFSET:
                yield from _add(c, c, offset - at)
                at = offset
            yield f"strd {self.acc(i, j)}, {self.acc(i, j + 1)}, [{c}, #{offset - at}]"
        yield from _add(c, c, -at)
        yield f"strd {self.acc(0, 0)}, {self.acc(0, 1)}, [{c}], #{4 * self.nr}"

    def code(self) -> Code:
        raise NotImplementedError


class _Dsp(Microkernel):
    """`smlad` adds two products of int16. A is packed as those, and `sxtb16` widens the weights.
    The stack holds the address of the sums, and the ends of A and of the weights."""

    def acc(self, row: int, column: int) -> str:
        return f"r{2 + row * self.nr + column}"

    def step(self, index: int, starts: bool) -> Code:
        for j in range(0, self.nr, 2):
            yield "ldrd r8, r10, [r1], #8"
            for even, odd in ((8, 9), (10, 11)):
                yield from (f"sxtb16 r{odd}, r{even}, ror #8", f"sxtb16 r{even}, r{even}")
            for i in range(self.rows):
                if j == 0:
                    yield "ldrd r12, lr, [r0], #8"
                for acc, even, odd in ((self.acc(i, j), 8, 9), (self.acc(i, j + 1), 10, 11)):
                    yield (
                        f"smuad {acc}, r12, r{even}"
                        if starts
                        else f"smlad {acc}, r12, r{even}, {acc}"
                    )
                    yield f"smlad {acc}, lr, r{odd}, {acc}"

    def code(self) -> Code:
        assert self.rows == 1 or self.nr == 2
        a_bytes = 8 * self.rows * self.steps
        yield "push {r4-r11, lr}"
        yield from (*_add("r3", "r1", self.weight_bytes), *_add("r4", "r0", a_bytes))
        yield from ("push {r2-r4}", "1:")
        yield from self.over_k([], ["ldr r12, [sp, #8]", "cmp r0, r12", "bne 2b"])
        yield from ("ldrd r12, lr, [sp]", *self.store("r12"), "str r12, [sp]")
        yield from (*_add("r0", "r0", -a_bytes), "cmp r1, lr", "bne 1b")
        yield from ("add sp, #12", "pop {r4-r11, pc}")


class _Helium(Microkernel):
    """`vmladava` adds sixteen products to an even register. The odd ones hold the addresses."""

    @property
    def kept(self) -> int:
        """The first steps, whose A stays in registers. q0 is for the weights."""
        room = 7 // self.rows
        return 0 if self._advances else self.steps if self.steps <= room else room - 1

    def acc(self, row: int, column: int) -> str:
        return f"r{2 * (row * self.nr + column)}"

    def _vector(self, row: int, index: int) -> str:
        return f"q{1 + row + self.rows * min(index, self.kept)}"

    def _load(self, row: int, index: int) -> str:
        start = f"vldrb.8 {self._vector(row, index)}, [r{3 + 2 * row}"
        return f"{start}], #16" if self._advances else f"{start}, #{16 * index}]"

    @property
    def _advances(self) -> bool:
        return self.steps > 8  # an offset has seven bits

    def step(self, index: int, starts: bool) -> Code:
        for j in range(self.nr):
            yield "vldrb.8 q0, [r1], #16"
            for i in range(self.rows):
                if j == 0 and index >= self.kept:
                    yield self._load(i, index)
                name = "vmladav" if starts else "vmladava"
                yield f"{name}.s8 {self.acc(i, j)}, {self._vector(i, index)}, q0"

    def code(self) -> Code:
        rows, saves = range(self.rows), self.rows * min(self.kept + 1, self.steps) > 3
        yield from ("push {r4-r11, lr}", *["vpush {d8-d15}"] * saves, "mov r9, r2")
        for i in rows:
            yield from _add(f"r{3 + 2 * i}", "r0", i * self.a_stride)
        yield from _add("r11", "r1", self.weight_bytes)
        yield from (self._load(i, k) for i in rows for k in range(self.kept))
        yield from (*[f"movw lr, #{self.panels}"] * (not self.loops), "1:")
        yield from self.over_k([f"movw lr, #{self.steps // self.core.unroll}"], ["le lr, 2b"])
        yield from self.store("r9")
        for i in rows if self._advances else ():
            yield from _add(f"r{3 + 2 * i}", f"r{3 + 2 * i}", -16 * self.steps)
        yield from ("cmp r1, r11", "bne 1b") if self.loops else ("le lr, 1b",)
        yield from (*["vpop {d8-d15}"] * saves, "pop {r4-r11, pc}")


MICROKERNELS: dict[str, type[Microkernel]] = {"dsp": _Dsp, "helium": _Helium}
