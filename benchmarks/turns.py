"""Times whole models. Each library has its own process, and they take turns."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fairness import environment


def serve(call: Callable[[Any], Any], inputs: Sequence[Any], folder: Path, atol: float) -> None:
    """Answers each input with the first call's seconds, a later one's, and the peak memory."""
    for line in sys.stdin:
        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < 0.3:
            start = time.perf_counter()
            result = np.asarray(call(inputs[int(line)]))
            times.append(time.perf_counter() - start)
        if not (path := folder / f"{int(line)}.npy").exists():
            np.save(path, result)
        np.testing.assert_allclose(result, np.load(path), atol=atol)
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(times[0], statistics.median(times[1:]), peak, flush=True)


def compare(
    script: str, folder: Path, threads: int, libraries: Sequence[str], labels: Sequence[str]
) -> list[float]:
    """Prints a table, and returns the first library's speed against the second's."""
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

    print(f"\n| {threads} core(s), ms |", " | ".join(libraries), "| against ONNX Runtime |")
    ratios = []
    try:
        first = [ask(worker, 0)[0] for worker in workers]
        print("| first call |", " | ".join(f"{t * 1e3:.0f}" for t in first), "| |")
        for index, label in enumerate(labels):
            turns = np.array([[ask(worker, index) for worker in workers] for _ in range(5)])
            times = np.median(turns[..., 1], 0)
            cells = " | ".join(f"{t * 1e3:.2f}" for t in times)
            ratios.append(times[1] / times[0])
            print(f"| {label} | {cells} | {ratios[-1]:.2f}x |", flush=True)
        print("| peak memory, MB |", " | ".join(f"{k / 1e3:.0f}" for k in turns[-1, :, 2]), "| |")
    finally:
        for worker in workers:
            worker.kill()
    return ratios


def timed(*command: Any, **options: Any) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start
