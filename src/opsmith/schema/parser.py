"""Parses the signature language, and checks that a signature makes sense."""

import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from opsmith.errors import ArgumentError, InvalidValueError, suggestion
from opsmith.schema.model import Alias, Argument, Name, Schema, Type

MAX_LENGTH = 16_384
MAX_WRAPPERS = 8

BASE_TYPES = (
    *("Tensor", "Scalar", "int", "SymInt", "float", "SymFloat", "complex", "bool", "SymBool"),
    *("str", "ScalarType", "Layout", "Device", "DeviceIndex", "MemoryFormat", "QScheme"),
    *("Generator", "Storage", "Stream", "Dimname", "DimVector", "GraphModule"),
)
_OTHER_SPELLINGS = {"double": "float", "string": "str", "long": "int", "int64_t": "int"}
_DEFAULT_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("int", "SymInt"), (int,)),
    **dict.fromkeys(("float", "SymFloat", "complex"), (int, float)),
    **dict.fromkeys(("bool", "SymBool"), (bool, int)),
    "Scalar": (bool, int, float),
    "str": (str,),
    "Tensor": (),
}
_TOKEN = re.compile(
    r"""(?P<word>[A-Za-z_]\w*)
      | (?P<number>[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf\b))
      | (?P<text>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')
      | (?P<mark>::|->|\S)""",
    re.VERBOSE | re.ASCII,
)
T = TypeVar("T")


class SchemaError(InvalidValueError):
    """Text that is not a signature."""

    problem: str
    offset: int


def _fits(value: Any, kind: Type) -> bool:
    if kind.is_optional:
        return value is None or _fits(value, kind.inner)
    if kind.wrappers:  # one value stands for all of a list of fixed length
        return all(_fits(x, kind.inner) for x in (value if isinstance(value, tuple) else [value]))
    return type(value) in _DEFAULT_TYPES.get(kind.base, (int, str))


