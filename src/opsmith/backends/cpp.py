"""The spellings that C++ and CUDA C++ share."""

import math

from opsmith.ir.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from opsmith.ir.graph import Node
from opsmith.ir.structural import Fold

_ESCAPED = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]


def string(text: str | bytes) -> str:
    """A C string literal."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    lines = (data[start : start + 2000] for start in range(0, len(data) or 1, 2000))
    return "\n".join('"' + "".join(map(_ESCAPED.__getitem__, line)) + '"' for line in lines)


def element_type(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.size}"


def storage_type(dtype: DType) -> str:
    if dtype.kind == "c":
        return f"Complex<{element_type(dtype.real)}>"
    return {BOOL: "Bool", FLOAT16: "Half", BFLOAT16: "BFloat"}.get(dtype) or element_type(dtype)


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        if math.isfinite(number):
            return repr(float(number))  # the shortest text that reads back exactly
        return ("-" if math.copysign(1, number) < 0 else "") + (
            "kNan" if number != number else "kInf"
        )
    if dtype is BOOL:
        return str(-int(number))
    return (
        f"{number}" if abs(number) < 2**31 else f"{element_type(dtype)}({int(number) % 2**64}ull)"
    )


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def fold_of(node: Node) -> Fold:
    assert isinstance(node.op, Fold)
    return node.op


def fold_primitive(fold: Node) -> str:
    return fold_of(fold).combine.name


def fold_identity(fold: Node) -> float:
    return fold_of(fold).identity(fold.dtype)
