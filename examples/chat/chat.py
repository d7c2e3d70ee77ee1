"""Answers a question with a built language model. The first run builds it."""

import argparse
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import opsmith as ops

CAPACITY = 2048


def built(name: str, weights: str, *options: str) -> Path:
    folder = Path(f"{Path(name).name}-{weights}{''.join(options)}").absolute()
    if not folder.exists():
        command = ["opsmith", "build", name, "--name", "chat", "--weights", weights, "-o", folder]
        command += ["--capacity", str(capacity_of(name)), *options]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
    return folder


def capacity_of(name: str) -> int:
    return int(min(CAPACITY, transformers.AutoConfig.from_pretrained(name).max_position_embeddings))


def prompt_of(tokenizer: Any, text: str) -> list[int]:
    if tokenizer.chat_template:
        turn = {"role": "user", "content": text}
        text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template))


def generate(model: Any, prompt: Sequence[int], top_k: int, seed: int) -> Iterator[int]:
    random, state, tokens, position = np.random.default_rng(seed), model.new_state(), prompt, 0
    while True:
        positions = np.arange(position, position := position + len(tokens))
        logits = model.forward(np.array([tokens]), positions, state=state)[0, -1]
        best = np.argpartition(logits, -top_k)[-top_k:]
        tokens = [int(best[np.argmax(logits[best] / 0.7 + random.gumbel(size=top_k))])]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--top-k", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=200, help="the most that it may answer with")
    given = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.model)
    prompt = prompt_of(tokenizer, given.question)
    if not 0 < len(prompt) < (capacity := capacity_of(given.model)):
        parser.error(f"the question has {len(prompt)} tokens, and may have 1 to {capacity - 1}")
    model = ops.load(built(given.model, given.weights))
    print("tokens for main.c:", tokenizer.eos_token_id, *prompt, file=sys.stderr)
    streamer = transformers.TextStreamer(tokenizer)
    turns = range(min(given.tokens, capacity - len(prompt)))
    for _, token in zip(turns, generate(model, prompt, given.top_k, given.seed), strict=False):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
