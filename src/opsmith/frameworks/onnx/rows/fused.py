"""The fused operators that ONNX Runtime's optimiser leaves in a file."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from opsmith.frameworks.onnx.operands import (
    scalar,
)
from opsmith.frameworks.onnx.rows import layers, quantised
from opsmith.frameworks.onnx.rows.recurrent import activations_of
from opsmith.frameworks.onnx.rows.reductions import layer_norm, rms_norm
from opsmith.frameworks.onnx.table import MICROSOFT, row, with_options_of
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.attention import attention
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import part
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT32, INT64
from opsmith.ir.sizes import Dim
from opsmith.library.aten import views as aten_views
from opsmith.library.aten.common import (
    counted,
    has_rank,
    same_shape,
)


def _plus(x: Value, *others: Value | None) -> Any:
    return reduce(operator.add, (own for own in others if own is not None), x)


def _refuse(**given: Any) -> None:
    for name in (name for name, x in given.items() if isinstance(x, Value) or x):
        raise refusal(f"its {name} is not supported")


row(MICROSOFT + "BiasGelu")(lambda x, bias: fn.gelu(x + bias))
row(MICROSOFT + "FastGelu")(lambda x, bias=None: fn.gelu(_plus(x, bias), approximate="tanh"))
row(MICROSOFT + "QuickGelu")(lambda x, *, alpha=1.702: x * fn.sigmoid(alpha * x))


@row(MICROSOFT + "FusedMatMul")
def _fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    a, b = (
        views.moveaxis(x, 0, -2) if own else x for x, own in ((a, transBatchA), (b, transBatchB))
    )
    a, b = (x.mT if own and x.ndim > 1 else x for x, own in ((a, transA), (b, transB)))
    return layers.matmul(a, b) if alpha == 1 else layers.matmul(a, b) * alpha


def _activated(x: Value, name: str, numbers: Sequence[float]) -> Any:
    if name == "Clip":
        return fn.clip(x, *numbers)
    return next(activations_of([name], numbers[:1], numbers[1:]))(x) if name else x


@row(MICROSOFT + "FusedConv")
@with_options_of(layers.conv)
def _fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Any:
    return _activated(_plus(layers.conv(x, w, bias, **options), z), activation, activation_params)


@row(MICROSOFT + "FusedGemm")
@with_options_of(layers.gemm)
def _fused_gemm(
    *inputs: Value,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **options: Any,
) -> Any:
    numbers = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(layers.gemm(*inputs, **options), activation, numbers)


@row(MICROSOFT + "SkipLayerNormalization")
def _skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Any = None,
    bias: Any = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Any, ...]:
    return *layer_norm(total := _plus(x, skip, bias), scale, shift, epsilon=epsilon), total


@row(MICROSOFT + "SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    return rms_norm(total := _plus(x, skip, bias), scale, epsilon=epsilon), None, None, total


@row(MICROSOFT + "EmbedLayerNormalization")
def _embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    places = counted(ids.node.shape[1]) if position_ids is None else position_ids
    pairs = (words, ids), (positions, places), (segments, segment_ids)
    rows = (
        indexing.take(x, indexing.not_negative(at), 0)
        for x, at in pairs
        if x is not None and at is not None
    )
    total = _plus(*rows)
    lengths = views.filled(ids.shape[:1], 0, INT32) if mask is None else fn.sum(mask == 1, 1)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], astype(lengths, INT32), total


def _heads(x: Value, count: int) -> Value:
    """From (batch, length, features) to (batch, heads, length, features)."""
    return views.swapaxes(views.reshape(x, (*x.node.shape[:2], count, -1)), 1, 2)


def _joined(x: Value) -> Value:
    batch, heads, length, width = x.node.shape
    return views.reshape(views.swapaxes(x, 1, 2), (batch, length, heads * width))


def _visible_keys(mask: Value, batch: Dim, count: Dim) -> Value:
    """A mask has a flag for each key, or for each query and key, or says where the keys end."""
    if mask.ndim > 1:
        has_rank(mask, "the mask", 2, 3)
        return views.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    same_shape(mask, (batch,), "the mask")
    return lift(counted(count) < views.expand_dims(mask, (1, 2, 3)))


def _attend(
    qkv: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    q, k, v = qkv
    (batch, _, rows, _), count = q.node.shape, k.node.shape[2]
    added = (
        None
        if mask is None
        else fn.where(_visible_keys(mask, batch, count), astype(0, q.type), mask_filter_value)
    )
    if unidirectional:
        is_past = counted(count) <= counted(rows, 1) + from_dim(count - rows)
        added = fn.where(is_past, astype(0, q.type) if added is None else added, -math.inf)
    added = bias if added is None else _plus(added, bias)
    return _joined(attention(q, k, v, added, scale or None, False, False))


def _self_attention(
    projected: Value, given: Sequence[Any], num_heads: int, widths: Sequence[int], **options: Any
) -> tuple[Value, Value]:
    mask, past, bias = given
    pieces = (
        aten_views.split_with_sizes(projected, widths, 2)
        if widths
        else indexing.split(projected, 3, 2)
    )
    q, k, v = (_heads(x, num_heads) for x in pieces)
    if past is not None:
        k, v = views.concat([past[0], k], 2), views.concat([past[1], v], 2)
    present = views.stack([k, v]) if k.node.shape == v.node.shape else k
    return _attend((q, k, v), mask, bias, **options), present


@row(MICROSOFT + "Attention")
@with_options_of(_attend)
def _attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Value, Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    given = mask, past, attention_bias
    return _self_attention(_plus(x @ w, bias), given, num_heads, qkv_hidden_sizes, **options)


@row(MICROSOFT + "QAttention")
@with_options_of(_attend)
def _quantised_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_point: Value | None = None,
    w_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value]:
    projected = quantised.matmul_to_float(x, w, x_scale, w_scale, x_point, w_point, bias)
    return _self_attention(projected, (mask, past, None), num_heads, (), **options)


@row(MICROSOFT + "MultiHeadAttention")
@with_options_of(_attend)
def _multi_head_attention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, ...]:
    """Keys and values of rank 4 have their heads and their bias already."""
    has_rank(q, "the query", 3)
    width, found = q.node.shape[2], []
    for index, (x, past) in enumerate(((q, None), (k, past_key), (v, past_value))):
        if x.ndim == 3:
            own = None if bias is None else part(bias, 0, index * width, x.node.shape[2])
            x = _heads(_plus(x, own), num_heads)
        found.append(x if past is None else views.concat([past, x], 2))
    return _attend(found, mask, attention_bias, **options), *found[1:]


def _rotated(x: Value, places: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`x` has heads, and `places` a position for each of its rows."""
    half = cos.node.shape[1]
    c, s = (
        views.expand_dims(indexing.take(own, indexing.not_negative(places), 0), -3)
        for own in (cos, sin)
    )
    a, b = (part(x, 3, k, half, 2) if interleaved else part(x, 3, k * half, half) for k in (0, 1))
    pair = views.stack([a * c - b * s, b * c + a * s], 4 if interleaved else 3)
    rotated, rest = views.reshape(pair, (*x.node.shape[:3], 2 * half)), x.node.shape[3] - 2 * half
    return rotated if rest == 0 else views.concat([rotated, part(x, 3, 2 * half, rest)], 3)


