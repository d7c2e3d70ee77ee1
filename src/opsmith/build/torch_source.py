"""Writes the source that registers a library's operators with PyTorch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsmith.backends.cpp import string
from opsmith.build.declared import Variant
from opsmith.build.exports import Export
from opsmith.errors import InvalidValueError
from opsmith.schema.model import DEFAULT_NAMESPACE, TENSOR, Argument, Type

FILE = "torch.cpp"
# As `Entry` of native/library/torch.h has them.
_LETTERS = {
    **{"Tensor": "T", "Scalar": "n", "float": "f", "int": "i", "SymInt": "i", "bool": "b"},
    **{"str": "s", "ScalarType": "d"},
}
_LISTS = {"T": "L", "i": "I", "f": "F"}


def _form(variant: Variant, argument: Argument) -> str:
    kind = argument.type.inner if argument.type.is_optional else argument.type
    letter = _LETTERS.get(kind.base, "x" if argument.type.is_optional else None)
    if kind.wrappers:
        letter = _LISTS.get(letter or "") if len(kind.wrappers) == 1 else None
    if letter is None or (letter == "L" and argument.writes):
        raise InvalidValueError(f"--torch cannot pass `{argument}` to {variant.schema.name}")
    return "?" * argument.type.is_optional + letter


def _stable(argument: Argument) -> Argument:
    """The stable ABI has no Scalar and no symbolic integer."""
    base = {"Scalar": "float", "SymInt": "int"}.get(argument.type.base, argument.type.base)
    return replace(argument, type=Type(base, argument.type.wrappers))


def _entry(index: int, variant: Variant) -> Iterator[str]:
    schema = variant.schema
    if any(result.type != TENSOR for result in variant.results):
        raise InvalidValueError(f"--torch needs results that are tensors, unlike {schema.name}'s")
    own = replace(schema.name, namespace=None)
    stable = replace(schema, name=own, arguments=tuple(map(_stable, schema.arguments)))
    places = [-1 if to is None else schema.arguments.index(to) for to in variant.destinations]
    members = (
        *(string(str(stable)), string(str(own)), index),
        string("".join(_form(variant, argument) for argument in schema.arguments)),
        *(len(schema.inputs), f"results{index}", len(places)),
        int(any(result.writes for result in schema.returns)),
    )
    yield f"static const i8 results{index}[] = {{{', '.join(map(str, places))}}};"
    yield f"static const Entry entry{index}{{{', '.join(map(str, members))}}};"


def registration(prefix: str, exports: Sequence[Export]) -> str:
    variants = [variant for export in exports for variant in export.variants]
    spaces = [variant.schema.name.namespace or DEFAULT_NAMESPACE for variant in variants]
    # PyTorch has its own `aten::` operators.
    spaces = [prefix if space == DEFAULT_NAMESPACE else space for space in spaces]
    return "\n".join(
        [
            *('#include "config.h"', '#include "torch.h"', "", "namespace opsmith::torch {", ""),
            *(line for k, variant in enumerate(variants) for line in _entry(k, variant)),
            "",
            "__attribute__((constructor)) static void register_all() {",
            "  if (!find_functions()) return;",
            *(f"  define<entry{k}>({string(space)});" for k, space in enumerate(spaces)),
            *("}", "", "}", ""),
        ]
    )
