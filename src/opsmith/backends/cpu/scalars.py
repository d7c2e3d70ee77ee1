"""Spells a procedure's sizes and scalars in C++."""

from collections.abc import Callable, Sequence

from opsmith.backends.cpp import literal, storage_type
from opsmith.backends.cpu import expressions
from opsmith.backends.cpu.expressions import Scope
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Node
from opsmith.ir.primitives import CAST, CONVERT, WHERE
from opsmith.ir.sizes import Atom, Call, Dim, Symbol

_ANY = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "complex": "{T}{{{0}, {1}}}",
    "real": "{0}.real",
    "imag": "{0}.imag",
}
_FLOATS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "sqrt": "__builtin_sqrt{f}({0})",
}
_INTEGERS = {
    # Signed overflow is undefined.
    "add": "{T}({U}({0}) + {U}({1}))",
    "subtract": "{T}({U}({0}) - {U}({1}))",
    "multiply": "{T}({U}({0}) * {U}({1}))",
    "negative": "{T}(-{U}({0}))",
    "abs": "{T}({0} < 0 ? -{U}({0}) : {0})",
    "minimum": "{1} < {0} ? {1} : {0}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "bitwise_invert": "{T}(~{0})",
    **{
        name: f"scalar::{name}<{{T}}>({{0}}, {{1}})"
        for name in ("floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift")
    },
}
_BY_KIND = {"f": _FLOATS, "i": _INTEGERS, "u": _INTEGERS, "b": {"bitwise_invert": "!{0}"}, "c": {}}


def type_of(dtype: DType) -> str:
    return "bool" if dtype is BOOL else storage_type(dtype.compute)


def number(value: float, dtype: DType) -> str:
    return f"{type_of(dtype)}({literal(value, dtype)})"


def loaded(dtype: DType, address: str) -> str:
    if dtype is BOOL:
        return f"get<u8>({address}) != 0"
    return f"get{'_half' * dtype.is_half}<{storage_type(dtype)}>({address})"


def stored(dtype: DType, address: str, value: str) -> str:
    kind = "u8" if dtype is BOOL else storage_type(dtype)
    return f"put{'_half' * dtype.is_half}<{kind}>({address}, {value});"


def spread(scope: Scope, dtype: DType, value: str) -> str:
    """A scalar in every lane."""
    if dtype.kind == "c":
        parts = (spread(scope, dtype.real, f"{value}.{part}") for part in ("real", "imag"))
        return f"complex({', '.join(parts)})"
    return f"splat<{scope.type(dtype)}>({'-' * (dtype is BOOL)}{value})"


def _template(node: Node) -> str | None:
    dtype, source = node.dtype, node.args[-1].dtype
    if node.op is WHERE:
        return "({0} & {1}) | (!{0} & {2})" if dtype is BOOL else "{0} ? {1} : {2}"
    if node.op in (CAST, CONVERT) and "b" not in (dtype.kind, source.kind):
        is_rounded = node.op is CAST and dtype.is_half
        if not is_rounded and not (source.kind == "f" and dtype.is_integer):
            return "{T}({0})"
    if node.op in (CAST, CONVERT) and source is BOOL and dtype.kind in "iuf":
        return "{T}({0})"
    return _ANY.get(node.op.name) or _BY_KIND[source.kind].get(node.op.name)


def has_scalar_form(node: Node) -> bool:
    """The compiler cannot vectorise a loop round one that has none."""
    return _template(node) is not None


def expression(node: Node, args: Sequence[str]) -> str:
    """What has no scalar form runs in one lane of a vector, and so gives the same bits."""
    dtype = node.dtype
    if template := _template(node):
        names = {"T": type_of(dtype), "U": "u64" if dtype.size == 8 else "u32"}
        return template.format(*args, **names, f="f" * (dtype.size < 8))
    width = expressions.widest([node, *node.args])
    size = "kVectorBytes" if node.op.name == "erf" else "16"  # whose tables fill a vector
    scope = Scope("", f"{size} / {width}", width)
    scope.names = {x: spread(scope, x.dtype, arg) for x, arg in zip(node.args, args, strict=True)}
    in_a_lane = f"({scope.expression(node)})[0]"
    if node.op in (CAST, CONVERT) and dtype.is_integer and node.args[0].dtype.kind == "f":
        (x,), (low, high) = args, (max(-(2**62), min(end, 2**62)) for end in dtype.bounds)
        is_outside = f"OPS_UNLIKELY(!(f64({x}) >= {low}.0 && f64({x}) <= {high}.0))"
        return f"({is_outside} ? {in_a_lane} : {type_of(dtype)}({x}))"
    return in_a_lane


class Sizes:
    """Spells the sizes of one statement. `lines` must come before what it spells."""

    def __init__(self, name_of: Callable[[Symbol], str], kind: str = "i64") -> None:
        self.name_of, self.kind = name_of, kind
        self.lines: list[str] = []
        self._calls: dict[Call, str] = {}

    def __call__(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self._number(dim)
        for call in sizes.calls(dim):
            if call not in self._calls:
                function = "larger" if call.op == "max" else "divided"
                value = f"{function}({self._sum(call.a)}, {self._sum(call.b)})"
                self._calls[call] = name = f"{self.kind[0]}{len(self._calls)}_"
                self.lines.append(f"const {self.kind} {name} = {value};")
        return self._sum(dim)

    def _number(self, value: int) -> str:
        return f"{self.kind}({max(-(2**63) + 1, min(value, 2**63 - 1))})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Call):
            return self._calls[atom]
        return self.name_of(atom) if self.kind == "i64" else f"f64({self.name_of(atom)})"

    def _sum(self, dim: Dim) -> str:
        terms = [
            " * ".join(
                [*map(self._atom, atoms), *[self._number(factor)] * (factor != 1 or not atoms)]
            )
            for atoms, factor in sizes.terms(dim).items()
        ]
        return f"({' + '.join(terms)})" if terms else self._number(0)
