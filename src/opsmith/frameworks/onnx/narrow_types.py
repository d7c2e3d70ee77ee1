"""ONNX's element types. Those that no kernel has, such as float8 and int4, are held a byte each."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import dtypes
from opsmith.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from opsmith.ir.structural import Array

Type = np.dtype[Any]
_OURS = {x.numpy: x for x in dtypes.ALL}


class Coded(Value):
    """Bytes that stand for numbers of a narrow type. An integer's is its value."""

    __slots__ = ("stands_for",)

    def __init__(self, codes: Value, stands_for: Type) -> None:
        super().__init__(codes.node)
        self.stands_for = stands_for


def type_named(number: int) -> Type:
    known = number in TensorProto.DataType.values()
    if not known or number in (TensorProto.UNDEFINED, TensorProto.STRING):
        name = TensorProto.DataType.Name(number).lower() if known else f"type {number}"
        raise refusal(f"tensors of {name} are not supported")
    return helper.tensor_dtype_to_np_dtype(number)


def type_of(x: Value) -> Type:
    return x.stands_for if isinstance(x, Coded) else x.type.numpy


def is_integer(own: Type) -> bool:
    return "int" in own.name


def storage(own: Type) -> DType:
    return _OURS.get(own) or (INT8 if own.name.startswith("int") else UINT8)


def held(array: Array) -> Array:
    own = storage(array.dtype).numpy
    return array.astype(own, copy=False) if is_integer(array.dtype) else array.view(own)


def unheld(array: Array, own: Type) -> Array:
    return array.astype(own, copy=False) if is_integer(own) else array.view(own)


def typed(x: Value, own: Type) -> Value:
    return x if own in _OURS else Coded(x, own)


def decoded(x: Value) -> Value:
    """In a type that kernels have."""
    if not isinstance(x, Coded) or is_integer(x.stands_for):
        return Value(x.node)
    codes = np.arange(2 ** ml_dtypes.finfo(x.stands_for).bits)
    numbers = codes.astype(np.uint8).view(x.stands_for).astype(np.float32)
    return fn.take(numbers, Value(x.node), 0)


def _code(number: float, own: Type) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, np.float32).astype(own).view(np.uint8))


def _exponent_code(x: Value, saturate: bool, round_mode: str) -> Value:
    """For float8e8m0, which has only powers of two, and NaN."""
    x = abs(astype(x, FLOAT64))
    power = fn.floor(fn.log2(x))
    power = power - (fn.exp2(power) > x) + (fn.exp2(power + 1) <= x)
    fraction = x / fn.exp2(power)
    code = power + 127 + {"up": fraction > 1, "nearest": fraction >= 1.5, "down": 0}[round_mode]
    inside = fn.clip(code, 0, 254)
    return fn.where(fn.isnan(x) | ((code != inside) & (not saturate)), 255, inside)


def _float_code(x: Value, own: Type, saturate: bool) -> Value:
    """Rounds to the nearest, and ties to even."""
    info, x = ml_dtypes.finfo(own), astype(x, FLOAT64 if x.type is FLOAT64 else FLOAT32)
    size, most = fn.minimum(abs(x), 2 * float(info.max)), _code(float(info.max), own)
    # Beside a power of two, either exponent gives the same code.
    exponent = fn.maximum(fn.floor(fn.log2(size)), info.minexp)
    steps = fn.rint(size * fn.exp2(info.nmant - exponent))
    code = steps + (exponent - info.minexp) * 2**info.nmant
    code = fn.where(code > most, most if saturate else _code(math.inf, own), code)
    sign, has_negative_zero = 2 ** (info.bits - 1), _code(-0.0, own) != 0
    is_negative = fn.signbit(x) & (code < sign) & ((code > 0) | has_negative_zero)
    return fn.where(fn.isnan(x), _code(math.nan, own), fn.where(is_negative, code + sign, code))


def cast(x: Value, own: Type, saturate: bool = True, round_mode: str = "up") -> Value:
    if type_of(x) == own:
        return x
    x = decoded(x)
    if own in _OURS:
        return astype(x, own)
    if is_integer(own):
        low, count = ml_dtypes.iinfo(own).min, 2 ** ml_dtypes.iinfo(own).bits
        codes = ((astype(x, INT32) - low) & (count - 1)) + low
    elif ml_dtypes.finfo(own).nmant:
        codes = _float_code(x, own, saturate)
    else:
        codes = _exponent_code(x, saturate, round_mode)
    return Coded(astype(lift(codes), storage(own)), own)
