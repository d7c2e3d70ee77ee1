"""One library's process. Reads workload names, and answers each with the seconds for a call."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from extra_workloads import EXTRA
from peers import LIBRARIES, Ways, numpy_namespace
from workloads import WORKLOADS, Workload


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
    tolerance = 1e-4 if workload.dtype == "float32" else 1e-9
    for way in ways:
        got = np.asarray(way())
        error = np.max(np.abs(got - wanted)) / np.max(np.abs(wanted))
        if got.dtype != workload.dtype or got.shape != np.shape(wanted) or not error < tolerance:
            sys.exit(f"{library} is wrong on {workload.name}: {got.dtype}, error {error:.1e}")
    return ways


def main() -> None:
    library, threads = sys.argv[1], int(sys.argv[2])
    workloads = {workload.name: workload for workload in (*WORKLOADS, *EXTRA)}
    current, ways = None, []
    for line in sys.stdin:
        if line != current:
            current, ways = line, checked_ways(library, workloads[line.strip()], threads)
        print(min(map(seconds_per_call, ways), default=float("inf")), flush=True)


if __name__ == "__main__":
    main()
