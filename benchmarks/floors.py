"""A workload's floor: the time to move its bytes, or to do its multiply-adds, if that is longer."""

import ctypes
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

# An elementary function counts as the multiply-adds of a short polynomial, for each byte of a lane.
TERMS_PER_BYTE = 2
LONG_CALL = 1 << 28  # bytes of lanes, over which the cost of the call itself vanishes
NO_STORE, CACHED, STREAMED = range(3)


@cache
def loops() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
        flags += ("-mno-avx512f",) * ("BENCHMARK_AVX2" in os.environ)
        subprocess.run(["g++", *flags, source, "-o", f"{folder}/floors.so"], check=True)
        return ctypes.CDLL(f"{folder}/floors.so")


class Counted:
    """Stands for an array, and counts the products. Additions and the rest are taken to be free."""

    def __init__(self, shape: tuple[int, ...], counts: list[int]) -> None:
        self.shape, self.counts = shape, counts

    def step(self, other: Any = None, cost: int = 0) -> "Counted":
        shape = np.broadcast_shapes(self.shape, getattr(other, "shape", ()))
        self.counts.append(cost * math.prod(shape))
        return Counted(shape, self.counts)

    __add__ = __radd__ = __sub__ = __rsub__ = __gt__ = step

    def __mul__(self, other: Any) -> "Counted":
        return self.step(other, 1)

    __rmul__ = __truediv__ = __mul__

    def __matmul__(self, other: "Counted") -> "Counted":
        return Counted((*self.shape[:-1], other.shape[-1]), self.counts).step(cost=self.shape[-1])


class Counting:
    """The namespace of a formula that runs on `Counted` arrays."""

    def __init__(self, lane_bytes: int) -> None:
        self.terms = TERMS_PER_BYTE * lane_bytes

    def __getattr__(self, name: str) -> Callable[..., Counted]:
        def fold(x: Counted, axis: int | None, keepdims: bool) -> Counted:
            return Counted(np.broadcast_to(0, x.shape).max(axis, keepdims=keepdims).shape, x.counts)

        if name in ("sum", "mean", "max"):
            return fold
        cost = {"relu": 0, "where": 0, "sqrt": 1, "rsqrt": 1}.get(name, self.terms)
        return lambda x, *_: x.step(cost=cost)


def aligned(size: int, offset: int) -> np.ndarray:
    memory = np.ones(size + 8192, np.uint8)
    return memory[-memory.ctypes.data % 4096 + offset :]


class Floor:
    def __init__(self, read: int, written: int, lane_bytes: int, threads: int) -> None:
        self.lane_bytes, self.threads = lane_bytes, threads
        if written * 4.5 > read:
            shapes = [(written, round(read / written), store) for store in (CACHED, STREAMED)]
        else:
            shapes = [(read // runs, runs, NO_STORE) for runs in (1, 2, 4)]
        self.memory = aligned(read + written, 0), aligned(written, 2048)
        source, target = (ctypes.c_void_p(block.ctypes.data) for block in self.memory)
        self.moves = [
            partial(loops().move, source, target, ctypes.c_long(size), runs, store, count)
            for size, runs, store in shapes
            for count in {1, threads}
        ]

    def seconds(self, time: Callable[[Callable[[], Any]], float]) -> float:
        peak = time(partial(loops().multiply_add, ctypes.c_long(LONG_CALL), self.threads))
        call = time(partial(self.moves[0].func, None, None, ctypes.c_long(0), 0, NO_STORE, 1))
        return max(min(map(time, self.moves)) - call, peak * self.lane_bytes / LONG_CALL)


def floor_of(workload: Workload, threads: int) -> Floor:
    dtype = np.dtype(workload.dtype)
    counts: list[int] = []
    lane = dtype.itemsize if dtype.kind == "i" else max(4, dtype.itemsize)
    arrays = workload.inputs()
    result = workload.formula(Counting(lane), *(Counted(a.shape, counts) for a in arrays))
    read = sum(a.nbytes * workload.step for a in arrays)  # whole cache lines arrive
    return Floor(read, math.prod(result.shape) * dtype.itemsize, sum(counts) * lane, threads)
