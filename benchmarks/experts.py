"""Built models against eager PyTorch: indexed writes to a cache, and mixtures of experts.

Both run in this process, in turns, with a thread for each core. Arguments pick cases by name.
"""

import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from fairness import environment
from torch import nn

import opsmith as ops
from opsmith.cli.build import build

Case = tuple[str, nn.Module, list[tuple[torch.Tensor, ...]]]  # the first inputs are the example


class Cache(nn.Module):
    """16 slots of 8 heads, 2048 positions and 64 channels: 64 MB."""

    def __init__(self, in_a_view: bool) -> None:
        super().__init__()
        self.in_a_view = in_a_view
        self.keys = nn.Buffer(torch.zeros(*[2, 8] if in_a_view else [16], 8, 2048, 64))

    def forward(self, v: torch.Tensor, slot: torch.Tensor, pos: torch.Tensor) -> torch.Tensor:
        (self.keys[1] if self.in_a_view else self.keys)[slot, :, pos] = v
        return v.sum((1, 2))


class GatheredExperts(nn.Module):
    """Each token takes 2 of 8 experts' weights by index."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(512, 8)
        self.up = nn.Parameter(torch.randn(8, 1024, 512) / 23)
        self.down = nn.Parameter(torch.randn(8, 512, 1024) / 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shares, chosen = self.router(x).softmax(-1).topk(2)
        hidden = torch.einsum("ti,teoi->teo", x, self.up[chosen]).relu()
        return (torch.einsum("teo,teio->tei", hidden, self.down[chosen]) * shares[..., None]).sum(1)

    def by_expert(self, x: torch.Tensor) -> torch.Tensor:
        """As eager code would have it, which then copies no weights."""
        shares, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            own = (x[rows] @ self.up[expert].T).relu() @ self.down[expert].T
            total.index_add_(0, rows, own * shares[rows, ranks, None])
        return total


class Mixtral(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1000}
        self.model = transformers.MixtralModel(transformers.MixtralConfig(**sizes))

    def forward(self, ids: torch.Tensor) -> Any:
        return self.model(ids[None], use_cache=False).last_hidden_state


def cases() -> Iterator[Case]:
    rows = [(torch.randn(n, 8, 64), torch.arange(n) % 8, torch.arange(n)) for n in (8, 512)]
    yield "cache[slot, :, pos] = v", Cache(False), rows
    yield "cache[1][slot, :, pos] = v", Cache(True), rows
    yield "gathered experts", GatheredExperts(), [(torch.randn(n, 512),) for n in (16, 1, 256)]
    yield "Mixtral", Mixtral(), [(torch.randint(1000, (n,)),) for n in (16, 1, 256)]


def least_times(*calls: Callable[[], Any]) -> list[float]:
    best = [np.inf] * len(calls)
    for _ in range(7):
        for k, call in enumerate(calls):
            end = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < end:
                call()
                best[k] = min(best[k], time.perf_counter() - start)
    return best


def race(name: str, model: Any, inputs: list[tuple[torch.Tensor, ...]], folder: Path) -> None:
    dynamic = [{0: torch.export.Dim("tokens", max=1024)}] * len(inputs[0])
    program = torch.export.export(copy.deepcopy(model), inputs[0], dynamic_shapes=dynamic)
    torch.export.save(program, folder / "model.pt2")
    build(folder / "dist", [folder / "model.pt2"], target="native")
    built = ops.load(folder / "dist")
    state = {"state": built.new_state()} if isinstance(model, Cache) else {}
    for given in sorted(inputs, key=lambda own: len(own[0])):
        ours = partial(built.forward, *(x.numpy() for x in given), **state)
        theirs = partial(getattr(model, "by_expert", model), *given)
        np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
        own, eager = least_times(ours, theirs)
        cells = name, len(given[0]), f"{own * 1e3:.3f}", f"{eager * 1e3:.3f}", f"{eager / own:.2f}x"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    # Not as for "torch", whose binding of this thread would hold ours to one core too.
    if (wanted := environment("opsmith", len(os.sched_getaffinity(0)))) != os.environ:
        os.execve(sys.executable, sys.orig_argv, wanted)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print("| case | tokens | opsmith, ms | eager, ms | speed |")
    for name, model, inputs in cases():
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as work:
                race(name, model.eval(), inputs, Path(work))
