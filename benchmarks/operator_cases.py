"""Draws a call of each operator of `ops.aten` and of each NumPy function that has a rule, at sizes
that models use. `operator_rows.py` says how each is called."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import NAMES, Array, Case, Random
from operator_rows import ATEN, NUMPY, UNTIMED, VIEWS

import opsmith as ops
from opsmith.frontend.array.library_calls import is_known
from opsmith.frontend.tracing.functions import FUNCTIONS, traits_of

NUMPY_HOMES = {"np": np, "np.linalg": np.linalg, "np.lib.stride_tricks": np.lib.stride_tricks}
# Elements of a call that stays in the caches, and of one that does not.
SIZES = (1 << 17, 1 << 19), (1 << 22, 1 << 23)
PRODUCTS = 1 << 29  # in a matmul or a convolution, at most
# Elementwise operators that take only integers, or only some floats.
ON_INTEGERS = re.compile(r"bitwise|shift|invert|gcd|lcm")
ON_BOTH = re.compile(
    r"(abs\w*|add|r?sub\w*|mul\w*|neg\w*|m..imum|clamp\w*|where|relu|sign|square|floor_divide|"
    r"remainder|fmod|divmod|eq|ne|[lg][te]|(less|greater|not)?_?equal|less|greater|masked_fill)$"
)
ON_UNIT = re.compile(r"log|sqrt|a(rc)?(sin|cos|tanh)|pow|div|mod|remainder|reciprocal|shift")
WITHOUT_GRADIENT = re.compile(r"is|eq|ne$|[lg][te]$|logical|bitwise|signbit|floor_div|.*backward")
# The backend has no graph to compile for these, or leaves them to PyTorch by design.
NOT_IN_BACKEND = re.compile(r"rand|dropout|scalar|empty|full|ones|zero|arange|fill\.|_copy$")
FROM_DATA = re.compile(r"masked_select|nonzero|repeat_interleave|argwhere|bincount")
MAY_GIVE_VIEWS = "asarray asanyarray ascontiguousarray diag meshgrid real imag".split()
WRITERS = {"copyto", "fill_diagonal", "put_along_axis"}


class Draw(Random):
    """The names that a row uses."""

    def __init__(self, seed: str, kinds: str, is_aten: bool) -> None:
        super().__init__(seed)
        weights = {"float32": 4 * bool({*"fs"} & {*kinds}), "bfloat16": 2 * ("f" in kinds)}
        self.dtype = self.among(weights | {"int32": "i" in kinds, "int64": "i" in kinds})
        self.is_plain, self.is_aten, self.arrays = self.random() < 0.6, is_aten, list[Array]()
        self.fixed: list[str] = []  # the arrays that have no gradient
        count, pick = self.between(*self.choice(SIZES)), self.pick
        c, h = self.choice([(3, 224), (32, 112), (64, 56), (96, 56), (128, 28), (256, 14)])
        t, d = pick(64, 128, 196, 512), pick(384, 768, 1024)
        n, b = max(count // (c * h * h), 1), max(count // (t * d), 1)
        shapes = {"I": (n, c, h, h), "T": (b, t, d), "M": (b * t, d), "V": (count,)}
        whole = shapes[pick("I", "T", "M")]
        dim = pick(1, 1, 2, 3) if len(whole) == 4 else pick(len(whole) - 1, len(whole) - 1, 0, 1)
        dim = dim if whole[dim] > 1 else 1
        dims = pick([2, 3], [0, 2, 3], [1]) if len(whole) == 4 else [dim]
        cols, taps, stride = pick(384, 768, 3072), pick(1, 3, 3, 7), pick(1, 1, 2)
        groups, outs = (c, c) if c > 3 and taps > 1 and self.random() < 0.4 else (1, pick(32, 96))
        taps = 3 if taps == 7 and c // groups > 3 else taps
        batch = min(n, max(PRODUCTS // (h * h * outs * c // groups * taps**2), 1))
        rows = min(pick(4, 16, b * t, b * t), PRODUCTS // (d * cols))
        sizes = dict(n=n, c=c, h=h, w=h, b=b, t=t, d=d, m=b * t, dim=dim, dims=dims, A=whole)
        sizes |= dict(rows=rows, cols=cols, taps=taps, stride=stride, groups=groups, outs=outs)
        makers = {x: getattr(self, x) for x in "x unit near_one mask index distinct pick".split()}
        self.names = shapes | sizes | makers | {"F": (batch, c, h, h), "gcd": math.gcd}

    def pick(self, *choices: Any) -> Any:
        return self.choice(choices)

    def x(
        self, shape: tuple[int, ...], plain: bool = False, fixed: bool = False, **fields: Any
    ) -> str:
        layout = "channels last" if len(shape) > 3 else "transposed"
        layout = "C" if plain or self.is_plain or len(shape) < 2 else layout
        fields = {"dtype": self.dtype, "values": "normal"} | fields
        self.arrays.append(Array(shape, layout=layout, **fields))
        self.fixed += NAMES[len(self.arrays) - 1] * fixed
        return NAMES[len(self.arrays) - 1]

    def unit(self, shape: tuple[int, ...], **options: Any) -> str:
        return self.x(shape, values="unit", below=8, **options)

    def near_one(self, shape: tuple[int, ...]) -> str:
        return f"({self.x(shape)} * 0.01 + 1)"

    def mask(self, shape: tuple[int, ...]) -> str:
        return self.x(shape, dtype="bool")

    def index(self, bound: int, shape: tuple[int, ...]) -> str:
        return self.x(shape, dtype="int64", below=bound)

    def distinct(self, bound: int, count: int) -> str:
        return self.x((count,), dtype="int64", below=bound, values="distinct")

    def filled(self, row: str, name: str) -> str:
        return eval(f'f"""{row}"""', self.names | {"name": name})


def _elementwise_kinds(name: str) -> str:
    floats = "f" + "g" * (not WITHOUT_GRADIENT.match(name))
    return "i" if ON_INTEGERS.search(name) else floats + "i" * bool(ON_BOTH.match(name))


def _operand(name: str) -> str:
    shift = " + 1" * ("cosh" in name and name.startswith("a"))
    return ("{unit(A)}" if ON_UNIT.search(name) else "{x(A)}") + shift


def _elementwise_row(schema: Any) -> str:
    name, texts = schema.name.qualified.removeprefix("aten::").partition(".")[0], []
    for argument in schema.arguments:
        kind = str(argument.type)
        if argument.name in ("condition", "mask") or name.startswith("logical"):
            texts.append("{mask(A)}")
        elif kind.startswith("Tensor"):
            texts.append(_operand(name))
        elif argument.default is None or name == "clamp":
            texts.append(f"{argument.name}={ {'bool': False}.get(kind, 2) }")
    return ", ".join(texts)


def _rows(table: dict[str, str], kinds: str = "") -> Iterator[tuple[str, str, str]]:
    for key, row in table.items():
        names, _, own = key.partition(": ")
        yield from ((name, own or kinds, row) for name in names.split())


def aten_operators() -> dict[str, list[Any]]:
    """The functional overloads under each name."""
    found: dict[str, list[Any]] = {}
    for schema in ops.aten.schemas:
        if not any(argument.writes for argument in schema.arguments):
            name = schema.name.qualified.removeprefix("aten::").partition(".")[0]
            found.setdefault(name, []).append(schema)
    return found


def aten_rows() -> dict[str, tuple[str, str, str]]:
    """For each operator: its overload, its dtypes and its row."""
    operators, groups = aten_operators(), ops.aten._catalog.groups  # noqa: SLF001
    pointwise = {x.name for g in groups if g.has_tag("pointwise") for x in g.variants.values()}
    rows = {}
    for name, schemas in operators.items():
        if own := [x for x in schemas if x.name.qualified in pointwise]:
            schema = max(own, key=lambda x: sum("Tensor" in str(a.type) for a in x.arguments))
            overload = schema.name.qualified.removeprefix("aten::")
            rows[name] = overload, _elementwise_kinds(name), _elementwise_row(schema)
    for overload, kinds, row in _rows(VIEWS, "fi"):
        name, dot, rest = overload.partition(".")
        rows[name] = overload, f"{kinds}v", row
        rows[f"{name}_copy"] = f"{name}_copy{dot}{rest}", kinds, row
    rows |= {row[0].partition(".")[0]: row for row in _rows(ATEN)}
    return {name: row for name, row in rows.items() if name in operators}


def numpy_functions() -> dict[str, str]:
    """Those that have a rule, each with its module."""
    return {
        name: label
        for label, home in reversed(NUMPY_HOMES.items())
        for name in sorted(FUNCTIONS.keys() - UNTIMED)
        if is_known(getattr(home, name, None)) or (home is np and hasattr(home, name))
    }


def numpy_rows() -> dict[str, tuple[str, str]]:
    rows = {}
    for name in numpy_functions():
        if isinstance(function := getattr(np, name, None), np.ufunc):
            operand = "{mask(A)}" if name.startswith("logical") else _operand(name)
            kinds = _elementwise_kinds(name).replace("f", "s").replace("g", "")
            rows[name] = kinds, ", ".join([operand] * function.nin)
    return rows | {name: (kinds, row) for name, kinds, row in _rows(NUMPY)}


def _aten_case(seed: int, overload: str, kinds: str, row: str) -> Case:
    draw, name = Draw(f"{seed} {overload}", kinds, True), overload.partition(".")[0]
    formula = f"aten.{overload}{'.default' * (name == overload)}({draw.filled(row, name)})"
    formula = f"read({formula})" if "v" in kinds or name == "dropout" else formula
    formula = f"aten.fill.Scalar({formula}, 1)" if "empty" in name else formula
    backward = "g" in kinds and "float" in draw.dtype and draw.random() < 0.4
    for own in draw.fixed * backward:
        formula = re.sub(rf"\b{own}\b", f"{own}.detach()", formula)
    is_one_call = formula.count("aten.") == 1 and not re.search(r"read|seed| [+*] 1\b", formula)
    ways = {"compile": 6, "jit": 2 * (not backward), "backend": 2, "built": is_one_call > backward}
    ways["backend"] *= not ("v" in kinds or NOT_IN_BACKEND.search(overload))
    if FROM_DATA.match(name) or not draw.arrays or "scalar" in name:
        ways = {"jit": 1}
    kind = "elementwise" if row not in (*ATEN.values(), *VIEWS.values()) else "aten"
    return Case(kind, formula, formula, tuple(draw.arrays), 0, draw.among(ways), backward)


def _numpy_case(seed: int, name: str, home: str, kinds: str, row: str) -> Case:
    draw = Draw(f"{seed} np.{name}", kinds, False)
    arguments, _, theirs = draw.filled(row, name).partition(" | ")
    formula = f"{home}.{name}({arguments})"
    theirs = "" if theirs == "-" else f"torch.{theirs or f'{name}({arguments})'}"
    if name in WRITERS:
        formula = f"written({home}.{name}, {arguments})"
    elif "empty" in name:
        formula, theirs = f"filled({formula})", f"{theirs}.fill_(1)"
    elif traits_of(name).views or name in MAY_GIVE_VIEWS:
        formula, theirs = f"read({formula})", theirs and f"read({theirs})"
    way = "jit" if FROM_DATA.search(name) else draw.among({"compile": 2, "jit": 1})
    kind = "elementwise" if isinstance(getattr(np, name, None), np.ufunc) else "numpy"
    return Case(kind, formula, theirs, tuple(draw.arrays), 0, way)


def operator_cases(seed: int) -> list[Case]:
    homes = numpy_functions()
    return [
        *(_aten_case(seed, *row) for row in aten_rows().values()),
        *(_numpy_case(seed, name, homes[name], *row) for name, row in numpy_rows().items()),
    ]
