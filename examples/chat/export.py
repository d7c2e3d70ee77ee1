"""Exports a language model with its key-value cache, by transformers' own recipe."""

from pathlib import Path
from typing import Any

import torch
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM


def export(model: Any, capacity: int, path: Path, last_only: bool = True) -> None:
    """Choosing the next token takes only the last one's logits, and they are costly."""
    model.generation_config.update(
        cache_implementation="static",
        use_cache=True,
        cache_config={"batch_size": 1, "max_cache_len": capacity},
    )
    hook = model.get_output_embeddings().register_forward_pre_hook(
        lambda _, given: given[0][:, -1:] if last_only else None
    )
    length = torch.export.Dim("length", max=capacity - 1)
    with hook:
        program = TorchExportableModuleForDecoderOnlyLM(
            model, batch_size=1, max_cache_len=capacity
        ).export(
            input_ids=torch.tensor([[1, 2, 3]]),
            cache_position=torch.arange(3),
            dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
            strict=True,
        )
    torch.export.save(program, path)
