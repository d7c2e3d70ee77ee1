"""Builds public ONNX files, and compares them with ONNX Runtime: `onnx_files.py [NAME...]`.

It downloads them. Silero's comes from the package silero-vad.
"""

import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from turns import race, serve, timed

RNG = np.random.default_rng(0)
MINILM, VOICE = "Xenova/all-MiniLM-L6-v2", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


class File(NamedTuple):
    source: str  # a hub's repository, or a package
    path: str
    inputs: dict[str, dict[str, Any]]  # by their labels


def tokens(*shape: int) -> dict[str, Any]:
    ids = RNG.integers(1000, 30000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def sound(batch: int) -> dict[str, Any]:
    wave, state = RNG.normal(0, 0.1, (batch, 576)), RNG.normal(0, 0.1, (2, batch, 128))
    return {"input": wave.astype("f4"), "state": state.astype("f4"), "sr": np.array(16000)}


def phonemes(count: int) -> dict[str, Any]:
    """With no noise, so that the two libraries agree."""
    ids, scales = RNG.integers(3, 120, (1, count)), np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([count]), "scales": scales}


SENTENCES = {f"{n}x{length}": tokens(n, length) for n, length in ((1, 16), (1, 128), (8, 128))}
FILES = {
    "minilm": File(MINILM, "onnx/model.onnx", SENTENCES),
    "minilm_quantised": File(MINILM, "onnx/model_quantized.onnx", SENTENCES),
    "silero": File(
        "silero-vad", "silero_vad/data/silero_vad.onnx", {f"{n}": sound(n) for n in (1, 16)}
    ),
    "piper": File("rhasspy/piper-voices", VOICE, {f"{n}": phonemes(n) for n in (20, 100)}),
}


def forward(library: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    if library == "opsmith":
        import opsmith

        call = opsmith.load(folder / "dist").forward
        extras = [0] * (folder.name == "piper")  # its seed
        if folder.name == "silero":
            return lambda inputs: call(*inputs.values())[1]
        return lambda inputs: call(*inputs.values(), *extras)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda inputs: session.run(None, inputs)[-1]


def main(work: Path, names: list[str]) -> None:
    from huggingface_hub import hf_hub_download

    print("| model | library, kB | input | cores | ms | against ONNX Runtime | difference |")
    for name in names:
        (source, path, inputs), folder = FILES[name], work / name
        found = (
            hf_hub_download(source, path)
            if "/" in source
            else distribution(source).locate_file(path)
        )
        folder.mkdir()
        (folder / "model.onnx").symlink_to(found)
        build = "-m", "opsmith", "build", "model.onnx", "--target", "native", "-o", "dist"
        timed(sys.executable, *build, cwd=folder)
        size = (folder / "dist/libops.so").stat().st_size / 1e3
        for threads in (1, 2):
            turns = race(__file__, folder, threads, ("opsmith", "onnxruntime"), len(inputs))
            for label, (ours, theirs), errors in zip(
                inputs, turns.least, turns.errors, strict=True
            ):
                cells = f"{ours * 1e3:.3f} | {theirs / ours:.2f}x | {errors.max():.1e}"
                print(f"| {name} | {size:.0f} | {label} | {threads} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        place = Path(sys.argv[3])
        inputs = list(FILES[place.name].inputs.values())
        tolerance = 1 if "quantised" in place.name else 1e-3  # a last bit may change a level
        serve(forward(sys.argv[2], place, int(sys.argv[4])), inputs, place, tolerance)
    else:
        with tempfile.TemporaryDirectory() as work:
            main(Path(work), sys.argv[1:] or list(FILES))
