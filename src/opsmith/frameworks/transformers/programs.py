"""Loads a model from a folder or a hub, and exports it with the sizes that its kind has."""

import inspect
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from opsmith.errors import FileError, OpsmithError, TraceError, listing
from opsmith.frameworks.transformers.caches import BatchedDecoder, Decoder, Encoder
from opsmith.frameworks.transformers.samples import samples

_USUAL_CAPACITY = 2048
_LIMITS = "max_target_positions", "max_position_embeddings", "max_seq_len"  # in a configuration


def _brief(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400)


def _loaded(source: str) -> tuple[Any, set[str]]:
    """With the parameters that its files lack. No code of the folder's own runs."""
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise FileError(
            f"{source}: it is no folder or hub name of a transformers model: {_brief(error)}"
        ) from None
    names = [x for x in config.architectures or () if hasattr(transformers, x)]
    kind: Any = getattr(transformers, names[0]) if names else transformers.AutoModel
    try:
        model, found = kind.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:
        raise FileError(f"{source}: its weights cannot be read: {_brief(error)}") from None
    if unfit := sorted(x[0] for x in found["mismatched_keys"]):
        raise FileError(f"{source}: its config.json does not fit the shape of {listing(unfit)}")
    return model.eval().requires_grad_(False), set(found["missing_keys"])


def _limit(model: Any) -> int | None:
    found = (getattr(model.config.get_text_config(), name, None) for name in _LIMITS)
    return next((x for x in found if isinstance(x, int) and x > 0), None)


@contextmanager
def _last_logits(model: Any, last_only: bool) -> Iterator[None]:
    """Choosing the next token takes only the last one's logits, and they are costly."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, x: x[0][:, -1:] if last_only else None):
        yield


def _check_caches(decoder: Decoder | BatchedDecoder, found: Any, wanted: Any) -> None:
    """A build is only compared with the export, so this compares the logits that our caches give
    with the model's own. It leaves the decoder's empty."""
    bound = max(1e-3, 8 * torch.finfo(wanted.dtype).eps) * wanted.norm()
    if not (found - wanted).norm() <= bound:
        raise TraceError("with a cache of a fixed size it gives other logits; export it yourself")
    for buffer in decoder.own.buffers():
        buffer.zero_()


def _capacity(model: Any, asked: int | None) -> int:
    limit = _limit(model)
    if asked and limit and asked > limit:
        raise TraceError(f"--capacity is more than its {limit} positions")
    return asked or min(_USUAL_CAPACITY, limit or _USUAL_CAPACITY)


def _batched(model: Any, capacity: int, sequences: int, last_only: bool) -> dict[str, Any]:
    if model.config.is_encoder_decoder or not model.can_generate():
        raise TraceError("--sequences is for a decoder that has no encoder")
    decoder, ids = BatchedDecoder(model, capacity, sequences), torch.tensor([[5, 9, 7], [8, 6, 5]])
    positions, first = torch.arange(3).repeat(2, 1), torch.tensor(0)
    decoder(ids[:, :2], positions[:, :2], first)
    apart = torch.tensor([[2], [1]])  # the second sequence is a token behind
    found = decoder(ids.gather(1, apart), apart, first)[:, 0]
    _check_caches(decoder, found, model(ids).logits[[0, 1], [2, 1]])
    batch = torch.export.Dim("batch", max=sequences)
    shape = {0: batch, 1: torch.export.Dim("length", max=capacity - 1)}
    inputs = {"input_ids": ids, "cache_position": positions, "first": first}
    with _last_logits(model, last_only):
        shapes = {"input_ids": shape, "cache_position": shape, "first": None}
        return {"forward": _exported(decoder, inputs, shapes)}


def _generating(source: str, model: Any, capacity: int, last_only: bool) -> dict[str, Any]:
    programs, encoder, given = {}, None, dict[str, Any]()
    if model.config.is_encoder_decoder:
        given, shapes = samples(source, model, False, capacity - 1)
        name = model.main_input_name
        given = {name: given[name]}  # one sequence has no padding
        encoder = Encoder(model, given[name], capacity if shapes[name] else None)
        encoder(given[name])
    decoder, ids = Decoder(model, capacity, encoder), torch.tensor([[5, 9, 7]])
    pieces = decoder(ids[:, :2], torch.arange(2)), decoder(ids[:, 2:], torch.arange(2, 3))
    wanted = model(**given, **{"decoder_input_ids" if given else "input_ids": ids}).logits
    _check_caches(decoder, torch.cat(pieces, 1), wanted)
    if encoder:
        for buffer in encoder.cross.buffers():
            buffer.fill_(buffer.dtype is torch.bool)
        programs["encode"] = _exported(encoder, {"inputs": given[name]}, {"inputs": shapes[name]})
    length = torch.export.Dim("length", max=capacity - 1)
    inputs = {"input_ids": ids, "cache_position": torch.arange(3)}
    with _last_logits(model, last_only):
        program = _exported(
            decoder, inputs, {"input_ids": {1: length}, "cache_position": {0: length}}
        )
    return programs | {"decode" if encoder else "forward": program}


def _exported(module: Any, inputs: dict[str, Any], shapes: Any) -> Any:
    return torch.export.export(module, (), inputs, dynamic_shapes=shapes, strict=False)


@torch.no_grad()
def programs_of(
    model: Any,
    source: str = "",
    capacity: int | None = None,
    last_only: bool = True,
    sequences: int | None = None,
) -> dict[str, Any]:
    """By the names of their operators. `source` has its preprocessor."""
    if sequences:
        return _batched(model, _capacity(model, capacity), sequences, last_only)
    if model.can_generate():
        return _generating(source, model, _capacity(model, capacity), last_only)
    inputs, shapes = samples(source, model, True, capacity or _limit(model))
    model.config.use_cache = False
    known = inspect.signature(model.forward).parameters
    inputs = {name: inputs[name] for name in known if name in inputs}
    return {"forward": _exported(model, inputs, {name: shapes[name] for name in inputs})}


def exported(source: str, capacity: int | None, sequences: int | None) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        model, missing = _loaded(source)
        try:
            programs = programs_of(model, source, capacity, sequences=sequences)
        except FileError:
            raise
        except OpsmithError as error:
            raise TraceError(f"{source}: {error}") from None
        except Exception as error:
            raise TraceError(f"{source}: PyTorch cannot export it: {_brief(error)}") from None
    for program in programs.values():
        names = program.graph_signature.inputs_to_parameters
        used = (
            names.get(x.name, "").removeprefix("model.") for x in program.graph.nodes if x.users
        )
        if lacking := [x for x in used if x in missing]:
            raise FileError(f"{source}: its files lack {listing(lacking)}, which would be random")
    return programs
