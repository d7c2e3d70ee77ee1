"""The types that annotate a compiled function's tensors."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opsmith.errors import ArgumentError, InvalidValueError, own_errors
from opsmith.ir.dtypes import DType, as_dtype


class DimVar:
    """A dimension: `DimVar(4096)` is fixed, and `DimVar("N", min=1)` is any size within bounds.

    Variables with the same name are the same size throughout a signature.
    """

    def __init__(
        self, name_or_size: str | int, /, min: int | None = None, max: int | None = None
    ) -> None:
        with own_errors("DimVar"):
            self.name = name_or_size if isinstance(name_or_size, str) else None
            self.min = 0 if min is None else operator.index(min)
            self.max: float = math.inf if max is None else operator.index(max)
            size = self.min if isinstance(name_or_size, str) else operator.index(name_or_size)
        if not 0 <= self.min <= size <= self.max:
            raise InvalidValueError(f"no size fits DimVar({name_or_size!r}, min={min}, max={max})")
        if self.name is None:
            self.min = self.max = size

    def __repr__(self) -> str:
        return str(self.min) if self.name is None else self.name


class DTypeVar:
    """One of several dtypes. The tensors that share the variable share the dtype."""

    def __init__(self, name: str, /, *dtypes: Any) -> None:
        if not isinstance(name, str) or not dtypes:
            raise ArgumentError('DTypeVar takes a name and dtypes, as in DTypeVar("T", "float32")')
        self.name = name
        self.dtypes = tuple(dict.fromkeys(map(as_dtype, dtypes)))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, init=False, repr=False)
class Tensor:
    """A tensor's shape and dtype. A leading `...` stands for any batch dimensions."""

    shape: tuple[DimVar, ...]
    dtype: DType | DTypeVar
    batched: bool

    def __init__(self, shape: Iterable[Any], dtype: Any) -> None:
        with own_errors("Tensor"):
            dims = list(shape)
        batched = bool(dims) and dims[0] is ...
        if any(dim is ... for dim in dims[batched:]):
            raise InvalidValueError("only the first dimension of a Tensor may be `...`")
        variables = tuple(d if isinstance(d, DimVar) else DimVar(d) for d in dims[batched:])
        object.__setattr__(self, "shape", variables)
        object.__setattr__(self, "dtype", dtype if isinstance(dtype, DTypeVar) else as_dtype(dtype))
        object.__setattr__(self, "batched", batched)

    @property
    def dims(self) -> str:
        return f"[{', '.join(['...'] * self.batched + list(map(repr, self.shape)))}]"

    def __repr__(self) -> str:
        return f"Tensor({self.dims}, {self.dtype})"
