"""One library's process. Reads workload names, and answers each with the seconds for a call."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from extra_workloads import EXTRA
from floors import floor_of
from peers import HALVES, LIBRARIES, Ways, numpy_namespace
from workloads import WORKLOADS, Workload

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "int8": 1e-9}


def seconds_per_call(call: Callable[[], Any], budget: float = 0.06) -> float:
    """The median over batches of about two milliseconds, after a warm-up."""
    start, calls = time.perf_counter(), 0
    while calls < 2 or time.perf_counter() - start < budget / 4:
        call()
        calls += 1
    batch = max(1, int(0.002 * calls / (time.perf_counter() - start)))
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / batch


def medians(calls: Iterable[Callable[[], Any]], rounds: int = 9) -> list[float]:
    """The seconds for each call, timed in turns."""
    calls = list(calls)
    turns = [[seconds_per_call(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def checked_ways(library: str, workload: Workload, threads: int) -> Ways:
    arrays = workload.inputs()
    ways = LIBRARIES[library](workload, arrays, threads)
    wanted = workload.formula(numpy_namespace(), *(a.astype(np.float64) for a in arrays))
    for way in ways:
        got = way()
        dtype = str(got.dtype).removeprefix("torch.")
        got = np.asarray(got.double() if hasattr(got, "double") else got, np.float64)
        error = np.max(np.abs(got - wanted)) / np.max(np.abs(wanted))
        if got.shape != np.shape(wanted) or not error < TOLERANCES[workload.dtype]:
            if library == "numpy" and workload.dtype in HALVES:  # its sums stall in these
                return []
            sys.exit(f"{library} is wrong on {workload.name}: error {error:.1e}")
        if workload.dtype not in (dtype, "int8") and library != "numpy":  # it widens bfloat16
            sys.exit(f"{library} gives {dtype} on {workload.name}")
    return ways


def timer(library: str, workload: Workload, threads: int) -> Callable[[], float]:
    if library == "floor":
        return partial(floor_of(workload, threads).seconds, partial(seconds_per_call, budget=0.02))
    ways = checked_ways(library, workload, threads)
    return lambda: min(map(seconds_per_call, ways), default=float("inf"))


def main() -> None:
    library, threads = sys.argv[1], int(sys.argv[2])
    workloads = {workload.name: workload for workload in (*WORKLOADS, *EXTRA)}
    current = None
    for line in sys.stdin:
        if line != current:
            current, seconds = line, timer(library, workloads[line.strip()], threads)
        print(seconds(), flush=True)


if __name__ == "__main__":
    main()
