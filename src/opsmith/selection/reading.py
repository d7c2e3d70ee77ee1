"""Reads the five forms of selection file into the fields of a `Selection`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from opsmith.documents import Document, decode, is_null
from opsmith.errors import FileError
from opsmith.schema import scalar_types
from opsmith.selection.keys import KEY, read_feature

_KEYS = (
    *("operators", "include_all_operators", "include_all_non_op_selectives", "kernel_metadata"),
    *("et_kernel_metadata", "custom_classes", "build_features", "debug_info"),
    *("root_operators", "traced_operators"),
)
_FLAGS = ("is_root_operator", "is_used_for_training", "include_all_overloads")
MAX_BYTES, MAX_VALUES = 32 << 20, 2_500_000
NAME = re.compile(r"\w+(?:::\w+)*(?:\.\w*)?")


@dataclass(frozen=True)
class SelectedOperator:
    is_root_operator: bool = True
    is_used_for_training: bool = True
    include_all_overloads: bool = True
    debug_info: tuple[str, ...] | None = None


def listed(
    names: Iterable[str], root: bool = True, training: bool = True, whole: bool = True
) -> dict[str, Any]:
    """A list means every dtype, and with `whole`, every overload of a bare name."""
    operators = dict.fromkeys(names, SelectedOperator(root, training, whole))
    return {"operators": operators, "include_all_non_op_selectives": True}


def check_readable(name: str, text: str) -> None:
    if len(text.encode()) > MAX_BYTES or 2 * text.count("\n") + len(text) // 64 > MAX_VALUES:
        raise FileError(
            f"{name}: the selection is larger than the limit for a file, so is not written"
        )


def read_fields(name: str, content: bytes | str) -> dict[str, Any]:
    text = decode(name, content)
    lines = [word for line in text.splitlines() if (word := line.partition("#")[0].strip())]
    if lines and all(map(NAME.fullmatch, lines)) and lines != ["null"]:
        return listed(lines)
    reader = _Reader(Document(name, text, MAX_VALUES))
    fields = reader.fields()
    reader.document.check()
    return fields


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document

    def fields(self) -> dict[str, Any]:
        document, root = self.document, self.document.root
        if isinstance(root, SequenceNode) and any(isinstance(x, MappingNode) for x in root.value):
            return listed(filter(None, map(self.declared, root.value)), training=False, whole=False)
        if isinstance(root, SequenceNode):
            return listed(self.names(root, "the list"))
        if isinstance(root, ScalarNode) and not is_null(root):
            words = (m for m in re.finditer(r"\S+", root.value) if not NAME.fullmatch(m[0]))
            offset = next((word.start() for word in words), 0)
            document.problem(root, "expected one operator a line, such as aten::add.out", offset)
            return {}
        nodes = document.fields(root, "a selection", _KEYS)
        flags = ("include_all_operators", "include_all_non_op_selectives")
        keyed = document.pairs(nodes.get("et_kernel_metadata"), "et_kernel_metadata")
        classes = document.strings(nodes.get("custom_classes"), "custom_classes")
        return {
            **{key: document.flag(nodes.get(key), key) for key in flags},
            "operators": self.operators(nodes),
            "kernel_metadata": {
                tag: self.dtypes(node, tag)
                for tag, _, node in document.pairs(nodes.get("kernel_metadata"), "kernel_metadata")
            },
            "et_kernel_metadata": {
                self.checked(name, key): self.keys(node, name) for name, key, node in keyed
            },
            "custom_classes": [text for text, _ in classes],
            "build_features": list(self.features(nodes.get("build_features"))),
            "debug_info": self.debug_info(nodes.get("debug_info")),
        }

    def declared(self, entry: Node) -> str | None:
        """The overload that an entry of a schema file names. ExecuTorch selects by such a file."""
        fields = {key: node for key, _, node in self.document.pairs(entry, "an entry")}
        if (node := fields.get("op") or fields.get("func")) is None:
            self.document.problem(
                entry, "expected an operator's name, or an entry with `op:` or `func:`"
            )
        elif (text := self.document.string(node, "an operator")) is not None:
            name = self.checked(text.partition("(")[0].strip(), node)
            return name if "::" in name else f"aten::{name}"
        return None

    def checked(self, name: str, node: Node) -> str:
        if not NAME.fullmatch(name):
            self.document.expected(node, "an operator's name", "like aten::add.out")
        return name

    def names(self, node: Node | None, what: str) -> list[str]:
        if isinstance(node, MappingNode):  # PyTorch's tracer may give each a count
            return [self.checked(name, key) for name, key, _ in self.document.pairs(node, what)]
        return [self.checked(*pair) for pair in self.document.strings(node, what)]

    def operators(self, nodes: dict[str, Node]) -> dict[str, SelectedOperator]:
        document, found = self.document, dict[str, SelectedOperator]()
        for key, root in (("traced_operators", False), ("root_operators", True)):
            found |= dict.fromkeys(self.names(nodes.get(key), key), SelectedOperator(root))
        for name, key_node, node in document.pairs(nodes.get("operators"), "operators"):
            own = document.fields(node, name, (*_FLAGS, "debug_info", "name"))
            if "name" in own and own["name"].value != name:
                document.expected(own["name"], "its name", repr(name))
            root, training, overloads = (
                document.flag(own.get(flag), flag, True) for flag in _FLAGS
            )
            debug_info = self.debug_info(own.get("debug_info"))
            found[self.checked(name, key_node)] = SelectedOperator(
                root, training, overloads, debug_info
            )
        return found

    def debug_info(self, node: Node | None) -> tuple[str, ...] | None:
        def text(item: Node) -> str:
            whole = self.document.text[item.start_mark.index : item.end_mark.index]
            return str(item.value) if isinstance(item, ScalarNode) else " ".join(whole.split())

        items = self.document.items(node, "debug_info")
        return None if is_null(node) else tuple(sorted(set(map(text, items))))

    def dtypes(self, node: Node, tag: str) -> list[str]:
        words = dict(self.document.strings(node, tag))
        for word, at in words.items():
            # A word that is like no known dtype may be one of a later PyTorch.
            spelled = {d.name: name for d, name in scalar_types.NAME_OF.items()}.get(word, word)
            if word not in scalar_types.NAMES and not word.startswith(("Float8", "Float4", "Bits")):
                hint = self.document.hint(spelled, scalar_types.NAMES)
                if hint:
                    self.document.problem(at, f"unknown dtype {word!r:.40}.{hint}")
        return list(words)

    def keys(self, node: Node, name: str) -> list[str]:
        keys = dict(self.document.strings(node, name))
        for key, at in keys.items():
            if not KEY.fullmatch(key):
                self.document.expected(at, "a kernel key", "`default`, or like `v1/6;0,1|6;0,1`")
        return list(keys)

    def features(self, node: Node | None) -> Iterator[str]:
        for feature, at in self.document.strings(node, "build_features"):
            try:
                read_feature(feature)
                yield feature
            except ValueError as error:
                self.document.problem(at, f"this recorded call is damaged: {error}")
