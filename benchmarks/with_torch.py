"""Times operators on PyTorch's tensors: dispatch, training steps, the backend, and shared cores."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from fairness import restart_keeping_memory

if __name__ == "__main__":
    restart_keeping_memory()
os.environ.setdefault("OMP_PROC_BIND", "true")
CORES = len(os.sched_getaffinity(0))  # binding narrows this once PyTorch loads
os.environ.setdefault("OPSMITH_NUM_THREADS", str(CORES))

import torch  # noqa: E402
from worker import medians  # noqa: E402

import opsmith as ops  # noqa: E402


def table(title: str, calls: dict, unit: float = 1e6) -> None:
    print(f"\n| {title} | time | against the first |\n|---|---|---|")
    times = medians(calls.values())
    for name, seconds in zip(calls, times, strict=True):
        print(f"| {name} | {seconds * unit:.2f} | {seconds / times[0]:.2f}x |")


def dispatch() -> None:
    @torch.library.custom_op("bench::theirs", mutates_args=())
    def theirs(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.add(x, y)

    ours, x = ops.ufunc(lambda x, y: x + y, name="bench::ours"), torch.ones(8)
    calls = {
        "torch.add": torch.add,
        "direct": ours,
        "registered": ops.torch.register(ours),
        "torch.library.custom_op": torch.ops.bench.theirs,
    }
    table("call on 8 elements, us", {name: partial(f, x, x) for name, f in calls.items()})


def swiglu(x, gate):
    return x * gate * torch.sigmoid(gate)


def rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def adam(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (torch.sqrt(v) + 1e-8), m, v


def training() -> None:
    def both_passes(function, inputs):
        return torch.autograd.grad(function(*inputs), inputs, grad)

    grad, F = torch.randn(1024, 1024), torch.nn.functional
    for formula, ours, ready, shape in (
        (swiglu, ops.ufunc, lambda x, gate: x * F.silu(gate), (1024, 1024)),
        (rms_norm, ops.compile, lambda x, w: F.rms_norm(x, (1024,), w, 1e-6), (1024,)),
    ):
        inputs = [torch.randn(s, requires_grad=True) for s in (grad.shape, shape)]
        ways = {"opsmith": ours(formula), "eager": ready, "Inductor": torch.compile(formula)}
        for way in ways.values():
            found, wanted = both_passes(way, inputs), both_passes(formula, inputs)
            torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
        calls = {name: partial(both_passes, way, inputs) for name, way in ways.items()}
        table(f"{formula.__name__}, forward and backward, 1024x1024, us", calls)

    def in_place(p, g, m, v):
        for old, new in zip((p, m, v), adam(p, g, m, v), strict=True):
            old.copy_(new)

    def optimiser(**options):
        p = torch.randn_like(grad)
        p.grad = grad
        return torch.optim.Adam([p], **options).step

    state = torch.randn_like(grad), grad, torch.zeros_like(grad), torch.zeros_like(grad)
    calls = {
        "opsmith": partial(ops.ufunc(adam, mutates=("p", "m", "v")), *state),
        "eager": optimiser(),
        "eager, fused=True": optimiser(fused=True),
        "Inductor": partial(torch.compile(in_place), *state),
    }
    table("Adam step, 1024x1024, us", calls)


def alternating() -> None:
    x, ours = torch.randn(512, 512), ops.ufunc(swiglu)
    theirs = partial(torch.sigmoid, x)
    alone = medians([theirs, partial(ours, x, x), lambda: (theirs(), ours(x, x))])
    print(f"\nAlternating calls take {alone[2] / (alone[0] + alone[1]):.2f}x their own times added")


def block() -> tuple[torch.nn.Module, torch.Tensor]:
    class Block(torch.nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    nn = torch.nn
    layers = nn.LayerNorm(384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)
    return Block(*layers).eval(), torch.randn(1, 128, 384)


def first_call(backend: str) -> float:
    model, x = block()
    start = time.perf_counter()
    torch.compile(model, backend=backend)(x)
    return time.perf_counter() - start


def backend() -> None:
    def cold(name: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            caches = dict.fromkeys(
                ("OPSMITH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache
            )
            output = subprocess.check_output(
                [sys.executable, __file__, name],
                env=os.environ | caches,
                preexec_fn=lambda: os.sched_setaffinity(0, range(os.cpu_count())),
            )
            return float(output)

    ours, theirs = (statistics.median(cold(n) for _ in range(3)) for n in ("opsmith", "inductor"))
    print(f"\nThe backend's first call takes {ours:.1f} s, {ours / theirs:.2f}x Inductor's")
    model, x = block()
    ways = {name: torch.compile(model, backend=name) for name in ("opsmith", "inductor")}
    torch.testing.assert_close(ways["opsmith"](x), model(x), rtol=1e-4, atol=1e-4)
    table(
        "MLP block, 128x384, us",
        {name: partial(f, x) for name, f in {**ways, "eager": model}.items()},
    )


if __name__ == "__main__":
    torch.set_num_threads(CORES)
    if len(sys.argv) == 1:
        dispatch()
        training()
        alternating()
    with torch.no_grad():
        print(first_call(sys.argv[1])) if len(sys.argv) > 1 else backend()
