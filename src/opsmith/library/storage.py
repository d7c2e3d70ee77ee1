"""The two operators that speak of storage. A kernel knows only elements in C order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.ir.dtypes import BOOL
from opsmith.ir.layouts import Layout
from opsmith.schema.model import Schema


def _is_its_storage(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return bool(x.flags.c_contiguous)
    return hasattr(x, "storage_offset") and x.is_contiguous() and x.storage_offset() == 0


def check_storage(schema: Schema, values: Sequence[Any]) -> None:
    """Refuses a call whose storage is anything else."""
    name = schema.name.root
    if name.startswith("as_strided") and not _is_its_storage(values[0]):
        raise InvalidValueError(f"{name} needs a tensor in C order, at the start of its storage")
    is_new = name == "empty_strided" and not schema.outs and len(values[0]) == len(values[1])
    if is_new and Layout(0, values[0], values[1], BOOL).gaps:
        raise InvalidValueError(f"{name} gives only the strides of C order, not {values[1]}")
