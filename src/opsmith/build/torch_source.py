"""Writes the source that registers a library's operators with PyTorch."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opsmith.backends.cpp import string
from opsmith.build.declared import Variant
from opsmith.build.exports import Export
from opsmith.build.signatures import Fixed, Item
from opsmith.build.training import Backward
from opsmith.errors import InvalidValueError
from opsmith.native_tables import NATIVE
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


def _places(variant: Variant) -> list[int]:
    """For each result, the argument that it is written to, or -1."""
    return [-1 if to is None else variant.schema.arguments.index(to) for to in variant.destinations]


def _own_name(variant: Variant) -> str:
    return str(replace(variant.schema.name, namespace=None))


def _infers_alone(export: Export) -> bool:
    """Whether only the library itself can work out the shapes, and only for plain sizes."""
    return any(signature.form or signature.procedure for signature in export.signatures)


def _described(item: Item) -> tuple[Any, ...]:
    """As `_fits` in torch_rules.py takes it, after its place among the inputs."""
    if item.dtype:
        return item.input, item.dtype.name, None if item.is_number else item.rank, None
    kind, value = item.fixed or Fixed("NONE")
    if isinstance(value, tuple):
        value = [float.fromhex(x) if isinstance(x, str) else x for x in value]
        value = value if kind in ("INTS", "FLOATS") else value[0]
    return -1, None, None, f"torch.{value}" if kind == "DTYPE" else value


def _rules(space: str, variant: Variant, export: Export, backward: str | None) -> dict[str, Any]:
    signatures = [
        {
            "items": list(map(_described, s.items[: s.input_items])),
            **{"code": s.code, "errors": s.errors, "outputs": [x.name for x in s.outputs]},
        }
        for s in export.signatures * (not _infers_alone(export))
    ]
    places = _places(variant)
    places += (k for k, x in enumerate(variant.schema.arguments) if x.writes and k not in places)
    return {
        **{"space": space, "name": _own_name(variant), "backward": backward},
        **{"inputs": len(variant.schema.inputs), "signatures": signatures, "to": places},
        "returns_arguments": any(result.writes for result in variant.schema.returns),
    }


def _entry(index: int, variant: Variant, has_meta: bool) -> Iterator[str]:
    schema = variant.schema
    if any(result.type != TENSOR for result in variant.results):
        raise InvalidValueError(f"--torch needs results that are tensors, unlike {schema.name}'s")
    own = replace(schema.name, namespace=None)
    stable = replace(schema, name=own, arguments=tuple(map(_stable, schema.arguments)))
    places = _places(variant)
    members = (
        *(string(str(stable)), string(str(own)), index),
        string("".join(_form(variant, argument) for argument in schema.arguments)),
        *(len(schema.inputs), f"results{index}", len(places)),
        int(any(result.writes for result in schema.returns)),
        int(has_meta),
    )
    yield f"static const i8 results{index}[] = {{{', '.join(map(str, places))}}};"
    yield f"static const Entry entry{index}{{{', '.join(map(str, members))}}};"


def registration(prefix: str, exports: Sequence[Export]) -> str:
    owners = {variant: export for export in exports for variant in export.variants}
    variants = list(owners)
    spaces = [variant.schema.name.namespace or DEFAULT_NAMESPACE for variant in variants]
    # PyTorch has its own `aten::` operators.
    spaces = [prefix if space == DEFAULT_NAMESPACE else space for space in spaces]
    backwards = {x.forward: _own_name(x) for x in variants if isinstance(x, Backward)}
    rules = [
        _rules(
            space,
            x,
            owners[x],
            next((backwards[y] for y in owners[x].variants if y in backwards), None),
        )
        for space, x in zip(spaces, variants, strict=True)
    ]
    module = (NATIVE / "library/torch_rules.py").read_text(encoding="utf-8")
    module += f"import json\nregister(json.loads({json.dumps(rules)!a}))\n"
    script = f"exec(compile({module!a}, '<lib{prefix}>', 'exec'), {{'__name__': 'lib{prefix}'}})"
    return "\n".join(
        [
            *('#include "config.h"', '#include "torch.h"', "", "namespace opsmith::torch {", ""),
            *(
                line
                for k, variant in enumerate(variants)
                for line in _entry(k, variant, _infers_alone(owners[variant]))
            ),
            "",
            "__attribute__((constructor)) static void register_all() {",
            "  if (!find_functions()) return;",
            *(f"  define<entry{k}>({string(space)});" for k, space in enumerate(spaces)),
            f"  run_in_python({string(script)});",
            *("}", "", "}", ""),
        ]
    )
