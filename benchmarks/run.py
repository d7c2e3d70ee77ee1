"""Times the workloads beside every peer, on one core and on two.

Each library has its own process, pinned to the same cores. They take turns, and all but the one
being timed are stopped. A figure is the median of the rounds.
"""

import argparse
import math
import os
import re
import signal
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from extra_workloads import EXTRA
from peak import multiply_add_peak
from peers import LIBRARIES
from workloads import WORKLOADS, Workload

THREAD_SETTINGS = ("OPSMITH", "OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")


def environment(library: str, threads: int) -> dict[str, str]:
    # These two, where a machine sets them, hold OpenBLAS to older kernels.
    kept = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    kept |= {f"{prefix}_NUM_THREADS": str(threads) for prefix in THREAD_SETTINGS}
    if library in ("torch", "inductor", "numba"):
        kept["OMP_PROC_BIND"] = "true"
    return kept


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


def flops(workload: Workload) -> int:
    (rows, depth), _, (cols,) = workload.shapes
    return 2 * rows * depth * cols


def compare(workloads: list[Workload], libraries: list[str], threads: int, rounds: int) -> None:
    peak = threads * multiply_add_peak()
    workers = [Worker(library, threads) for library in libraries]
    print(f"\n{threads} core(s), microseconds a call. Peak: {peak / 1e9:.0f} GFLOP/s\n")
    print("| workload |", " | ".join(libraries), "| against the fastest peer |")
    print("|---" * (len(libraries) + 2) + "|")
    ratios = defaultdict(list)
    try:
        for workload in workloads:
            turns = [[worker.time(workload) for worker in workers] for _ in range(rounds)]
            ours, *peers = times = [
                statistics.median(column) for column in zip(*turns, strict=True)
            ]
            ratio = min(peers, default=math.nan) / ours
            ratios[workload.family + (" (extra)" if workload in EXTRA else "")].append(ratio)
            cells = (f"{t * 1e6:.2f}" if math.isfinite(t) else "-" for t in times)
            verdict = f"{ratio:.2f}x"
            if workload.family == "matmul":
                verdict += f", {flops(workload) / ours / peak:.0%} of the peak"
            print(f"| {workload.name} |", " | ".join(cells), f"| {verdict} |", flush=True)
    finally:
        for worker in workers:
            worker.process.kill()
    for family, found in ratios.items() if len(libraries) > 1 else ():
        mean = statistics.geometric_mean(found)
        print(f"\n{family}: geometric mean {mean:.2f}x, least {min(found):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of workload names or families")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", default=list(LIBRARIES)[1:], choices=LIBRARIES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--extra", action="store_true", help="add the extra workloads")
    options = parser.parse_args()
    offered = (*WORKLOADS, *EXTRA) if options.extra else WORKLOADS
    chosen = [w for w in offered if re.search(options.pattern, f"{w.name} {w.family}")]
    for threads in options.cores:
        compare(chosen, ["opsmith", *options.peers], threads, options.rounds)


if __name__ == "__main__":
    main()
