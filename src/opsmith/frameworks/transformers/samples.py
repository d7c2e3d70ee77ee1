"""A model's inputs, as its own preprocessor makes them. Two unlike samples show what is dynamic."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers

from opsmith.errors import FileError

Inputs = dict[str, torch.Tensor]


def _text(source: str, model: Any, batch: int, scale: int) -> Inputs:
    """The tokenizer only says whether there are token types."""
    names = ["input_ids", "attention_mask"]
    with suppress(OSError, ValueError, TypeError, ImportError):
        names = transformers.AutoTokenizer.from_pretrained(source).model_input_names
    shape, count = (batch, 3 + 2 * scale), model.config.get_text_config().vocab_size
    ids = np.random.default_rng(0).integers(min(5, count - 1), min(count, 2000), shape)
    values = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {name: torch.tensor(values.get(name, ids * 0)) for name in names}


def _images(source: str, model: Any, batch: int, scale: int) -> Inputs:
    shape = batch, 200 + 100 * scale, 500 - 50 * scale, getattr(model.config, "num_channels", 3)
    pictures = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    processor: Any = transformers.AutoImageProcessor.from_pretrained(source)
    return dict(processor(list(pictures), return_tensors="pt"))


def _sound(source: str, model: Any, batch: int, scale: int) -> Inputs:
    extractor: Any = transformers.AutoFeatureExtractor.from_pretrained(source)
    rate = extractor.sampling_rate
    waves = np.random.default_rng(0).normal(0, 0.1, (batch, rate * scale))
    return dict(extractor(list(waves.astype(np.float32)), sampling_rate=rate, return_tensors="pt"))


_BY_MAIN_INPUT = {
    "input_ids": _text,
    "pixel_values": _images,
    "input_values": _sound,
    "input_features": _sound,
}


def _main_inputs(model: Any) -> list[str]:
    """One for each of its encoders, as a model of texts and images has two."""
    name, known = model.main_input_name, inspect.signature(model.forward).parameters
    parts = (getattr(x, "main_input_name", name) for x in model.children())
    return list(dict.fromkeys((name, *(x for x in parts if x in known))))


def samples(source: str, model: Any, is_batched: bool, longest: int | None) -> tuple[Inputs, Any]:
    """An example, and its dynamic shapes. A text has at most `longest` tokens."""
    inputs, shapes = Inputs(), dict[str, Any]()
    for name in (names := _main_inputs(model)):
        batch = torch.export.Dim(f"{name}_batch" if len(names) > 1 else "batch")
        own = _samples(source, model, name, batch if is_batched else None, longest)
        inputs, shapes = inputs | own[0], shapes | own[1]
    return inputs, shapes


def _samples(
    source: str, model: Any, name: str, batch: Any, longest: int | None
) -> tuple[Inputs, dict[str, Any]]:
    if not (make := _BY_MAIN_INPUT.get(name)):
        raise FileError(
            f"{source}: its input {name} is no text, image or sound; export it yourself"
        )
    try:
        first, second = (make(source, model, 1 + k * (batch is not None), k) for k in (1, 2))
    except (OSError, ValueError) as error:
        problem = f"a build needs its preprocessor, to learn the shape of {name}"
        raise FileError(f"{source}: {problem}: {error}") from None
    other = torch.export.Dim("length", max=longest) if make is _text else torch.export.Dim.AUTO
    shapes = {
        key: {d: other if d else batch for d, n in enumerate(x.shape) if n != second[key].shape[d]}
        for key, x in first.items()
    }
    return first, shapes
