"""Which dtype the operands of an operation meet in."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, Protocol

import numpy as np

from opsmith.frontend.tracing.ambient import Ambient
from opsmith.ir import dtypes
from opsmith.ir.dtypes import BFLOAT16, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, DType

KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Typed(Protocol):
    @property
    def type(self) -> DType: ...

    @property
    def weak(self) -> bool:
        """Whether it is a Python number, which changes a dtype only across kinds."""

    @property
    def has_dims(self) -> bool:
        """Whether it stands for an array that is not 0-d."""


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

    name = "numpy"
    default_float = FLOAT64
    counts_bools_as = dtypes.INT8
    wraps_numbers = False  # a Python integer that does not fit its tensor's dtype
    ambient: Ambient | None = None  # of the call, once there is one

    def __reduce__(self) -> Any:
        return (torch_rules, (self.ambient,)) if self.ambient else self.name.upper()

    def as_torch(self) -> "Promotion":
        """PyTorch's rules, with this caller's default dtype and nothing else of its state."""
        if self.ambient is None or self.default_float is FLOAT32:
            return TORCH
        return torch_rules(Ambient(default_float=self.default_float))

    def can_store(self, result: DType, out: DType) -> bool:
        """The `same_kind` rule."""
        signed_into_unsigned = (result.kind, out.kind) == ("i", "u")
        return KIND_ORDER[result.kind] <= KIND_ORDER[out.kind] and not signed_into_unsigned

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

    def quotient(self, operands: Sequence[Typed]) -> DType:
        """The float that integers are divided in."""
        return FLOAT64 if all(operand.weak for operand in operands) else self.default_float

    def floating(self, operands: Sequence[Typed]) -> DType:
        """The float that a function such as `exp` computes integer operands in."""
        floats = [self.pair(operand.type, FLOAT16) for operand in operands if not operand.weak]
        widened = (
            all(o.type.kind == "b" for o in operands if not o.weak)
            and self.common(operands).kind != "b"
        )
        return reduce(self.pair, floats) if floats and not widened else FLOAT64


class TorchPromotion(Promotion):
    """PyTorch's rules, which serve Paddle too."""

    name = "torch"
    counts_bools_as = dtypes.INT64
    wraps_numbers = True

    def __init__(self, ambient: Ambient | None = None) -> None:
        self.ambient, self.default_float = ambient, (ambient or Ambient()).default_float

    def can_store(self, result: DType, out: DType) -> bool:
        return KIND_ORDER[result.kind] <= KIND_ORDER[out.kind]

    def pair(self, a: DType, b: DType) -> DType:
        low, high = sorted((a, b), key=lambda dtype: KIND_ORDER[dtype.kind])
        return high if low.kind in "biu" and high.kind in "fc" else _numpy_pair(a, b)

    def common(self, operands: Sequence[Typed]) -> DType:
        """Arrays outrank 0-d tensors, and those numbers. A lower rank counts only by its kind."""
        tensors = [operand for operand in operands if not operand.weak]
        if not tensors:
            return super().common(operands)
        ranks = (
            [tensor.type for tensor in tensors if tensor.has_dims],
            [tensor.type for tensor in tensors if not tensor.has_dims],
            [self.default(operand.type) for operand in operands if operand.weak],
        )
        *higher, result = (reduce(self.pair, rank) for rank in ranks if rank)
        for dtype in reversed(higher):
            if KIND_ORDER[result.kind] <= KIND_ORDER[dtype.kind]:
                result = dtype
            elif dtype.kind == "f":
                result = self.pair(dtype, COMPLEX64)
        return result

    def default(self, number: DType) -> DType:
        pair = COMPLEX128 if self.default_float is FLOAT64 else COMPLEX64
        return {"f": self.default_float, "c": pair}.get(number.kind, number)

    def floating(self, operands: Sequence[Typed]) -> DType:
        return FLOAT64 if all(operand.weak for operand in operands) else self.default_float


class JaxPromotion(Promotion):
    """JAX's rules. Unless `x64` is on, its adapter narrows a result of 64 bits."""

    name = "jax"
    counts_bools_as = dtypes.INT32
    wraps_numbers = True
    pair = TorchPromotion.pair

    def __init__(self, x64: bool) -> None:
        self.x64, self.default_float = x64, FLOAT64 if x64 else FLOAT32

    def __reduce__(self) -> Any:
        return jax_rules, (self.x64,)

    def default(self, number: DType) -> DType:
        narrow = {"f": FLOAT32, "c": COMPLEX64}.get(number.kind, dtypes.INT32)
        return number if self.x64 else narrow

    def floating(self, operands: Sequence[Typed]) -> DType:
        is_wide = self.x64 and self.common(operands).size == 8
        return FLOAT64 if is_wide or all(operand.weak for operand in operands) else FLOAT32

    quotient = floating


jax_rules = cache(JaxPromotion)
NUMPY, TORCH = Promotion(), TorchPromotion()
torch_rules = cache(TorchPromotion)
ANY_TORCH_CALL = torch_rules(Ambient("torch", is_guess=True))
