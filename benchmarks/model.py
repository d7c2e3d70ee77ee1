"""Builds MiniLM, and compares it with ONNX Runtime, PyTorch's eager mode and Inductor.

Each library has its own process, and they take turns. It downloads the model.
"""

import os
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

EXAMPLE = Path(__file__).parent.parent / "examples/model"
NAME = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARIES = ("opsmith", "onnxruntime", "eager", "inductor")
SIZES = ((1, 16), (1, 128), (8, 128))


def forward(library: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    if library == "opsmith":
        import opsmith

        built = opsmith.load(folder / "dist")
        return lambda ids: built.forward(ids, np.ones_like(ids))[0]
    if library == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, start = threads, time.perf_counter()
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        print(f"ONNX Runtime's session took {time.perf_counter() - start:.3f} s", file=sys.stderr)
        return lambda ids: session.run(
            None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        )[0]
    import torch
    from transformers import AutoModel

    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(NAME).eval()
    if library == "inductor":
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    return lambda ids: model(torch.tensor(ids), torch.ones(ids.shape, dtype=torch.int64))[0]


def serve(library: str, folder: Path, threads: int) -> None:
    """Answers each size with the first call's seconds, a later one's, and the peak memory."""
    call = forward(library, folder, threads)
    for line in sys.stdin:
        ids, times = np.random.default_rng(0).integers(30000, size=SIZES[int(line)]), []
        while len(times) < 4 or sum(times[1:]) < 0.3:
            start = time.perf_counter()
            result = np.asarray(call(ids))
            times.append(time.perf_counter() - start)
        if not (path := folder / f"{int(line)}.npy").exists():
            np.save(path, result)
        np.testing.assert_allclose(result, np.load(path), atol=1e-4)
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(times[0], statistics.median(times[1:]), peak, flush=True)


def compare(folder: Path, threads: int, libraries: list[str]) -> None:
    from run import environment

    cores = sorted(os.sched_getaffinity(0))[:threads]
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "serve", library, folder, str(threads)],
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
    try:
        first = [ask(worker, 0)[0] for worker in workers]
        print("| first call |", " | ".join(f"{t * 1e3:.0f}" for t in first), "| |")
        for index, size in enumerate(SIZES):
            turns = np.array([[ask(worker, index) for worker in workers] for _ in range(5)])
            times = np.median(turns[..., 1], 0)
            cells = " | ".join(f"{t * 1e3:.2f}" for t in times)
            print(f"| {size[0]}x{size[1]} | {cells} | {times[1] / times[0]:.2f}x |", flush=True)
        print("| peak memory, MB |", " | ".join(f"{k / 1e3:.0f}" for k in turns[-1, :, 2]), "| |")
    finally:
        for worker in workers:
            worker.kill()


def timed(*command: Any, **options: Any) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start


def main(folder: Path, libraries: list[str]) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    (folder / "model.onnx").symlink_to(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    export = runpy.run_path(str(EXAMPLE / "rank.py"))["export"]
    export(AutoModel.from_pretrained(NAME).eval(), folder / "model.pt2")
    for cache in ("OPSMITH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[cache] = str(folder / cache)
    build = ("-m", "opsmith", "build", "model.pt2", "--name", "minilm", "-o", "dist")
    print(f"The build took {timed(sys.executable, *build, cwd=folder):.1f} s with an empty cache")
    print(f"The library has {(folder / 'dist/libminilm.so').stat().st_size:,} bytes")
    timed("cc", EXAMPLE / "main.c", "-Idist", "dist/libminilm.a", "-lm", "-lpthread", cwd=folder)
    start = [timed("./a.out", "dist/minilm.weights", *["7"] * 16, cwd=folder) for _ in range(5)]
    print(f"The C program took {statistics.median(start):.3f} s from start to end", flush=True)
    for threads in (1, 2):
        compare(folder, threads, libraries)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
    else:
        with tempfile.TemporaryDirectory() as work:
            main(Path(work), list(LIBRARIES[: 2 if "--onnx-only" in sys.argv else None]))