@row(MICROSOFT + "RotaryEmbedding")
def _rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    count: Any = (
        num_heads
        if rotary_embedding_dim
        else sizes.floordiv(x.node.shape[-1], 2 * cos.node.shape[1])
    )
    own = x if x.ndim == 4 else _heads(x, count)
    if rotary_embedding_dim:
        cos, sin = (part(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    if places.ndim < 2:  # where the first row is
        places = scalar(places) + counted(own.node.shape[2])
    result = _rotated(own, places, cos, sin, interleaved)
    return result if x.ndim == 4 else _joined(result)


@row(MICROSOFT + "GroupQueryAttention")
def _grouped_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
) -> tuple[Value, ...]:
    """For a cache that grows. Sequences may be shorter than it only in a first call, by padding."""
    _refuse(softcap=softcap, smooth_softmax=smooth_softmax == 1)
    if k is None or v is None:
        counts = num_heads, kv_num_heads, kv_num_heads
        q, k, v = aten_views.split_with_sizes(_heads(q, sum(counts)), counts, 1)
    else:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    rows, before = q.node.shape[2], 0 if past_key is None else past_key.node.shape[2]
    lengths, total = views.reshape(last_keys, (-1, 1, 1, 1)) + 1, from_dim(before + rows)
    is_whole = fn.all((lengths == total) | (astype(from_dim(before), INT64) == 0))
    problem = "its cache must be full, and grow by the new keys"
    insist(is_whole & (scalar(total_length) == total), located(problem))
    places = counted(rows) + from_dim(before)
    if do_rotary:
        assert cos is not None and sin is not None
        q, k = (_rotated(x, places, cos, sin, rotary_interleaved) for x in (q, k))
    if past_key is not None and past_value is not None:
        k, v = views.concat([past_key, k], 2), views.concat([past_value, v], 2)
    age = places[:, None] - counted(before + rows)
    is_seen = (age >= 0) & (counted(before + rows) < lengths)
    is_seen = is_seen if local_window_size < 0 else is_seen & (age < local_window_size)
    return _joined(attention(q, k, v, is_seen, scale or None, False, True)), k, v
