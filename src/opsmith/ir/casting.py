"""A cast of NumPy's values that agrees with the kernels'."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsmith.ir.dtypes import DType


def cast(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """`astype`, with the cases that C leaves undefined filled in as the kernels do."""
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    bits = 64 if dtype.size == 8 or dtype.name == "uint32" else 32
    top = 2**64 - 1 if dtype.name == "uint64" else 2 ** (bits - 1) - 1

    def saturate(x: float) -> int:
        return 0 if x != x else int(max(min(x, top), -(2 ** (bits - 1)))) % 2**64

    wrapped = np.array([saturate(x) for x in values.ravel().tolist()], np.uint64)
    return wrapped.reshape(values.shape).astype(dtype.numpy)
