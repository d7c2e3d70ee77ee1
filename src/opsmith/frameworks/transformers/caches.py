"""A generating model as modules whose buffers are its caches, and so become a library's state."""

# PyTorch and transformers document some names that start with an underscore.
# ruff: noqa: SLF001

import inspect
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from opsmith.errors import TraceError


def _cache_name(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _pairs(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    kinds = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
    if not all(type(x) in kinds and x.keys is not None for x in cache.layers):
        raise TraceError("its cache is not keys and values for each layer; export it yourself")
    return [(x.keys, x.values) for x in cache.layers]


def _filled(model: Any, **inputs: Any) -> Any:
    """Its own kind of cache, after a call."""
    found = model(**inputs, use_cache=True)
    return next(x for x in found.values() if isinstance(x, cache_utils.Cache))


def _static(pairs: list[Any], length: Any) -> Any:
    """A cache over these buffers, of which `length` positions are in use."""
    layers: list[Any] = []
    for keys, values in pairs:
        layers.append(layer := cache_utils.StaticLayer(keys.shape[2]))
        layer.keys, layer.values, layer.cumulative_length = keys, values, length.clone()
        layer.batch_size, layer.device, layer.is_initialized = 1, keys.device, True
    return cache_utils.Cache(layers)


class _Buffers(torch.nn.Module):
    """Keys and values like a cache's, with room for `capacity` positions."""

    def __init__(self, cache: Any, capacity: int, sequences: int = 1) -> None:
        super().__init__()
        self.count = len(pairs := _pairs(cache))
        for k, pair in enumerate(pairs):
            for name, x in zip(("keys", "values"), pair, strict=True):
                room = x.new_zeros(sequences, x.shape[1], capacity, x.shape[3])
                self.register_buffer(f"{name}{k}", room, persistent=False)

    def pairs(self) -> list[Any]:
        return [(getattr(self, f"keys{k}"), getattr(self, f"values{k}")) for k in range(self.count)]


class Encoder(torch.nn.Module):
    """It leaves each decoder layer's keys and values for cross-attention in `cross`."""

    def __init__(self, model: Any, inputs: torch.Tensor, capacity: int | None) -> None:
        """Without a capacity, its result always has the length that it has for these inputs."""
        super().__init__()
        self.model = model
        encoded, cache = self._encoded(inputs)
        length = capacity or encoded.shape[1]
        self.cross, self.shape = _Buffers(cache, length), (1, length, encoded.shape[2])
        mask = torch.ones(1, length, dtype=torch.bool) if capacity else None
        self.cross.register_buffer("mask", mask, persistent=False)

    def _encoded(self, inputs: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The decoder works them out for a first token. Nothing else of that call is kept."""
        encoded, token = self.model.get_encoder()(inputs), torch.zeros(1, 1, dtype=torch.int64)
        cache = _filled(self.model, encoder_outputs=encoded, decoder_input_ids=token)
        return encoded[0], cache.cross_attention_cache

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        encoded, cache = self._encoded(inputs)
        for rooms, pair in zip(self.cross.pairs(), _pairs(cache), strict=True):
            for room, x in zip(rooms, pair, strict=True):
                room[:, :, : x.shape[2]] = x
        if (mask := self.cross.get_buffer("mask")) is not None:
            mask.copy_(torch.arange(mask.shape[1]) < encoded.shape[1])
        return encoded


class Decoder(torch.nn.Module):
    """It takes one sequence's new tokens and their positions, which follow one another."""

    def __init__(self, model: Any, capacity: int, encoder: Encoder | None = None) -> None:
        super().__init__()
        self.model, self.cross = model, encoder and encoder.cross
        self._shape, self._name = encoder and encoder.shape, _cache_name(model)
        cache = _filled(model, **self._inputs(torch.zeros(1, 1, dtype=torch.int64)))
        self.own = _Buffers(cache.self_attention_cache if encoder else cache, capacity)

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        if not (self.cross and self._shape):
            return {"input_ids": ids}
        # With a full cache for cross-attention, only the shape of the encoder's result counts.
        empty: Any = torch.zeros(self._shape, dtype=self.model.dtype)
        encoded, mask = BaseModelOutput(empty), self.cross.get_buffer("mask")
        given = {"decoder_input_ids": ids, "encoder_outputs": encoded}
        return given if mask is None else {**given, "attention_mask": mask}

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> torch.Tensor:
        cache = _static(self.own.pairs(), cache_position[0])
        if self.cross:
            cross: Any = cache_utils.DynamicCache()
            for k, (keys, values) in enumerate(self.cross.pairs()):
                cross.update(keys, values, k)
                cross.layers[k].keys, cross.layers[k].values = keys, values  # and not copies
            cache = cache_utils.EncoderDecoderCache(cache, cross)
        found = self.model(**self._inputs(input_ids), **{self._name: cache}, use_cache=True)
        return found.logits  # type: ignore[no-any-return]


class _Rows(cache_utils.StaticLayer):  # type: ignore[no-untyped-call]
    """Some sequences of a layer's cache. Each is written at its own positions."""

    def __init__(self, pair: Any, first: int, positions: torch.Tensor) -> None:
        super().__init__(pair[0].shape[2])
        self._pair, self._first, self._positions = pair, first, positions
        self.keys, self.values = self._in_use()
        self.is_initialized = True

    def _in_use(self) -> Any:
        return tuple(x.narrow(0, self._first, self._positions.shape[0]) for x in self._pair)

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> Any:
        rows = torch.arange(self._positions.shape[0])[:, None] + self._first
        for room, x in zip(self._pair, (key_states, value_states), strict=True):
            room[rows, :, self._positions] = x.transpose(1, 2)
        return self._in_use()


class BatchedDecoder(torch.nn.Module):
    """It has a cache for each sequence. A call's rows are the sequences from `first` on."""

    def __init__(self, model: Any, capacity: int, sequences: int) -> None:
        super().__init__()
        self.model, self._capacity, self._sequences = model, capacity, sequences
        cache = _filled(model, input_ids=torch.zeros(1, 1, dtype=torch.int64))
        self.own = _Buffers(cache, capacity, sequences)
        # One mask serves all layers, so no layer's window may hide anything.
        window = min(getattr(x, "sliding_window", capacity) for x in cache.layers)
        if window < capacity:
            raise TraceError(f"with --sequences, --capacity is at most its window of {window}")

    def forward(self, input_ids: Any, cache_position: Any, first: Any) -> torch.Tensor:
        room = self._sequences - input_ids.shape[0]
        torch._assert_async((first >= 0) & (first <= room), "the state has no such sequences")
        # The export takes a batch to have 2 rows or more. It would conclude from a plain bound
        # that the last sequence is never the first.
        start = torch.sym_min(torch.sym_max(first.item(), 0), room)  # type: ignore[no-untyped-call]
        torch._check(start >= 0)  # type: ignore[no-untyped-call]
        cache = cache_utils.Cache([_Rows(x, start, cache_position) for x in self.own.pairs()])
        mask = torch.arange(self._capacity) <= cache_position[:, None, :, None]
        if self.model.config._attn_implementation != "sdpa":
            mask = torch.where(mask, 0.0, -torch.inf)
        given = {"position_ids": cache_position, _cache_name(self.model): cache}
        found = self.model(input_ids, attention_mask=mask, use_cache=True, **given)
        return found.logits  # type: ignore[no-any-return]
