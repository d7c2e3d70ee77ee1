"""Times whole models. Each library has its own process, and they take turns."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fairness import environment


def serve(call: Callable[[Any], Any], inputs: Sequence[Any], folder: Path, atol: float) -> None:
    """Answers each input with what `Turns` holds."""
    # On one core, the process's own time leaves out that of any other there.
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    for line in sys.stdin:
        times: list[float] = []
        while len(times) < 3 or sum(times[1:]) < 0.3:
            start = clock()
            result = np.asarray(call(inputs[int(line)]))
            times.append(clock() - start)
        if not (path := folder / f"{int(line)}.npy").exists():
            np.save(path, result)
        np.testing.assert_allclose(result, wanted := np.load(path), atol=atol)
        error = np.linalg.norm(result - wanted) / np.linalg.norm(wanted)
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(times[0], statistics.median(times[1:]), min(times), error, peak, flush=True)


class Turns(NamedTuple):
    """Each has a row for each input, and a column for each library. Times are in seconds."""

    first: Any  # the time of the first call
    median: Any
    least: Any
    errors: Any  # relative to the norm of the folder's result
    peaks: Any  # of the process's memory, in kB


def race(
    script: str, folder: Path, threads: int, libraries: Sequence[str], inputs: int, turns: int = 5
) -> Turns:
    cores = sorted(os.sched_getaffinity(0))[:threads]
    workers = [
        subprocess.Popen(
            [sys.executable, script, "serve", library, folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment("torch" if library == "eager" else library, threads),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        for library in libraries
    ]

    def ask(worker: Any, index: int) -> list[float]:
        worker.send_signal(signal.SIGCONT)
        print(index, file=worker.stdin, flush=True)
        answer = worker.stdout.readline() or sys.exit("a library failed")
        worker.send_signal(signal.SIGSTOP)
        return list(map(float, answer.split()))

    try:
        answers = [[[ask(x, k) for x in workers] for _ in range(turns)] for k in range(inputs)]
    finally:
        for worker in workers:
            worker.kill()
    first, median, least, errors, peaks = np.moveaxis(answers, -1, 0)
    return Turns(first[:, 0], np.median(median, 1), least.min(1), errors[:, -1], peaks[:, -1])


def compare(
    script: str, folder: Path, threads: int, libraries: Sequence[str], labels: Sequence[str]
) -> None:
    """Prints a table, with the first library's speed against the second's."""
    turns = race(script, folder, threads, libraries, len(labels))
    print(f"\n| {threads} core(s), ms |", " | ".join(libraries), "| against ONNX Runtime |")
    print("| first call |", " | ".join(f"{t * 1e3:.0f}" for t in turns.first[0]), "| |")
    for label, times in zip(labels, turns.median, strict=True):
        cells = " | ".join(f"{t * 1e3:.2f}" for t in times)
        print(f"| {label} | {cells} | {times[1] / times[0]:.2f}x |")
    print(
        "| peak memory, MB |",
        " | ".join(f"{k / 1e3:.0f}" for k in turns.peaks[-1]),
        "| |",
        flush=True,
    )


def timed(*command: Any, **options: Any) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start
