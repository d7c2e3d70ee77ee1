"""Times CUDA kernels beside a plain copy, PyTorch's eager mode and Inductor.

With `--emulated` it rehearses on the tests' driver, at tiny sizes, and its times mean nothing.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import opsmith as ops

Call = Callable[[], Any]
ROWS, WIDTH = 16384, 4096
MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
WARMING_PROCESSES = 8


class Workload(NamedTuple):
    name: str
    body: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.bfloat16
    is_backward: bool = False  # as well as forward


def swiglu(x: Any, y: Any) -> Any:
    return x * F.silu(y)


def softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    return F.layer_norm(x, (x.shape[-1],), w, b)


def rms_norm(x: Any, w: Any) -> Any:
    return F.rms_norm(x, (x.shape[-1],), w, 1e-6)


def attend(q: Any, k: Any, v: Any) -> Any:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def dense(m: int, k: int, n: int, dtype: torch.dtype = torch.bfloat16) -> Workload:
    def body(x: Any, w: Any, b: Any) -> Any:
        return F.gelu(F.linear(x, w, b))

    return Workload(f"linear and GELU, {m}x{k}x{n}", body, ((m, k), (n, k), (n,)), dtype)


STREAMING = [
    Workload("SwiGLU", swiglu, (MATRIX, MATRIX), torch.float32),
    Workload("SwiGLU", swiglu, (MATRIX, MATRIX)),
    Workload("bias and GELU", lambda x, b: F.gelu(x + b), (MATRIX, VECTOR)),
    Workload("add a transpose", lambda x, y: x + y.T, ((8192, 8192),) * 2, torch.float32),
    Workload("softmax of 1,024", softmax, ((65536, 1024),)),
    Workload("softmax of 197", softmax, ((300000, 197),), torch.float32),
    Workload("softmax of 128,256", softmax, ((1024, 128256),)),
    Workload("layer norm of 4,096", layer_norm, (MATRIX, VECTOR, VECTOR)),
    Workload("RMS norm of 4,096", rms_norm, (MATRIX, VECTOR)),
    Workload("column sums", lambda x: x.sum(0), (MATRIX,)),
    Workload("cumulative sum", lambda x: x.cumsum(0), ((1 << 24,),), torch.float32),
]
OTHERS = [
    dense(4096, 4096, 4096),
    dense(8192, 768, 3072),
    dense(512, 4096, 4096),
    dense(16, 14336, 4096),
    dense(2048, 2048, 2048, torch.float32),
    Workload("causal attention, 4x16x2048x64", attend, ((4, 16, 2048, 64),) * 3),
    Workload("SwiGLU, with gradients", swiglu, (MATRIX, MATRIX), is_backward=True),
    Workload("layer norm, with gradients", layer_norm, (MATRIX, VECTOR, VECTOR), is_backward=True),
]
SMALL = Workload("a small call", lambda x, y: x * y, (VECTOR, VECTOR))


class Gpu:
    compiler = "inductor"

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def random(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda") / 4

    def seconds(self, call: Call, count: int = 1000) -> float:
        times = []
        for _ in range(6):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / count)
        return statistics.median(times[1:])

    def device_seconds(self, call: Call) -> float:
        """A graph's replay, which leaves out the cost of the launches."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            for _ in range(10):
                call()
        return self.seconds(graph.replay, 2) / 10


class EmulatedGpu(Gpu):
    compiler = "eager"

    def name(self) -> str:
        return "The emulator"

    def random(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Triton's interpreter is wrong in bfloat16."""
        dtype = torch.float16 if dtype is torch.bfloat16 else dtype
        return torch.randn([min(n, 16) for n in shape], dtype=dtype) / 4

    def seconds(self, call: Call, count: int = 1) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    device_seconds = seconds


def called(work: Workload, function: Callable[..., Any], args: list[torch.Tensor]) -> Call:
    if not work.is_backward:
        return lambda: [function(*args)]
    leaves = [x.detach().requires_grad_() for x in args]
    return lambda: torch.autograd.grad(function(*leaves), leaves, args[0])


def checked_calls(gpu: Gpu, work: Workload) -> tuple[list[Call], int]:
    """Ours, eager's and Inductor's, and the bytes that each must move."""
    torch.compiler.reset()
    args = [gpu.random(shape, work.dtype) for shape in work.shapes]
    ours = ops.compile(work.body, framework="torch")
    theirs = torch.compile(work.body, backend=gpu.compiler, dynamic=False)
    calls = [called(work, function, args) for function in (ours, work.body, theirs)]
    results, *_ = (call() for call in calls)
    exact = called(work, work.body, [x.double() for x in args])()
    for got, wanted in zip(results, exact, strict=True):
        error = float((got - wanted).norm() / wanted.norm())
        if not error < (1e-5 if got.dtype == torch.float32 else 1e-2):
            raise SystemExit(f"{work.name} is wrong: error {error:.1e}")
    return calls, sum(x.nbytes for x in (*args, *results))


def compare(gpu: Gpu, chosen: list[Workload]) -> None:
    x = gpu.random((1 << 27,), torch.float32)
    copy = 2 * x.nbytes / gpu.device_seconds(partial(torch.empty_like(x).copy_, x))
    print(f"{gpu.name()}: a copy moves {copy / 1e9:.0f} GB/s\n")
    print("| workload | dtype | µs | of the copy | against eager | against Inductor |")
    print("|---" * 6 + "|")
    ratios = []
    for work in chosen:
        calls, moved = checked_calls(gpu, work)
        ours, eager, inductor = map(gpu.seconds if work is SMALL else gpu.device_seconds, calls)
        share = f"{moved / ours / copy:.0%}" if work in STREAMING else ""
        cells = work.name, str(work.dtype).removeprefix("torch."), f"{ours * 1e6:.1f}", share
        print("|", " | ".join(cells), f"| {eager / ours:.2f}x | {inductor / ours:.2f}x |")
        ratios += [min(eager, inductor) / ours] * (work is not SMALL)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nAgainst the faster: a geometric mean of {mean:.2f}x, least {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the workloads' names")
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--warm", type=int, help="only compile this share of the workloads")
    options = parser.parse_args()
    chosen = [work for work in (*STREAMING, *OTHERS, SMALL) if options.pattern in work.name]
    if options.emulated:
        sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
        import emulator

        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(emulator.Emulator(folder).posing())
            return compare(EmulatedGpu(), chosen)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    if options.warm is not None:
        for work in chosen[options.warm :: WARMING_PROCESSES]:
            checked_calls(Gpu(), work)
        return None
    shares = range(min(WARMING_PROCESSES, len(chosen)))
    for process in [subprocess.Popen([sys.executable, *sys.argv, f"--warm={k}"]) for k in shares]:
        process.wait()
    return compare(Gpu(), chosen)


if __name__ == "__main__":
    main()
