"""Seeded programs that write, view and loop, each called at several sizes and layouts.

They compute with small integers, so that every order of sums gives the same bits.
"""

import random

import numpy as np
import pytest
from programs import defined, eagerly, interpreted_jit
from support import seeds

import opsmith as ops
from opsmith.errors import builtin_kind, is_refusal


class Writer:
    """`x` and `y` are vectors of one length, `a` is a square matrix of it, and `n` is an int."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = []  # that are indices
        self.loops = 0

    def pick(self, *choices):
        """`$name` stands for what that method writes."""
        text = self.rng.choice(choices)
        while "$" in text:
            before, _, rest = text.partition("$")
            name = next(
                x
                for x in ("index", "part", "vector", "whole", "number", "test")
                if rest.startswith(x)
            )
            text = before + getattr(self, name)() + rest[len(name) :]
        return text

    def index(self):
        own = [
            form.format(x)
            for x in self.counters
            for form in ("{}", "{}", "{} - 1", "-{}", "{} // 2")
        ]
        return self.pick("0", "-1", "int(s) % len(x)", "len(x) // 2", *own, *own)

    def whole(self):
        return self.pick(
            *"xyuvxyuv", "x[::-1]", "u[::-1]", "a[$index]", "a[:, $index]", "a.T[$index]"
        )

    def parts(self):
        """Two slices of one length."""
        k = self.pick("n", "1", "2", *self.counters, *self.counters)
        same = (f"[:{k}]", f"[{k}:]", "[::2]", "[:]", f"[{k}::-1]", f"[1:{k}]", f"[-{k}:]")
        shifted = [("[1:]", "[:-1]"), ("[:-1]", "[1:]"), ("[2:]", "[:-2][::-1]")]
        return self.rng.choice([*((x, x) for x in same), *shifted, *shifted])

    def vector(self, part=""):
        first, second = self.whole() + part, self.whole() + part
        return self.pick(
            first,
            f"{first} + $number",
            f"({first} * {second} + 1) % 7",
            f"np.where({first} > 2, {second}, -1)",
            f"np.cumsum({first}) % 5",
            f"np.maximum({first}, {second}) - 1",
            f"(a @ $whole){part} % 5",
        )

    def number(self):
        part = self.parts()[0]
        return self.pick(
            *("s", "t", "n", "2", *self.counters),
            *("$whole[$index]", "$whole[$index]", "a[$index, $index]"),
            f"$whole{part}.sum() % 9",
            f"$whole{part} @ $whole{part} % 7",
            "($whole > 1).sum()",
        )

    def test(self):
        return self.pick(
            "$number > 2", "$number % 2 == 0", "s < t or $number > 3", "0 < $number < 4"
        )

    def simple(self):
        target, source = self.parts()
        return self.pick(
            f"$whole{target} = apart({self.vector(source)})",
            f"$whole{target} = apart({self.vector(source)})",
            f"$whole{target} {self.pick('+', '-')}= {self.vector(source)}",
            *("$whole[$index] = $number", "a[$index, $index] += $number % 3"),
            *("u = $vector", "v = $whole", "u, v = v, u", "v = u.copy()", "x, u = u, x"),
            *("s = (s + $number) % 11", "t = $number + 0 * x[0]", "s, t = t, s"),
            *("$whole[$whole > 3] = $number", "a[...] = a.T % 6", "a[1:] -= a[:-1] % 3"),
            *("np.add.at($whole, $whole % len(x), 1)", "np.subtract($whole, 1, out=$whole)"),
            "t = $whole[$whole > 1].sum() % 9",
        )

    def block(self, depth, is_loop=False):
        self.loops += is_loop
        lines = [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth)]
        self.loops -= is_loop
        return ["    " + line for line in lines]

    def statement(self, depth):
        chance, name = self.rng.random() + (depth == 0), f"i{depth}"
        if chance < 0.25:
            inner = [f"range({x})" for x in self.counters] + [
                f"range({x} + 1, len(x))" for x in self.counters
            ]
            over = self.pick(
                "range(len(x))",
                "range(1, len(x), 2)",
                "range(len(x) - 1, 0, -1)",
                "ops.prange(len(x))",
                "range(n)",
                *inner,
            )
            self.counters.append(name)
            body = self.block(depth - 1, True)
            self.counters.pop()
            return [f"for {name} in {over}:", *body]
        if chance < 0.3:
            head = [f"{name} = 0", f"while {name} < n and ({self.test()}):", f"    {name} += 1"]
            return head + self.block(depth - 1, True)
        if chance < 0.42:
            other = ["else:", *self.block(depth - 1)] * (self.rng.random() < 0.4)
            return [f"if {self.test()}:", *self.block(depth - 1), *other]
        if chance < 0.48:
            jumps = ["break", "continue"] * 2 * bool(self.loops)
            return [f"if {self.test()}:", "    " + self.pick("return u, v, s, t", *jumps)]
        return [self.simple()]

    def text(self):
        start = ["u, v, s, t = x + 1, y, x[0], y[-1]"]
        body = [line for _ in range(3) for line in self.statement(3)]
        return "\n    ".join(["def f(x, y, a, n):", *start, *body, "return u, v, s, t"])


def arguments(seed, size, layout):
    """The memory, and the call."""
    rng = np.random.default_rng(seed)
    memory = rng.integers(0, 6, (size + 2, 2 * size))
    x, y, a = memory[-1, :size], memory[-2, :size], memory[:size, :size]
    if layout == "dense":
        return (own := [x.copy(), y.copy(), a.copy()]), (*own, min(size, seed % 5))
    if layout == "overlapping":
        x, y = memory[:size, 1], memory[0, 1 : size + 1]
    return [memory], (x, y, a.T if layout == "transposed" else a, seed % 4)


CALLS = [(5, "dense"), (11, "dense"), (2, "dense"), (6, "overlapping"), (6, "transposed")]


def outcome(function, *how):
    memory, args = arguments(*how)
    try:
        result = [np.asarray(x).tolist() for x in eagerly(function, *args)]
    except Exception as error:
        if is_refusal(error):
            return None
        result = (
            "a size or an index"
            if isinstance(error, IndexError | ValueError)
            else builtin_kind(error)
        )
    return result, [x.tolist() for x in memory]


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("seed", seeds(14))
def test_drawn_programs(seed):
    # NumPy means to copy a source that overlaps, but misses a row that crosses a column.
    function = defined(text := Writer(seed).text(), apart=np.copy)
    jitted = ops.jit(defined(text, apart=np.asarray))
    for how in enumerate([*CALLS[:3], CALLS[3 + seed % 2]], seed):
        eager, interpreted, compiled = (
            outcome(x, how[0], *how[1]) for x in (function, interpreted_jit(jitted), jitted)
        )
        assert interpreted == eager, f"the trace is wrong:\n{text}"
        assert compiled == interpreted, f"the compiled code is wrong:\n{text}"


@pytest.mark.parametrize("seed", seeds(24))
def test_more_of_them_in_the_interpreter(seed):
    function = defined(text := Writer(10**6 + seed).text(), apart=np.copy)
    interpreted = interpreted_jit(ops.jit(defined(text, apart=np.asarray)))
    for how in (CALLS[seed % 3], CALLS[3 + seed % 2]):
        assert outcome(interpreted, seed, *how) == outcome(function, seed, *how), text
