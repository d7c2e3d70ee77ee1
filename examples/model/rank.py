"""Downloads MiniLM, builds it into out/, and ranks sentences by their likeness to a question.

It needs torch and transformers. main.c then runs the same library:

    cc main.c -Iout/dist out/dist/libminilm.a -lm -lpthread -o out/main
    out/main out/dist/minilm.weights 101 7592 102
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import opsmith as ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my program run faster?",
    "The bread needs another ten minutes in the oven.",
    "Profile the code first, and then optimise its hottest loop.",
    "Trains run less often on Sundays.",
]


def export(model, path):
    names = ("input_ids", "attention_mask")
    example = {name: torch.ones(2, 8, dtype=torch.int64) for name in names}
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(names, dims))
    torch.export.save(program, path)


def main():
    out, model = Path(__file__).parent / "out", AutoModel.from_pretrained(NAME).eval()
    out.mkdir(exist_ok=True)
    export(model, out / "model.pt2")
    command = ["build", "model.pt2", "--name", "minilm", "-o", "dist"]
    subprocess.run([sys.executable, "-m", "opsmith", *command], cwd=out, check=True)

    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="np")
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    hidden, _ = ops.load(out / "dist").forward(ids, mask)
    with torch.no_grad():
        wanted = model(torch.tensor(ids), torch.tensor(mask))[0].numpy()
    print(f"\nIt differs from PyTorch by at most {np.abs(hidden - wanted).max():.1e}.\n")

    vectors = (hidden * mask[..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for likeness, sentence in sorted(
        zip(vectors @ vectors[0], SENTENCES, strict=True), reverse=True
    ):
        print(f"{likeness:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
