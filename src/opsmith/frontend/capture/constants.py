"""`ops.constant`: arrays that cannot change, and so need no guard on their contents."""

import weakref
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.registry import ADAPTERS, framework_of
from opsmith.frontend.tracing import labels
from opsmith.ir.constants import FrozenBytes, frozen
from opsmith.ir.dtypes import as_dtype

_tensors: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def constant(array: Any, /) -> Any:
    """A frozen copy of an array. A body that captures it has it compiled in: packed for matmul
    once, and folded with other constants. It is a read-only NumPy array, or a tensor for one of
    PyTorch's."""
    if (name := framework_of(array)) == "torch":
        copy = array.detach().clone()
        _tensors[id(copy)] = copy
        return copy
    if labels.labels_of(array, "constant"):
        raise ArgumentError("constant: its labels would be lost; pass np.asarray(x)")
    with own_errors("constant"):
        plain = ADAPTERS[name].to_array(array) if name else np.asarray(array)
        return frozen(plain.astype(as_dtype(plain.dtype).numpy, copy=False))


def is_constant(array: Any) -> bool:
    return _tensors.get(id(array)) is array or FrozenBytes.under(array) is not None
