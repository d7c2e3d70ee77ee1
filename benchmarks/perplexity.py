"""What rounding costs a language model: its perplexity with each of some builds' options.

The text is the first 256 tokens of four pages of Python's language reference. The example is three
tokens, and the calibration is this project's licence.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from turns import timed

import opsmith

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
BUILDS = ("--weights int4", "--weights int4 --calibrate text.npz", "--weights int8")
PAGES, TOKENS = ("execmodel", "objects", "import", "formatstrings"), 256


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()

    def forward(self, x: Any) -> Any:
        return self.model(torch.as_tensor(x), use_cache=False).logits


def main(name: str, work: Path) -> None:
    model = Logits(name)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def encoded(text: str, count: int) -> Any:
        return np.array(tokenizer.encode(" ".join(text.split()))[: count * TOKENS])

    pages = [encoded(topics[page], 1) for page in PAGES]

    def perplexity(forward: Any) -> float:
        logits = torch.cat([torch.as_tensor(forward(ids[None]))[0, :-1] for ids in pages])
        wanted = torch.from_numpy(np.concatenate([ids[1:] for ids in pages]))
        return float(torch.nn.functional.cross_entropy(logits, wanted).exp())

    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    np.savez(work / "text.npz", x=encoded(licence, 7).reshape(-1, 1, TOKENS))
    example, dims = (torch.tensor([[1, 2, 3]]),), ({1: torch.export.Dim("length", max=1023)},)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=dims), work / "model.pt2")
    exact, count = perplexity(model), sum(x.numel() for x in model.parameters())
    print(f"{name}: {exact:.2f} in float32", flush=True)
    for flags in BUILDS:
        build = "-m", "opsmith", "build", "model.pt2", "--target", "native", "-o", "dist"
        timed(sys.executable, *build, *flags.split(), cwd=work)
        found = perplexity(opsmith.load(work / "dist").forward)
        bits = 8 * (work / "dist/ops.weights").stat().st_size / count
        print(f"{flags}: {found:.2f}, {found / exact - 1:+.1%}, at {bits:.1f} bits", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for key in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            main(MODELS[key], Path(folder))