class _Parser:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ArgumentError(f"a schema is text, not {type(text).__name__}")
        self.text = text
        if len(text) > MAX_LENGTH:
            self.fail(f"a signature is at most {MAX_LENGTH:,} characters long", 0)
        self.tokens = [(m.lastgroup, m[0], m.start()) for m in _TOKEN.finditer(text)]
        self.tokens.append(("end", "", len(text.rstrip())))
        self.index = 0
        self.places: dict[int, int] = {}  # of each argument and result, by its identity

    @property
    def offset(self) -> int:
        return self.tokens[self.index][2]

    def fail(self, problem: str, offset: int) -> NoReturn:
        start = max(0, offset - 80)
        shown = re.sub(r"\s", " ", self.text[start : start + 160])
        error = SchemaError(f"{problem}\n  {shown}\n  {' ' * (offset - start)}^")
        error.problem, error.offset = problem, offset
        raise error

    def unexpected(self, wanted: str) -> NoReturn:
        found = self.tokens[self.index][1]
        self.fail(
            f"expected {wanted}, but found {f'{found!r:.40}' if found else 'the end'}", self.offset
        )

    def accept(self, mark: str) -> bool:
        found = self.tokens[self.index][1] == mark
        self.index += found
        return found

    def expect(self, mark: str, wanted: str = "") -> None:
        if not self.accept(mark):
            self.unexpected(wanted or repr(mark))

    def take(self, wanted: str, *kinds: str) -> str:
        kind, text, _ = self.tokens[self.index]
        if kind not in kinds or (kind == "number" and len(text) > 64):
            self.unexpected(wanted)
        self.index += 1
        return text

    def listed(self, item: Callable[[], T], closing: str) -> list[T]:
        items: list[T] = []
        while not self.accept(closing):
            if items:
                self.expect(",", f"',' or {closing!r}")
            items.append(item())
        return items

    def finish(self) -> None:
        if self.tokens[self.index][0] != "end":
            self.unexpected("the end")

    def name(self) -> Name:
        namespace, operator = None, self.take("an operator's name", "word")
        if self.accept("::"):
            namespace, operator = operator, self.take("an operator's name", "word")
        overload = self.take("an overload's name", "word") if self.accept(".") else ""
        return Name(namespace, operator, overload)

    def letters(self) -> tuple[str, ...]:
        found: list[str] = []
        while not found or self.accept("|"):
            found.append("*" if self.accept("*") else self.take("an alias, as in (a!)", "word"))
        return tuple(found)

    def typed(self) -> tuple[Type, Alias | None]:
        start, base = self.offset, self.take("a type", "word")
        while base.startswith("__torch__") and self.accept("."):
            base += "." + self.take("a class's name", "word")
        if base not in BASE_TYPES and not base.startswith("__torch__.torch.classes."):
            hint = suggestion(_OTHER_SPELLINGS.get(base, base), BASE_TYPES)
            self.fail(f"unknown type {base!r:.60}.{hint}", start)
        alias = None
        if self.accept("("):
            alias = Alias(
                self.letters(), self.accept("!"), self.letters() if self.accept("->") else ()
            )
            self.expect(")")
            if base != "Tensor":
                self.fail("only a tensor has an alias", start)
        wrappers: list[str] = []
        while len(wrappers) < MAX_WRAPPERS:
            if self.accept("?"):
                wrappers.append("?")
            elif self.accept("["):
                size = self.tokens[self.index][1]
                sized = size.isascii() and size.isdecimal()
                wrappers.append(f"[{int(self.take('a length', 'number')) if sized else ''}]")
                self.expect("]")
            else:
                break
        return Type(base, tuple(wrappers)), alias

    def default(self) -> str:
        def single() -> str:
            return self.take("a default value", "word", "number", "text")

        return f"[{','.join(self.listed(single, ']'))}]" if self.accept("[") else single()

    def arguments(self) -> list[Argument]:
        keyword_only = False

        def one() -> Argument:
            nonlocal keyword_only
            if not keyword_only and self.accept("*"):
                keyword_only = True
                self.expect(",", "',' and a keyword-only argument")
            start, (kind, alias) = self.offset, self.typed()
            name = self.take("an argument's name", "word")
            default, at = None, self.offset
            if self.accept("="):
                at, default = self.offset, self.default()
            argument = Argument(name, kind, alias, default, keyword_only)
            if default is not None and not _fits(argument.default_value, kind):
                hint = f". Did you mean {kind}?" if default == "None" else ""
                self.fail(f"{default:.40} is no default for {kind}{hint}", at)
            self.places[id(argument)] = start
            return argument

        self.expect("(")
        return self.listed(one, ")")

    def result(self) -> Argument:
        start, (kind, alias) = self.offset, self.typed()
        named = self.tokens[self.index][0] == "word"
        result = Argument(self.take("a name", "word") if named else None, kind, alias)
        self.places[id(result)] = start
        return result

    def schema(self) -> Schema:
        name, arguments = self.name(), self.arguments()
        self.expect("->", "'->' and the results, as in `-> Tensor` or `-> ()`")
        returns = self.listed(self.result, ")") if self.accept("(") else [self.result()]
        self.finish()
        schema = Schema(name, tuple(arguments), tuple(returns))
        self.check(schema)
        return schema

    def check(self, schema: Schema) -> None:
        def refuse(part: Argument, problem: str) -> NoReturn:
            self.fail(problem, self.places[id(part)])

        names, outs = set(), False
        for argument in schema.arguments:
            if argument.name in names:
                refuse(argument, f"two arguments are named {argument.name}")
            if outs and not argument.is_out:
                refuse(argument, "out arguments come last")
            names.add(argument.name)
            outs = argument.is_out
        if schema.name.is_inplace:
            if schema.outs:
                refuse(schema.outs[0], "an in-place operator has no out argument")
            if not (schema.receiver and schema.receiver.writes):
                self.fail("an in-place operator writes to its first argument: Tensor(a!) self", 0)
        written = {argument.alias for argument in schema.arguments if argument.writes}
        for result in schema.returns:
            if result.writes and result.alias not in written:
                refuse(result, f"no argument has the alias ({result.alias})")
            if result.type.has_tensors and not result.writes and (outs or schema.name.is_inplace):
                refuse(result, "this result is an argument, so it needs its alias: Tensor(a!)")


def parse_schema(text: str) -> Schema:
    return _Parser(text).schema()


def parse_name(text: str) -> Name:
    parser = _Parser(text)
    name = parser.name()
    parser.finish()
    return name
