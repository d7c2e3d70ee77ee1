"""Which of PyTorch's operators are first rewritten in terms of those that we have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table

from opsmith.frameworks.torch import resizes
from opsmith.frameworks.torch.derivatives import decomposed
from opsmith.frameworks.torch.importer import is_random, lowering, name_of
from opsmith.frameworks.torch.rules import (  # noqa: F401 (they fill the table)
    algebra,
    corrections,
    counting,
    layers,
    ranking,
    special,
)
from opsmith.frameworks.torch.rules.table import LEFT_TO_PYTORCH, RULES
from opsmith.frontend.tracing.trace import current, is_tracing

# PyTorch has rules for these, but leaves them out of its table for Core ATen.
_OTHERS = """native_batch_norm native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
    linalg_vector_norm _batch_norm_with_update _batch_norm_no_update batch_norm_backward
    _batch_norm_with_update_functional _addmm_activation addmv dist tril_indices triu_indices
    rrelu_with_noise_backward""".split()
# It has no rule for the operators `<<` and `>>`, which are these under other names.
_SHIFTS = {"__lshift__": torch.bitwise_left_shift, "__rshift__": torch.bitwise_right_shift}
_OURS: dict[Any, Callable[..., Any]] = resizes.RULES | RULES
_in_backend = ContextVar("in_backend", default=False)


def _is_better_whole(target: Any) -> bool:
    """A rule would hold all of attention's scores, or draw other numbers than eager code does."""
    draws = is_random(target) and target not in _OURS
    return name_of(target).startswith("_scaled_dot_product") or draws


@cache
def rules() -> dict[Any, Any]:
    found: dict[Any, Any] = {
        t: rule for t, rule in decomposition_table.items() if name_of(t) in _OTHERS
    }
    found |= _core_aten_decompositions_post_autograd() | _OURS
    for name, shift in _SHIFTS.items():
        overloads = getattr(torch.ops.aten, name)
        found |= dict.fromkeys((overloads.Tensor, overloads.Scalar), shift)
    return {
        target: rule
        for target, rule in found.items()
        if getattr(target, "namespace", None) == "aten"
        and not (target._schema.is_mutable or _is_better_whole(target) or lowering(target))
    }


@cache
def table(for_backend: bool = False) -> dict[Any, Any]:
    """For PyTorch's tracers."""
    return {
        target: partial(decomposed, target, rule)
        for target, rule in rules().items()
        if not (for_backend and target in LEFT_TO_PYTORCH)
    }


@contextmanager
def in_backend() -> Iterator[None]:
    token = _in_backend.set(True)
    try:
        yield
    finally:
        _in_backend.reset(token)


def _early(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_for_us = _in_backend.get() or (is_tracing() and current().foreign)
    return (ours if is_for_us else theirs)(*args, **kwargs)


# PyTorch's tracers apply some of its rules before autograd, whatever their table says. Ours take
# their place there, but only while the tracing is for us.
for _target, _rule in _OURS.items():
    for _key in {DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd} & {
        *_target.py_kernels
    }:
        _target.py_kernels[_key] = partial(_early, _rule, _target.py_kernels[_key])
        _target._dispatch_cache.clear()
