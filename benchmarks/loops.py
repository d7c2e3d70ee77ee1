"""Times what loops in a graph are for: the gradient of a wave simulation, and recurrent layers.

    python benchmarks/loops.py [wave] [recurrent] [--cores N]

Each library runs in a process of its own, and they take turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from fairness import environment

WAVES = [(64, 1000), (256, 500), (512, 400)]  # the grid's side, and the steps
LAYERS = [("LSTM", 1, 64, 128), ("LSTM", 16, 256, 256), ("GRU", 1, 64, 128), ("GRU", 16, 256, 256)]
LENGTH, ROUNDS = 200, 3


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def wave_gradient(library, side, steps):
    """Of the last field's energy, with respect to the speed at each point."""
    grid = np.linspace(-1, 1, side, dtype=np.float32)
    first = np.pad(np.exp(-8 * (grid[1:-1, None] ** 2 + grid[1:-1] ** 2)), 1)
    speed = 0.4 + 0.1 * np.cos(3 * grid[:, None] * grid)
    if library == "jax":
        import jax

        def energy(c, first):
            def step(state, _):
                old, u = state
                inner = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + c[1:-1, 1:-1] ** 2 * laplacian(u)
                return (u, jax.numpy.pad(inner, 1)), None

            (_, u), _ = jax.lax.scan(step, (first, first), length=steps)
            return (u * u).sum()

        gradient, given = jax.jit(jax.grad(energy)), jax.device_put((speed, first))
        return lambda: gradient(*given).block_until_ready()

    import torch

    import opsmith as ops

    def energy(c, first, steps):
        old, u = first, first
        for _ in range(steps):
            new = torch.zeros_like(u)
            new[1:-1, 1:-1] = (
                2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + c[1:-1, 1:-1] ** 2 * laplacian(u)
            )
            old, u = u, new
        return (u * u).sum()

    function = ops.jit(energy) if library == "opsmith" else energy
    c, u = torch.from_numpy(speed).requires_grad_(), torch.from_numpy(first)
    return lambda: torch.autograd.grad(function(c, u, steps), c)[0]


def recurrent_layer(library, folder, kind, batch, inputs, hidden):
    import torch
    from torch.export import _patches

    torch.manual_seed(0)
    model, x = getattr(torch.nn, kind)(inputs, hidden).eval(), torch.randn(LENGTH, batch, inputs)
    if library == "eager":
        return torch.inference_mode()(lambda: model(x)[0])

    import opsmith as ops
    from opsmith.cli.build import build

    if not (dist := folder / f"{kind}{batch}").exists():
        with getattr(_patches, f"register_{kind.lower()}_while_loop_decomposition")():
            sizes = [{0: torch.export.Dim("length")}]
            program = torch.export.export(model, (x,), dynamic_shapes=sizes)
        torch.export.save(program, folder / "model.pt2")
        build(dist, [folder / "model.pt2"], target="native")
    forward, array = ops.load(dist).forward, x.numpy()
    return lambda: forward(array)[0]


def serve(group, library, folder):
    """Prints the best time of each case, and checks its result against the other libraries'."""
    warnings.simplefilter("ignore")
    for k, case in enumerate(WAVES if group == "wave" else LAYERS):
        make = wave_gradient if group == "wave" else recurrent_layer
        call, times = make(library, *([] if group == "wave" else [folder]), *case), []
        while len(times) < 4 or sum(times[1:]) < 0.3:
            start = time.perf_counter()
            result = np.asarray(call())
            times.append(time.perf_counter() - start)
        if not (path := folder / f"{group}{k}.npy").exists():
            np.save(path, result)
        np.testing.assert_allclose(result, np.load(path), atol=2e-3 * np.abs(result).max())
        print("seconds", min(times))


def compare(group, libraries, labels, cores, folder):
    def once(library):
        said = subprocess.run(
            [sys.executable, __file__, "--serve", group, library, folder],
            env=environment("torch" if library == "eager" else library, cores),
            preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]),
            capture_output=True,
            text=True,
        )
        if said.returncode:
            sys.exit(said.stderr)
        return [float(x.split()[1]) for x in said.stdout.splitlines() if x.startswith("seconds")]

    best = np.min([[once(library) for library in libraries] for _ in range(ROUNDS)], 0)
    print(f"\n| {cores} core(s), ms |", " | ".join(libraries), f"| against {libraries[1]} |")
    for label, times in zip(labels, best.T, strict=True):
        cells = " | ".join(f"{t * 1e3:.2f}" for t in times)
        print(f"| {label} | {cells} | {times[1] / times[0]:.2f}x |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        sys.exit(serve(sys.argv[2], sys.argv[3], Path(sys.argv[4])))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["wave", "recurrent"])
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "wave" in options.groups:
            labels = [f"{side}x{side}, {steps} steps" for side, steps in WAVES]
            compare("wave", ["opsmith", "jax"], labels, options.cores, folder)
        if "recurrent" in options.groups:
            labels = [f"{kind}({a}, {b}), batch {batch}" for kind, batch, a, b in LAYERS]
            compare("recurrent", ["opsmith", "eager"], labels, options.cores, folder)
