"""Builds MiniLM, and compares it with ONNX Runtime, PyTorch's eager mode and Inductor.

Then it does so in int8, against the model that ONNX Runtime quantises dynamically. It downloads
the model.
"""

import os
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from turns import compare, serve, timed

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


def main(folder: Path, libraries: list[str]) -> None:
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModel, AutoTokenizer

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
    labels = [f"{rows}x{cols}" for rows, cols in SIZES]
    for threads in (1, 2):
        compare(__file__, folder, threads, libraries, labels)

    (small := folder / "int8").mkdir()
    timed(sys.executable, *build[:-1], small / "dist", "--weights", "int8", cwd=folder)
    quantize_dynamic(folder / "model.onnx", small / "model.onnx")
    ids = np.array([AutoTokenizer.from_pretrained(NAME).encode(__doc__)])
    exact = forward("opsmith", folder, 1)(ids)[0]
    for library in libraries[:2]:
        found = forward(library, small, 1)(ids)[0]
        cosines = np.vecdot(found, exact) / np.sqrt(
            np.vecdot(found, found) * np.vecdot(exact, exact)
        )
        print(
            f"In int8, {library}'s least cosine to a token's float32 vector is {cosines.min():.4f}"
        )
    for threads in (1, 2):
        compare(__file__, small, threads, libraries[:2], labels)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        ids = [np.random.default_rng(0).integers(30000, size=size) for size in SIZES]
        place = Path(sys.argv[3])  # cosines judge the quantised results
        tolerance = 1e3 if place.name == "int8" else 1e-4
        serve(forward(sys.argv[2], place, int(sys.argv[4])), ids, place, tolerance)
    else:
        with tempfile.TemporaryDirectory() as work:
            main(Path(work), list(LIBRARIES[: 2 if "--onnx-only" in sys.argv else None]))
