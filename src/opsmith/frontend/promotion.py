"""Which dtype the operands of an operation meet in."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Protocol

import numpy as np

from opsmith.ir import dtypes
from opsmith.ir.dtypes import BFLOAT16, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, DType

KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Typed(Protocol):
    @property
    def type(self) -> DType: ...

    @property
    def weak(self) -> bool:
        """Whether it is a Python number, which changes a dtype only across kinds."""


@cache
def _numpy_pair(a: DType, b: DType) -> DType:
    if {a, b} == {FLOAT16, BFLOAT16}:
        return FLOAT32
    # bfloat16 holds the same integers as float16, so it takes the same place.
    stand_ins = (FLOAT16 if dtype is BFLOAT16 else dtype for dtype in (a, b))
    result = dtypes.as_dtype(np.promote_types(*(dtype.numpy for dtype in stand_ins)))
    return BFLOAT16 if result is FLOAT16 and BFLOAT16 in (a, b) else result


class Promotion:
    """NumPy 2's rules."""

    default_float = FLOAT64

    def pair(self, a: DType, b: DType) -> DType:
        return _numpy_pair(a, b)

    def common(self, operands: Sequence[Typed]) -> DType:
        strong = [operand.type for operand in operands if not operand.weak]
        weak = [operand.type for operand in operands if operand.weak]
        number = max(weak, key=lambda t: (KIND_ORDER[t.kind], t.kind == "u"), default=dtypes.BOOL)
        if not strong:
            return number
        result = reduce(self.pair, strong)
        if KIND_ORDER[number.kind] <= KIND_ORDER[result.kind]:
            return result
        return self.pair(result, COMPLEX64) if result.kind == "f" else self.default(number)

    def default(self, number: DType) -> DType:
        """The dtype of a Python number that meets no array of its kind."""
        return number

    def floating(self, operands: Sequence[Typed]) -> DType:
        """The float that a function such as `exp` computes integer operands in."""
        floats = [self.pair(operand.type, FLOAT16) for operand in operands if not operand.weak]
        widened = (
            all(o.type.kind == "b" for o in operands if not o.weak)
            and self.common(operands).kind != "b"
        )
        return reduce(self.pair, floats) if floats and not widened else FLOAT64


NUMPY = Promotion()
