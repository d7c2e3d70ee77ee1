"""Times CUDA kernels beside a plain copy, PyTorch's eager mode and Inductor."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import opsmith as ops

SIDE = 4096


def seconds(call: Callable[[], Any]) -> float:
    """The median over batches, which are long enough to hide the cost of a launch."""
    times = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(20):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 20e3)
    return statistics.median(times[1:])


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def compare(name: str, body: Callable[..., Any], *args: torch.Tensor, bandwidth: float) -> None:
    ways = [partial(f, *args) for f in (ops.compile(body), body, torch.compile(body))]
    got, wanted = ways[0](), body(*(x.double() for x in args))
    error = float((got - wanted).norm() / wanted.norm())
    if not error < (1e-5 if got.dtype == torch.float32 else 1e-2):
        raise SystemExit(f"{name} is wrong: error {error:.1e}")
    ours, eager, inductor = map(seconds, ways)
    moved = sum(x.nbytes for x in (*args, got))
    share = f"{moved / ours / bandwidth:.0%}" if bandwidth else "-"
    print(f"| {name} | {ours * 1e6:.0f} | {share} | {eager / ours:.2f}x | {inductor / ours:.2f}x |")


def main() -> None:
    x, y, gain = tensor(8 * SIDE, SIDE), tensor(8 * SIDE, SIDE), tensor(SIDE)
    bandwidth = 2 * x.nbytes / seconds(partial(torch.empty_like(x).copy_, x))
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    print("| workload | us | of the copy | against eager | against Inductor |\n" + "|---" * 5 + "|")
    streaming = partial(compare, bandwidth=bandwidth)
    streaming("swiglu", lambda x, y: x * F.silu(y), x, y)
    streaming("swiglu, bfloat16", lambda x, y: x * F.silu(y), x.bfloat16(), y.bfloat16())
    streaming("softmax", lambda x: torch.softmax(x, -1), x)
    streaming("layer norm", lambda x, w: F.layer_norm(x, (SIDE,), w, w), x, gain)
    factors = (tensor(SIDE, SIDE, dtype=torch.bfloat16) / 8 for _ in range(2))
    name = "matmul, bias and GELU, bfloat16"
    compare(name, lambda x, w, b: F.gelu(F.linear(x, w, b)), *factors, gain.bfloat16(), bandwidth=0)


if __name__ == "__main__":
    main()
