"""Keeps in a traced graph what PyTorch's tracer would lose or take apart."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

_library = torch.library.Library("opsmith_traced", "DEF")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, Scalar? scale=None, bool enable_gqa=False) "
    "-> Tensor"
)
ATTENTION = torch.ops.opsmith_traced.scaled_dot_product_attention.default


def _attended(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
    shared = 3 if options.get("enable_gqa") else 2
    others = ((*x.shape[:-shared], *[1] * (shared - 2)) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-untyped-call]
    return query.new_empty((*batch, query.shape[-2], value.shape[-1]))


torch.library.register_fake(ATTENTION, _attended, lib=_library)


class Spellings(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            func = ATTENTION
        elif func is torch.Tensor.contiguous:  # the tracer's tensors are contiguous already
            func, kwargs = torch.clone, {"memory_format": torch.contiguous_format, **kwargs}
        return func(*args, **kwargs)
