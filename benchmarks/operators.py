"""Times every operator against the faster of NumPy and eager PyTorch, and prints the worst first.

The cases are a call of each operator of `ops.aten` and of each NumPy function that has a rule, and
everyday operations of any size, dtype and layout. Each library has its own process on the same
cores, and they take turns. Every result is checked.
"""

import argparse
import json
import os
import pickle
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cases import Case
from everyday_cases import everyday_cases
from fairness import AVX2, environment
from operator_cases import operator_cases

LIBRARIES = ("numpy", "torch", "opsmith")


class Failure(Exception):
    pass


def ask(worker: Any, index: int, floor: bool = False) -> float:
    worker.send_signal(signal.SIGCONT)
    print(json.dumps([index, floor]), file=worker.stdin, flush=True)
    reply = json.loads(worker.stdout.readline() or sys.exit(f"case {index} ended its process"))
    worker.send_signal(signal.SIGSTOP)
    if isinstance(reply, str):
        raise Failure(reply)
    return reply


def race(workers: list[Any], index: int) -> tuple[float, str]:
    times = np.full(len(workers), np.inf)
    for turn in range(6):  # a busy neighbour can double a time, so close cases get more
        times = np.minimum(times, [ask(x, index) for x in workers])
        ratio = min(times[:-1]) / times[-1]
        if turn and not 0.3 < ratio < 1.3:
            break
    floor = f"{ask(workers[-1], index, True) / times[-1]:.0%}" if ratio < 0.9 else ""
    cells = f"{ratio:.2f}x", LIBRARIES[times[:-1].argmin()], f"{times[-1] * 1e6:.1f}", floor
    return ratio, " | ".join(cells)


def summary(ratios: dict[int, float], cases: list[Case]) -> None:
    groups: dict[str, list[float]] = {}
    for label in (lambda x: x.kind, lambda x: "backward" * x.backward or x.way, lambda x: "all"):
        for index, ratio in ratios.items():
            groups.setdefault(label(cases[index]), []).append(ratio)
    print("\n| kind, or way in | cases | geometric mean | least | under 0.9x | under 0.7x |")
    for name, own in groups.items():
        speeds = f"{statistics.geometric_mean(own):.2f}x | {min(own):.2f}x"
        misses = " | ".join(str(sum(x < bound for x in own)) for bound in (0.9, 0.7))
        print(f"| {name} | {len(own)} | {speeds} | {misses} |", flush=True)


def search(cases: list[Case], indices: list[int], threads: int, folder: Path, shown: int) -> int:
    """Returns how many cases failed."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    script = Path(__file__).with_name("operator_worker.py")
    workers = [
        subprocess.Popen(
            [sys.executable, script, library, folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(library, threads),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        for library in LIBRARIES
    ]
    ratios, rows = {}, {}
    try:
        for index in indices:
            try:
                ratios[index], cells = race(workers, index)
                rows[index] = f"| {index} | {cells} | {cases[index]} |"
                print(rows[index], file=sys.stderr, flush=True)
            except Failure as failure:
                print(f"case {index} failed: {cases[index]}: {failure}", flush=True)
    finally:
        for worker in workers:
            worker.kill()
    print(f"\n{threads} core(s)\n\n| case | speed | peer | µs | floor | |")
    print(*(rows[index] for index in sorted(ratios, key=ratios.get)[:shown]), sep="\n")
    summary(ratios, cases)
    return len(indices) - len(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="of a case's number, kind and text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--everyday", type=int, default=150, help="how many such cases to draw")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--show", type=int, default=30, help="how many of the worst to print")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    options = parser.parse_args()
    os.environ.update(AVX2 if options.avx2 else {})
    cases = [*operator_cases(options.seed), *everyday_cases(options.seed, options.everyday)]
    indices = [i for i, x in enumerate(cases) if re.search(options.pattern, f"{i} {x.kind} {x}")]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("cases").write_bytes(pickle.dumps(cases))
        failures = sum(search(cases, indices, n, folder, options.show) for n in options.cores)
    sys.exit(f"{failures} case(s) failed" if failures else 0)


if __name__ == "__main__":
    main()
