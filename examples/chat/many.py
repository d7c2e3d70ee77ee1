"""Answers several questions at once. Each call of the model adds a token to every answer."""

import argparse
import time
from typing import Any

import numpy as np
import transformers
from chat import built, capacity_of, prompt_of

import opsmith as ops

THINGS = "rainbows", "tides", "magnets", "vaccines", "jet engines", "bees", "tax", "hash tables"


def answer(model: Any, prompts: list[list[int]], count: int) -> tuple[Any, float]:
    """The likeliest `count` tokens after each prompt, and how many it made in a second."""
    state, tokens = model.new_state(), np.empty((len(prompts), count), np.int64)
    for k, prompt in enumerate(prompts):
        logits = model.forward(np.array([prompt]), np.arange(len(prompt))[None], k, state=state)
        tokens[k, 0] = logits.argmax()
    positions, began = np.array([[len(prompt)] for prompt in prompts]), time.perf_counter()
    for step in range(count - 1):
        logits = model.forward(tokens[:, step, None], positions + step, 0, state=state)
        tokens[:, step + 1] = logits[:, 0].argmax(-1)
    return tokens, tokens[:, 1:].size / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=[f"Explain {x}." for x in THINGS])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--tokens", type=int, default=64, help="the most in each answer")
    given = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.model)
    prompts = [prompt_of(tokenizer, text) for text in given.questions]
    if (room := capacity_of(given.model) - max(map(len, prompts))) < given.tokens:
        parser.error(f"the longest question leaves room for {max(room, 0)} tokens")
    model = ops.load(built(given.model, given.weights, f"--sequences={max(len(prompts), 2)}"))
    answers, together = answer(model, prompts, max(given.tokens, 2))
    for question, own in zip(given.questions, answers.tolist(), strict=True):
        end = [*own, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        print(f"> {question}\n{tokenizer.decode(own[:end])}\n")
    _, alone = answer(model, prompts[:1], max(given.tokens, 2))
    print(f"{together:.0f} tokens a second: {together / alone:.1f}x the {alone:.0f} of one alone")


if __name__ == "__main__":
    main()
