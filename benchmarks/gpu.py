"""Times CUDA kernels beside a plain copy, PyTorch's eager mode and Inductor: gpu.py [PATTERN]."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import opsmith as ops

Call = Callable[[], Any]
ROWS, WIDTH = 16384, 4096
single = partial(torch.randn, device="cuda")
half = partial(single, dtype=torch.bfloat16)


def swiglu(x: Any, y: Any) -> Any:
    return x * F.silu(y)


def softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    return F.layer_norm(x, (x.shape[-1],), w, b)


def dense(x: Any, w: Any, b: Any) -> Any:
    return F.gelu(F.linear(x, w, b))


def attend(q: Any, k: Any, v: Any) -> Any:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def factors(rows: int, depth: int, cols: int, make: Any = half) -> tuple[Any, ...]:
    return make(rows, depth) / 8, make(cols, depth) / 8, make(cols)


# The first group is bound by memory. Each has a body, and what makes its arguments.
STREAMING: dict[str, Any] = {
    "SwiGLU, float32": (swiglu, lambda: (single(ROWS, WIDTH), single(ROWS, WIDTH))),
    "SwiGLU": (swiglu, lambda: (half(ROWS, WIDTH), half(ROWS, WIDTH))),
    "bias and GELU": (lambda x, b: F.gelu(x + b), lambda: (half(ROWS, WIDTH), half(WIDTH))),
    "add a transpose, float32": (
        lambda x, y: x + y,
        lambda: (single(8192, 8192), single(8192, 8192).T),
    ),
    "softmax of 1,024": (softmax, lambda: (half(65536, 1024),)),
    "softmax of 197, float32": (softmax, lambda: (single(300000, 197),)),
    "softmax of 128,256": (softmax, lambda: (half(1024, 128256),)),
    "layer norm of 4,096": (layer_norm, lambda: (half(ROWS, WIDTH), half(WIDTH), half(WIDTH))),
    "column sums": (lambda x: x.sum(0), lambda: (half(ROWS, WIDTH),)),
    "cumulative sum, float32": (lambda x: x.cumsum(0), lambda: (single(1 << 24),)),
}
PRODUCTS: dict[str, Any] = {
    "dense 4096x4096x4096": (dense, partial(factors, 4096, 4096, 4096)),
    "dense 8192x768x3072": (dense, partial(factors, 8192, 768, 3072)),
    "dense 16x14336x4096": (dense, partial(factors, 16, 14336, 4096)),
    "dense 2048x2048x2048, float32": (dense, partial(factors, 2048, 2048, 2048, single)),
    "causal attention 4x16x2048x64": (attend, lambda: half(3, 4, 16, 2048, 64).unbind()),
}


def seconds(call: Call, count: int) -> float:
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:])


def on_device(call: Call) -> float:
    """A graph's replay, which leaves out the cost of the launches."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(10):
            call()
    return seconds(graph.replay, 2) / 10


def compare(name: str, body: Any, args: Any, timer: Callable[[Call], float], copy: float) -> None:
    torch.compiler.reset()
    forms = ops.compile(body, framework="torch"), body, torch.compile(body, dynamic=False)
    ways = [partial(f, *args) for f in forms]
    got, wanted = ways[0](), body(*(x.double() for x in args))
    error = float((got - wanted).norm() / wanted.norm())
    if not error < (1e-5 if got.dtype == torch.float32 else 1e-2):
        raise SystemExit(f"{name} is wrong: error {error:.1e}")
    ours, eager, inductor = map(timer, ways)
    share = f"{sum(x.nbytes for x in (*args, got)) / ours / copy:.0%}" if copy else ""
    print(f"| {name} | {ours * 1e6:.1f} | {share} | {eager / ours:.2f}x | {inductor / ours:.2f}x |")


def main(pattern: str = "") -> None:
    x = single(1 << 27)
    copy = 2 * x.nbytes / on_device(partial(torch.empty_like(x).copy_, x))
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e9:.0f} GB/s\n")
    print("| workload | µs | of the copy | against eager | against Inductor |\n" + "|---" * 5 + "|")
    small = {"a small call": (lambda x, y: x * y, lambda: (half(WIDTH), half(WIDTH)))}
    groups = (STREAMING, on_device, copy), (PRODUCTS, on_device, 0)
    for group, timer, rate in (*groups, (small, partial(seconds, count=1000), 0)):
        for name, (body, make) in group.items():
            if pattern in name:
                compare(name, body, make(), timer, rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
