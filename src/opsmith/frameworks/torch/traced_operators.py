"""Operators that exist only in the graphs that PyTorch traces for us."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as trees

from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value

library = torch.library.Library("opsmith_traced", "DEF")  # type: ignore[no-untyped-call]


def defined(schema: str) -> Any:
    return getattr(torch.ops.opsmith_traced, library.define(schema)).default  # type: ignore[no-untyped-call]


ATTENTION = defined(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, Scalar? scale=None, bool enable_gqa=False) "
    "-> Tensor"
)
# It runs one of the trace's `callbacks`.
CALLBACK = defined("callback(int index, Tensor[] like, Tensor[] others) -> Tensor[]")
# It gives `x`, or raises a RuntimeError if any of `failed` is set.
CHECKED = defined("checked(Tensor x, Tensor failed, str message) -> Tensor")
# The negative log-likelihood of each target, from padded targets.
CTC = defined(
    "ctc(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank) "
    "-> Tensor"
)


def later(function: Callable[..., Any], like: Sequence[Any], others: Any = ()) -> Any:
    """Tensors like these, which `function(like, others)` gives when the graph is imported."""
    leaves, structure = trees.tree_flatten(others)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def callback(own: list[Value], values: list[Value]) -> Any:
        found = iter(values)
        filled = (next(found) if isinstance(x, torch.Tensor) else x for x in leaves)
        return function(own, trees.tree_unflatten(list(filled), structure))

    current().python.callbacks.append(callback)
    with torch._C.DisableTorchFunction():
        return CALLBACK(len(current().python.callbacks) - 1, list(like), tensors)


def _attended(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
    shared = 3 if options.get("enable_gqa") else 2
    others = ((*x.shape[:-shared], *[1] * (shared - 2)) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-untyped-call]
    return query.new_empty((*batch, query.shape[-2], value.shape[-1]))


def _checked(x: torch.Tensor, failed: torch.Tensor, message: str) -> torch.Tensor:
    if failed.any():
        raise RuntimeError(message)
    return x.clone()


torch.library.register_kernel(CHECKED, None, _checked, lib=library)
torch.library.register_fake(CHECKED, lambda x, *_: torch.empty_like(x), lib=library)
torch.library.register_fake(CTC, lambda x, *_: x.new_empty(x.shape[1]), lib=library)
torch.library.register_fake(ATTENTION, _attended, lib=library)
torch.library.register_fake(
    CALLBACK, lambda _, like, others: list(map(torch.empty_like, like)), lib=library
)
