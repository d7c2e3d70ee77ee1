"""Programs that write and loop, under `ops.jit`, NumPy and Numba: `programs.py [NAME...]`.

Numba gets each program as it is, and with `parallel=True`, where `prange` is its own. Each first
call is timed in a new process with an empty cache, after a trivial function has been compiled.
"""

import copy
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from fairness import restart_keeping_memory

import opsmith as ops
from opsmith import prange

RNG = np.random.default_rng(0)
PROGRAMS: dict[str, tuple[Any, tuple[Any, ...], bool]] = {}


def program(*args: Any, is_scalar: bool = False) -> Callable[[Any], Any]:
    """NumPy is not timed on a scalar one, which would take it seconds."""
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, args, is_scalar))


@program(RNG.random((200, 200)), RNG.random((200, 200)), 40)
def wave(now: Any, before: Any, steps: int) -> Any:
    for _ in range(steps):
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        before[1:-1, 1:-1] = 1.2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * around
        now, before = before, now
    return now


@program(RNG.random((300, 300)) + 300 * np.eye(300), RNG.random(300), np.zeros(300))
def gauss_seidel(a: Any, b: Any, x: Any) -> Any:
    sweeps = 0
    while np.abs(a @ x - b).max() > 1e-12:
        for i in range(len(b)):
            x[i] = (b[i] - a[i, :i] @ x[:i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
        sweeps += 1
    return sweeps


@program(RNG.random((150, 150)) + 150 * np.eye(150))
def eliminate(a: Any) -> None:
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@program(RNG.integers(0, 4, 1000), RNG.integers(0, 4, 1000), is_scalar=True)
def edit_distance(a: Any, b: Any) -> Any:
    row = np.arange(len(b) + 1)
    for i in range(len(a)):
        diagonal, row[0] = row[0], i + 1
        for j in range(len(b)):
            replaced = diagonal + (a[i] != b[j])
            diagonal = row[j + 1]
            row[j + 1] = min(replaced, diagonal + 1, row[j] + 1)
    return row[-1]


@program(RNG.random((1000, 3)), is_scalar=True)
def potential(points: Any) -> Any:
    total = 0.0
    for i in prange(len(points)):
        for j in range(len(points)):
            square = 0.01
            for k in range(3):
                square += (points[i, k] - points[j, k]) ** 2
            total += 1 / math.sqrt(square)
    return total


@program(RNG.normal(size=(20, 20_000)))
def clip_outliers(rows: Any) -> None:
    for row in rows:
        far = np.abs(row - row.mean()) > 2 * row.std()
        row[far] = row[~far].mean()


KEYS, VALUES = RNG.integers(0, 1000, 2_000_000), RNG.random(2_000_000)


@program(KEYS, VALUES, is_scalar=True)
def group_sums(keys: Any, values: Any) -> Any:
    sums = np.zeros(1000)
    for i in range(len(keys)):
        sums[keys[i]] += values[i]
    return sums


@program(VALUES, is_scalar=True)
def entropy(p: Any) -> Any:
    total = 0.0
    for i in range(len(p)):
        if p[i] > 0.5:
            total -= p[i] * np.log(p[i])
    return total


@program(RNG.random((400, 400)), RNG.random((5, 5)), is_scalar=True)
def blur(image: Any, taps: Any) -> Any:
    (rows, cols), (high, wide) = image.shape, taps.shape
    out = np.zeros((rows, cols))
    for i in prange(rows):
        for j in range(cols):
            for u in range(high):
                for v in range(wide):
                    y, x = i + u - high // 2, j + v - wide // 2
                    if 0 <= y < rows and 0 <= x < cols:
                        out[i, j] += taps[u, v] * image[y, x]
    return out


@program(VALUES, is_scalar=True)
def count_above(x: Any) -> Any:
    count = 0
    for i in range(len(x)):
        if x[i] > 0.5:
            count += 1
    return count


def added_at(keys: Any, values: Any) -> Any:
    sums = np.zeros(1000)
    np.add.at(sums, keys, values)
    return sums


def escape_time(c: Any) -> Any:
    z = 0j
    for i in range(200):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return i
    return 200


def contenders(name: str) -> tuple[tuple[Any, ...], dict[str, Callable[[], Any]]]:
    """The arguments, and what makes each contender."""
    if name == "escape_time":
        grid = np.linspace(-2, 0.5, 600) + 1j * np.linspace(-1.25, 1.25, 600)[:, None]
        return (grid,), {
            "opsmith": lambda: ops.ufunc(escape_time),
            "numba": lambda: numba.vectorize(["i8(c16)"])(escape_time),
            "parallel": lambda: numba.vectorize(["i8(c16)"], target="parallel")(escape_time),
        }
    function, args, is_scalar = PROGRAMS["group_sums" if name == "added_at" else name]
    theirs = FunctionType(function.__code__, globals() | {"prange": numba.prange})
    own = added_at if name == "added_at" else function
    return args, {
        "opsmith": lambda: ops.jit(own),
        "numba": lambda: numba.njit(theirs),
        "parallel": lambda: numba.njit(theirs, parallel=True, fastmath=True),
        **({} if is_scalar and own is function else {"numpy": lambda: own}),
    }


def timed(function: Any, args: tuple[Any, ...]) -> tuple[float, list[Any]]:
    own, start = copy.deepcopy(args), time.perf_counter()
    result = function(*own)
    return time.perf_counter() - start, [result or 0 if np.ndim(result) == 0 else result, *own]


def first_call(name: str, contender: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--first", name, contender]
        return float(
            subprocess.check_output(command, env={**os.environ, "OPSMITH_CACHE_DIR": cache})
        )


def race(name: str) -> float:
    args, makers = contenders(name)
    functions = {key: make() for key, make in makers.items()}
    wanted, best = timed(functions["numba"], args)[1], {}
    for key, function in [*functions.items()] * 3:
        if all(map(np.allclose, timed(function, args)[1], wanted)):
            time.sleep(0.2)  # for the last contender's threads to stop spinning
            best[key] = min(best.get(key, math.inf), *(timed(function, args)[0] for _ in range(9)))
    own, peer = best.pop("opsmith"), min(best, key=best.__getitem__)
    first = first_call(name, "opsmith") / first_call(name, "numba")
    print(f"| {name} | {best[peer] / own:.2f}x | {peer} | {first:.2f}x |", flush=True)
    return best[peer] / own


def nothing(x: Any) -> Any:
    return x


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    if words[:1] == ["--first"]:
        (ops.jit if words[2] == "opsmith" else numba.njit)(nothing)(VALUES)
        (args, makers), start = contenders(words[1]), time.perf_counter()
        makers[words[2]]()(*args)
        return print(time.perf_counter() - start)
    print("| program | speed | fastest peer | first call's time, to Numba's |\n|---|---|---|---|")
    ratios = list(map(race, words or [*PROGRAMS, "added_at", "escape_time"]))
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    restart_keeping_memory()
    main(sys.argv[1:])
