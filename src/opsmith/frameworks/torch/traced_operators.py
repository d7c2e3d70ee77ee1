"""Operators that exist only in the graphs that PyTorch traces for us."""

from typing import Any

import torch

_library = torch.library.Library("opsmith_traced", "DEF")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, Scalar? scale=None, bool enable_gqa=False) "
    "-> Tensor"
)
_library.define("callback(int index, Tensor[] like, Tensor[] others) -> Tensor[]")  # type: ignore[no-untyped-call]
ATTENTION = torch.ops.opsmith_traced.scaled_dot_product_attention.default
CALLBACK = torch.ops.opsmith_traced.callback.default  # one of the trace's `callbacks`


def _attended(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
    shared = 3 if options.get("enable_gqa") else 2
    others = ((*x.shape[:-shared], *[1] * (shared - 2)) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-untyped-call]
    return query.new_empty((*batch, query.shape[-2], value.shape[-1]))


torch.library.register_fake(ATTENTION, _attended, lib=_library)
torch.library.register_fake(
    CALLBACK, lambda _, like, others: list(map(torch.empty_like, like)), lib=_library
)
