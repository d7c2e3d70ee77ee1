"""Builds image and speech models with a dynamic batch, and compares them with ONNX Runtime.

It downloads three of them. MobileNetV2 has random weights. Name some to run only those. The
builds have the default convolutions, unless `--winograd` is given.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from turns import compare, serve, timed

SHAPES = {
    "resnet": (3, 224, 224),
    "mobilenet": (3, 224, 224),
    "vit": (3, 224, 224),
    "whisper": (80, 3000),
}
BATCHES = (1, 8)


def example(name: str, batch: int) -> Any:
    return np.random.default_rng(0).standard_normal((batch, *SHAPES[name]), np.float32)


def model_of(name: str) -> Any:
    import torch
    import transformers

    if name == "whisper":
        return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    if name != "mobilenet":
        hub = {"resnet": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}[name]
        return transformers.AutoModelForImageClassification.from_pretrained(hub).eval()
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():  # statistics that keep the activations near 1
        module.momentum = 1.0
    model(torch.from_numpy(example(name, 4)))
    return model.eval()


def export(name: str, folder: Path) -> None:
    """Both files, and eager's results, which each library must match."""
    import torch

    torch.set_grad_enabled(False)
    model, x = model_of(name), torch.from_numpy(example(name, 2))
    for index, batch in enumerate(BATCHES):
        np.save(folder / f"{index}.npy", model(torch.from_numpy(example(name, batch)))[0])
    program = torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},)
    )
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, (x,), folder / "model.onnx", verbose=False)


def forward(library: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    if library == "opsmith":
        import opsmith

        return opsmith.load(folder / "dist").forward  # type: ignore[no-any-return]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def main(folder: Path, flags: list[str]) -> list[float]:
    export(folder.name, folder)
    cold = os.environ | {"OPSMITH_CACHE_DIR": str(folder / "cache")}
    build = ("-m", "opsmith", "build", "model.pt2", "--name", "model", "-o", "dist", *flags)
    seconds = timed(sys.executable, *build, cwd=folder, env=cold)
    size = (folder / "dist/libmodel.so").stat().st_size
    method = "Winograd's" if flags else "direct"
    print(f"\n{folder.name}, with {method} convolutions:")
    print(f"{size:,} bytes, built in {seconds:.0f} s with an empty cache")
    labels, libraries = [f"batch {batch}" for batch in BATCHES], ("opsmith", "onnxruntime")
    return [x for threads in (1, 2) for x in compare(__file__, folder, threads, libraries, labels)]


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        place = Path(sys.argv[3])
        inputs = [example(place.name, batch) for batch in BATCHES]
        serve(forward(sys.argv[2], place, int(sys.argv[4])), inputs, place, 2e-3)
    else:
        ratios, chosen = [], [word for word in sys.argv[1:] if word == "--winograd"]
        for own in [word for word in sys.argv[1:] if word not in chosen] or SHAPES:
            with tempfile.TemporaryDirectory() as work:
                (place := Path(work, own)).mkdir()
                ratios += main(place, chosen)
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x"
        )
