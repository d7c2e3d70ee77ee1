"""Downloads DistilGPT2, builds it into out/, and checks its logits against PyTorch's."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from rank import export
from transformers import AutoModelForCausalLM, AutoTokenizer

import opsmith as ops

NAME = "distilbert/distilgpt2"


def main():
    out = Path(__file__).parent / "out"
    out.mkdir(exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False).eval()
    export(model, out / "gpt2.pt2")
    command = ["build", "gpt2.pt2", "--name", "gpt2", "--target", "native", "-o", "gpt2"]
    subprocess.run([sys.executable, "-m", "opsmith", *command], cwd=out, check=True)

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer("The quickest way to cross the river is by", return_tensors="pt")
    logits = ops.load(out / "gpt2").forward(**{name: x.numpy() for name, x in tokens.items()})
    with torch.no_grad():
        wanted = model(**tokens).logits.numpy()
    error, largest = np.abs(logits - wanted).max(), np.abs(wanted).max()
    print(f"\nLogits of up to {largest:.0f} differ from PyTorch's by at most {error:.1e}.")
    print("The next word is", tokenizer.decode(logits[0, -1].argmax()).strip())


if __name__ == "__main__":
    main()
