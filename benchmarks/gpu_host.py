"""What a small CUDA call costs the host, against the same call on the CPU. It needs no GPU: the
tests' driver takes each launch, and does nothing."""

import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import opsmith as ops

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import emulator

CALLS = 5000


def microseconds(call: Callable[[], Any]) -> float:
    call()
    return timeit.timeit(call, number=CALLS) / CALLS * 1e6


def main() -> None:
    x, w = torch.randn(2, 16), torch.randn(16)
    calls = {
        "ufunc": partial(ops.ufunc(lambda x, y: x * ops.silu(y)), x, x),
        "rms_norm": partial(ops.compile(lambda x, w: ops.rms_norm(x, w)), x, w),
        "matmul and ReLU": partial(ops.compile(lambda x, w: ops.relu(x @ w.T)), x, x),
    }
    with tempfile.TemporaryDirectory() as folder:
        gpu = emulator.Emulator(Path(folder))
        print("| call | CPU, us | CUDA, us | ratio |\n" + "|---" * 4 + "|")
        for name, call in calls.items():
            rounds = []
            for _ in range(15):
                with gpu.posing(), emulator.silent(gpu):
                    device = microseconds(call)
                rounds.append((microseconds(call), device))
            host, device = map(min, zip(*rounds, strict=True))
            print(f"| {name} | {host:.2f} | {device:.2f} | {device / host:.2f} |")


if __name__ == "__main__":
    main()
