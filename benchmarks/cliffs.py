"""Searches for operations that are slower than NumPy's or PyTorch's, and prints the worst first.

Each library has its own process on the same cores, and they take turns. Every result is checked.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from cliff_cases import Case, drawn
from floors import Floor
from run import AVX2, environment

LIBRARIES = ("numpy", "torch", "opsmith")
# Of the largest element. A result is checked against NumPy's or PyTorch's in double precision.
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "complex64": 1e-5, "float64": 1e-11}


def at(ufunc: Any, a: Any, b: Any, c: Any) -> Any:
    result = a.copy()
    ufunc.at(result, b, c)
    return result


def function(formula: str, count: int, **names: Any) -> Any:
    names = {"np": np, "add": np.add, "maximum": np.maximum, "at": at, **names}
    return eval(f"lambda {', '.join('abc'[:count])}: {formula}", names)


@cache
def compiled(kind: str, formula: str, count: int) -> Any:
    import opsmith as ops
    from opsmith.backends.cpu import targets

    if "BENCHMARK_AVX2" in os.environ:
        targets.runnable = lambda: targets.X86[:2]
    if kind == "method":
        return function(formula, count, add=ops.add, maximum=ops.maximum)
    return ops.compile(function(formula, count, aten=ops.aten), name="case")


def prepared(library: str, case: Case, arrays: list[np.ndarray]) -> Callable[[], Any] | None:
    """None if the library cannot run the case."""
    if library == "opsmith":
        return partial(compiled(case.kind, case.formula, len(arrays)), *arrays)
    if library == "numpy":
        return (
            None
            if "aten" in case.formula
            else partial(function(case.formula, len(arrays)), *arrays)
        )
    import torch

    if not case.in_torch or any(min(a.strides) < 0 for a in arrays):
        return None
    body = function(case.in_torch, len(arrays), torch=torch, aten=torch)
    return partial(body, *map(torch.from_numpy, arrays))


def check(case: Case, arrays: list[np.ndarray], result: Any, wanted: np.ndarray) -> None:
    if "argsort" in case.formula:  # equal elements may come in any order
        axis = int(case.formula[-2])
        result, wanted = (np.take_along_axis(arrays[0], x, axis) for x in (result, wanted))
    if wanted.dtype.kind in "fc":
        error = TOLERANCES[case.arrays[0].dtype] * np.abs(wanted).max()
        assert result.shape == wanted.shape, case
        assert (
            (np.abs(result - wanted) <= error) | (result == wanted.astype(result.dtype))
        ).all(), case
    else:  # a ufunc's methods do not widen integers
        wanted = wanted.astype(result.dtype) if case.kind == "method" else wanted
        assert np.array_equal(result, wanted), case


def seconds(call: Callable[[], Any]) -> float:
    """The least of several runs. Each has enough calls to take a millisecond."""
    times: list[float] = []
    count, began = 1, time.perf_counter()
    while len(times) < 2 or time.perf_counter() - began < 0.01:
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) / count)
        count = max(1, int(1e-3 / times[-1]))
    return min(times)


def serve(library: str, seed: int, answer: Path, threads: int) -> None:
    """Answers each case's number with its seconds, and the floor's if they are asked for."""
    np.seterr(over="ignore")
    held = None
    for line in sys.stdin:
        index, wants_floor = json.loads(line)
        if index != held:
            held, case, rng = index, drawn(seed, index), np.random.default_rng(index)
            arrays = [array.make(rng) for array in case.arrays]
            call = prepared(library, case, arrays)
            if library == "opsmith" and call:
                check(case, arrays, result := np.asarray(call()), np.load(answer))
            elif library == ("torch" if "aten" in case.formula else "numpy"):
                wide = [
                    a.astype(np.result_type(a, float)) if a.dtype.kind in "fc" else a
                    for a in arrays
                ]
                np.save(answer, np.asarray((prepared(library, case, wide) or sys.exit())()))
        if wants_floor:
            read, lanes = sum(a.nbytes for a in arrays), case.products * arrays[0].itemsize
            print(Floor(read, result.nbytes, lanes, threads).seconds(seconds), flush=True)
        else:
            print(seconds(call) if call else "inf", flush=True)


def search(seed: int, indices: list[int], threads: int, answer: Path, shown: int) -> None:
    cores = sorted(os.sched_getaffinity(0))[:threads]
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "serve", library, str(seed), answer, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(library, threads),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        for library in LIBRARIES
    ]

    def ask(worker: Any, index: int, floor: bool = False) -> float:
        worker.send_signal(signal.SIGCONT)
        print(json.dumps([index, floor]), file=worker.stdin, flush=True)
        reply = worker.stdout.readline() or sys.exit(f"case {index} failed: {drawn(seed, index)}")
        worker.send_signal(signal.SIGSTOP)
        return float(reply)

    rows = []
    try:
        for index in indices:
            times = np.full(len(workers), np.inf)
            for turn in range(8):  # a busy neighbour can double a time, so close cases get more
                times = np.minimum(times, [ask(x, index) for x in workers])
                if turn and min(times[:-1]) > 1.5 * times[-1]:
                    break
            ratio, case = min(times[:-1]) / times[-1], drawn(seed, index)
            floor = f"{ask(workers[-1], index, True) / times[-1]:.0%}" if ratio < 1 else ""
            cells = f"{ratio:.2f}x", LIBRARIES[times[:-1].argmin()], f"{times[-1] * 1e6:.1f}", floor
            rows.append((ratio, case.kind, f"| {index} | {' | '.join(cells)} | {case} |"))
    finally:
        for worker in workers:
            worker.kill()
    rows.sort()
    print(f"\nSeed {seed}, {threads} core(s)\n\n| case | speed | peer | µs | floor | |")
    print(*(row[2] for row in rows[:shown]), sep="\n")
    print("\n| kind | cases | geometric mean | least | under 0.9x | under 0.7x |")
    for kind in (*sorted({row[1] for row in rows}), "all"):
        own = [row[0] for row in rows if kind in (row[1], "all")]
        speeds = f"{statistics.geometric_mean(own):.2f}x | {own[0]:.2f}x"
        misses = " | ".join(str(sum(x < bound for x in own)) for bound in (0.9, 0.7))
        print(f"| {kind} | {len(own)} | {speeds} | {misses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of a case's number, kind and text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--show", type=int, default=30, help="how many of the worst to print")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    options = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they hold OpenBLAS to older kernels
        os.environ.pop(name, None)
    os.environ.update(AVX2 if options.avx2 else {})
    cases = {index: drawn(options.seed, index) for index in range(options.cases)}
    indices = [i for i, x in cases.items() if re.search(options.pattern, f"{i} {x.kind} {x}")]
    with tempfile.TemporaryDirectory() as folder:
        for threads in options.cores:
            search(options.seed, indices, threads, Path(folder, "answer.npy"), options.show)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]), int(sys.argv[5]))
    else:
        main()
