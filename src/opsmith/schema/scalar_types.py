"""PyTorch's names and numbers for dtypes."""

from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType

# A name's position is its number.
NAMES = (
    *("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "ComplexHalf"),
    *("ComplexFloat", "ComplexDouble", "Bool", "QInt8", "QUInt8", "QInt32", "BFloat16", "QUInt4x2"),
    *("QUInt2x4", "Bits1x8", "Bits2x4", "Bits4x2", "Bits8", "Bits16", "Float8_e5m2"),
    *("Float8_e4m3fn", "Float8_e5m2fnuz", "Float8_e4m3fnuz", "UInt16", "UInt32", "UInt64"),
    *(f"{sign}Int{bits}" for sign in ("U", "") for bits in range(1, 8)),
    *("Float8_e8m0fnu", "Float4_e2m1fn_x2"),
)
SUPPORTED: dict[str, DType] = {
    name: dtypes.as_dtype(ours)
    for name, ours in {
        **{"Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32"},
        **{"Long": "int64", "UInt16": "uint16", "UInt32": "uint32", "UInt64": "uint64"},
        **{"Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64"},
        **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    }.items()
}
NAME_OF = {dtype: name for name, dtype in SUPPORTED.items()}

_INTEGRAL = ("Byte", "Char", "Int", "Long", "Short")
_FLOATING, _COMPLEX = ("Float", "Double"), ("ComplexFloat", "ComplexDouble")
CLASSES = {
    "Integral": _INTEGRAL,
    "Floating": _FLOATING,
    "Complex": _COMPLEX,
    "All": _INTEGRAL + _FLOATING,
    "AllAndComplex": _INTEGRAL + _FLOATING + _COMPLEX,
    "FloatingAndComplex": _FLOATING + _COMPLEX,
}
