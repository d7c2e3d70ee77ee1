"""Times what a call costs besides its arithmetic: dispatch, compiling, loading and memory.

`overheads.py warm_starts` prints that table alone.
"""

import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from peers import bind, numba_scalar_function
from worker import medians
from workloads import WORKLOADS

FIRST_CALLS = {w.name: w for w in WORKLOADS if w.name.endswith("/1k")}


def first_call(library: str, name: str) -> float:
    """Seconds from a plain function to its first result, with the library already imported."""
    workload = FIRST_CALLS[name]
    arrays = workload.inputs()
    if library == "numba":
        import numba

        decorate, function = numba.vectorize, numba_scalar_function(workload)
    else:
        import opsmith as ops

        decorate, function = ops.ufunc, bind(workload.formula, ops)
    start = time.perf_counter()
    decorate(function)(*arrays)
    return time.perf_counter() - start


def warm_start(library: str, name: str, is_first: str) -> float:
    """CPU seconds from a plain function to its first result. Unless it `is_first`, a trivial
    function has paid for what the library sets up once."""
    import numba
    import programs

    import opsmith as ops

    programs.prange = numba.prange if library == "numba" else ops.prange
    decorate = numba.njit(cache=True) if library == "numba" else ops.jit
    if not int(is_first):
        decorate(programs.nothing)(programs.VALUES)
    function, args, _ = programs.PROGRAMS[name]
    # On so little data, the work itself takes no time. Integers are labels or counts.
    small = [
        np.array(x[(slice(8),) * x.ndim] % 4 if x.dtype.kind in "iu" else x[(slice(8),) * x.ndim])
        if isinstance(x, np.ndarray)
        else x
        for x in args
    ]
    gc.disable()  # as `timeit` does: a collection here would be of what the imports left
    start = time.process_time()
    decorate(function)(*small)
    return time.process_time() - start


def warm_starts() -> None:
    import programs

    print("\n| warm start | Numba, ms | ours | as a process's first: Numba, ms | ours |")
    print("|---|---|---|---|---|")
    for name in programs.PROGRAMS:
        cells = []
        with tempfile.TemporaryDirectory() as cache:
            for is_first in "01":
                run = partial(in_new_process, cache, "warm_start")
                rounds = [[run(x, name, is_first) for x in ("numba", "opsmith")] for _ in range(6)]
                numba, ours = map(statistics.median, zip(*rounds[1:], strict=True))
                cells.append(f"{numba * 1e3:.1f} | {ours / numba:.2f}x")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def extra_memory(side: str) -> float:
    """Megabytes that a call adds to the process's peak, on operands that need buffering."""
    import opsmith as ops

    operator = ops.ufunc(lambda x, y, z: x * ops.exp(y) + z)
    x, out = np.ones((2, int(side), int(side)), np.float32)
    operator(x[:8, :8], x[:8, :8], x[0, :8], out=out[:8, :8])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    operator(x, x.T, x[:, 0], out=out)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_new_process(cache: str, *arguments: str) -> float:
    command = [sys.executable, __file__, *arguments]
    folders = dict.fromkeys(("OPSMITH_CACHE_DIR", "NUMBA_CACHE_DIR"), cache)
    return float(subprocess.check_output(command, env=os.environ | folders))


def total(x):
    found = 0.0
    for item in x:
        found += item
    return found


def small_calls() -> None:
    import numba

    import opsmith as ops

    x = np.ones(8, np.float32)
    swiglu = ops.ufunc(lambda x, gate, *, beta=1.0: x * gate * ops.sigmoid(beta * gate))
    dense = ops.compile(lambda x, w, b: ops.relu(x @ w + b))
    settings = SimpleNamespace(gain=2.0)
    calls = {
        "np.add": partial(np.add, x, x),
        "ufunc": partial(swiglu, x, x),
        "ufunc with a keyword": partial(swiglu, x, x, beta=2.0),
        "ufunc that reads an attribute": partial(ops.ufunc(lambda x: x * settings.gain), x),
        "compile, a captured array": partial(ops.compile(lambda y: y * x), x),
        "jit, a loop": partial(ops.jit(total), x),
        "Numba, the same loop": partial(numba.njit(total), x),
        "compile, softmax": partial(ops.compile(lambda x: ops.softmax(x)), x),
        "compile, matmul and relu": partial(dense, x[None], np.ones((8, 8), np.float32), x),
    }
    times = medians(calls.values())
    print("\n| call on 8 elements | ns | against np.add |\n|---|---|---|")
    for name, seconds in zip(calls, times, strict=True):
        print(f"| {name} | {seconds * 1e9:.0f} | {seconds / times[0]:.2f}x |")


def large_graphs() -> None:
    import opsmith as ops

    def chain(x, *, nodes):
        for _ in range(nodes // 5):
            x = ops.tanh(x - x.mean(axis=-1, keepdims=True)) * x
        return x

    x = np.ones((4, 32), np.float32)
    print("\n| operations | tracing and fusing, s | microseconds each |\n|---|---|---|")
    for nodes in (1000, 10000):
        start = time.perf_counter()
        ops.compile(chain, static="nodes").explain(x, nodes=nodes)
        seconds = time.perf_counter() - start
        print(f"| {nodes} | {seconds:.2f} | {seconds / nodes * 1e6:.0f} |")


def main() -> None:
    small_calls()
    large_graphs()
    print("\n| first call | Numba, ms | empty cache | warm cache |\n|---|---|---|---|")
    for name in FIRST_CALLS:
        rounds = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                order = ("numba", "opsmith", "opsmith")
                rounds.append([in_new_process(cache, "first_call", who, name) for who in order])
        numba, cold, warm = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {numba * 1e3:.0f} | {cold / numba:.2f}x | {warm / numba:.3f}x |")
    warm_starts()
    print("\n| array, MB | added to peak memory, MB |\n|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for side in (1024, 4096):
            print(
                f"| {side * side >> 18} | {in_new_process(cache, 'extra_memory', str(side)):.2f} |"
            )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        if (figure := globals()[sys.argv[1]](*sys.argv[2:])) is not None:
            print(figure)
    else:
        main()
