"""Times the workloads beside every peer and their floors, on one core and on two.

Each library has its own process, pinned to the same cores. They take turns, and all but the one
being timed are stopped. A figure is the median of the rounds.
"""

import argparse
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from extra_workloads import EXTRA
from fairness import AVX2, environment
from peers import LIBRARIES
from report import Result, chart, tables
from workloads import WORKLOADS, Workload


class Worker:
    def __init__(self, library: str, threads: int) -> None:
        cores = sorted(os.sched_getaffinity(0))[:threads]
        self.library = library
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py"), library, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(library, threads),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

    def time(self, workload: Workload) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(workload.name, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.library} failed on {workload.name}")
        self.process.send_signal(signal.SIGSTOP)
        return float(answer)


def compare(workloads: list[Workload], peers: list[str], threads: int, rounds: int) -> list[Result]:
    workers = [Worker(library, threads) for library in ("floor", "opsmith", *peers)]
    columns = [
        "workload",
        *(w.library for w in workers),
        "against the fastest peer",
        "of the floor",
    ]
    print(f"\n{threads} core(s), microseconds a call\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    results = []
    try:
        for workload in workloads:
            turns = np.array([[worker.time(workload) for worker in workers] for _ in range(rounds)])
            times = np.median(turns, axis=0)
            # Turns of one round are close in time, so their ratio is steadier than either.
            ratio = min(np.median(turns[:, 2:] / turns[:, 1:2], axis=0), default=math.nan)
            share = np.median(turns[:, 0] / turns[:, 1])
            results.append(Result(workload, threads, ratio, share))
            cells = " | ".join(f"{t * 1e6:.2f}" if math.isfinite(t) else "-" for t in times)
            print(f"| {workload.name} | {cells} | {ratio:.2f}x | {share:.0%} |", flush=True)
    finally:
        for worker in workers:
            worker.process.kill()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of workload names or families")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", default=list(LIBRARIES)[1:], choices=LIBRARIES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--extra", action="store_true", help="add the extra workloads")
    parser.add_argument("--chart", type=Path, help="draw the standard workloads in this SVG file")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2)
    offered = (*WORKLOADS, *EXTRA) if options.extra else WORKLOADS
    chosen = [w for w in offered if re.search(options.pattern, f"{w.name} {w.family}")]
    results = [r for n in options.cores for r in compare(chosen, options.peers, n, options.rounds)]
    if options.peers:
        print(tables(results))
    if options.chart:
        options.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
