"""What a schema means. Printing any part gives its canonical text."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

DEFAULT_NAMESPACE = "aten"
NAMED_VALUES = {"None": None, "True": True, "False": False, "Mean": 1, "Sum": 2}
_ASSIGNING = ("add", "sub", "mul", "div", "mod", "pow", "lshift", "rshift", "and", "xor", "or")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "f": "\f", "v": "\v"}


class Kind(StrEnum):
    FUNCTIONAL = "functional"
    INPLACE = "inplace"
    MUTABLE = "mutable"
    OUT = "out"


@dataclass(frozen=True)
class Alias:
    """Which memory a tensor shares, as in `Tensor(a!)` or `Tensor(a -> *)`."""

    before: tuple[str, ...]
    writes: bool = False
    after: tuple[str, ...] = ()

    def __str__(self) -> str:
        after = f" -> {'|'.join(self.after)}" if self.after else ""
        return f"{'|'.join(self.before)}{'!' * self.writes}{after}"


@dataclass(frozen=True)
class Type:
    base: str
    wrappers: tuple[str, ...] = ()  # "?", "[]" or "[2]", innermost first

    def __str__(self) -> str:
        return self.base + "".join(self.wrappers)

    @property
    def has_tensors(self) -> bool:
        return self.base == "Tensor"

    @property
    def is_optional(self) -> bool:
        return self.wrappers[-1:] == ("?",)

    @property
    def is_list(self) -> bool:
        return any(wrapper != "?" for wrapper in self.wrappers)

    @property
    def inner(self) -> "Type":
        return Type(self.base, self.wrappers[:-1])


TENSOR = Type("Tensor")


def _value(text: str) -> Any:
    if text[0] in "\"'":
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text[1:-1])
    if text[0] == "[":
        return tuple(
            map(_value, re.findall(r""""(?:\\.|[^"])*"|'(?:\\.|[^'])*'|[^,]+""", text[1:-1]))
        )
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    if text[0] in "-+.0123456789" or text in ("inf", "nan"):
        return float(text)
    return NAMED_VALUES.get(text, text)


@dataclass(frozen=True)
class Argument:
    """An argument, or a result. Only a result may lack a name."""

    name: str | None
    type: Type
    alias: Alias | None = None
    default: str | None = None  # as it is written
    keyword_only: bool = False

    def __str__(self) -> str:
        alias = f"({self.alias})" if self.alias else ""
        text = self.type.base + alias + "".join(self.type.wrappers)
        name = f" {self.name}" if self.name else ""
        return text + name + ("" if self.default is None else f"={self.default}")

    @staticmethod
    def output(name: str, kind: Type, letter: str = "a") -> "Argument":
        return Argument(name, kind, Alias((letter,), True), None, keyword_only=True)

    @property
    def writes(self) -> bool:
        return self.alias is not None and self.alias.writes

    @property
    def is_out(self) -> bool:
        return self.keyword_only and self.writes

    @property
    def default_value(self) -> Any:
        return None if self.default is None else _value(self.default)


@dataclass(frozen=True)
class Name:
    namespace: str | None
    operator: str
    overload: str = ""

    def __str__(self) -> str:
        namespace = f"{self.namespace}::" if self.namespace else ""
        return namespace + self.operator + (f".{self.overload}" if self.overload else "")

    @property
    def qualified(self) -> str:
        """With its namespace, as selections spell it."""
        return str(replace(self, namespace=self.namespace or DEFAULT_NAMESPACE))

    @property
    def _is_dunder(self) -> bool:
        return re.fullmatch("__[^_]+__", self.operator) is not None

    @property
    def is_inplace(self) -> bool:
        if self._is_dunder:
            return self.operator[2] == "i" and self.operator[3:-2] in _ASSIGNING
        return self.operator.endswith("_") and len(self.operator) > 1

    @property
    def root(self) -> str:
        """The name that an operator's variants share."""
        if self.is_inplace:
            return f"__{self.operator[3:]}" if self._is_dunder else self.operator[:-1]
        return self.operator.removesuffix("_functional") or self.operator


@dataclass(frozen=True, repr=False)
class Schema:
    """An operator's signature in PyTorch's notation."""

    name: Name
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]

    @staticmethod
    def parse(text: str) -> "Schema":
        """Reads a signature with any spacing."""
        from opsmith.schema.parser import parse_schema  # the parser builds this module's types

        return parse_schema(text)

    def __str__(self) -> str:
        parts = [str(a) for a in self.arguments if not a.keyword_only]
        if keywords := [str(a) for a in self.arguments if a.keyword_only]:
            parts += ["*", *keywords]
        returns = ", ".join(map(str, self.returns))
        returns = returns if len(self.returns) == 1 else f"({returns})"
        return f"{self.name}({', '.join(parts)}) -> {returns}"

    def __repr__(self) -> str:
        return f"Schema.parse({str(self)!r})"

    @cached_property
    def outs(self) -> tuple[Argument, ...]:
        return tuple(a for a in self.arguments if a.is_out)

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        return tuple(a for a in self.arguments if not a.is_out)

    @cached_property
    def receiver(self) -> Argument | None:
        """`self`, or else the first argument of an in-place operator."""
        positional = [a for a in self.arguments if not a.keyword_only]
        first = positional[0] if positional and self.name.is_inplace else None
        return next((a for a in positional if a.name == "self"), first)

    @cached_property
    def kind(self) -> Kind:
        if self.name.is_inplace:
            return Kind.INPLACE
        if self.outs:
            return Kind.OUT
        mutates = any(a.writes and a is not self.receiver for a in self.arguments)
        return Kind.MUTABLE if mutates else Kind.FUNCTIONAL

    @property
    def is_view(self) -> bool:
        return any(r.alias and not r.writes for r in self.returns) or any(
            a.alias and "*" in a.alias.after for a in self.arguments
        )
