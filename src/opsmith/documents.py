"""Reads YAML files safely, keeps each value's place, and gathers a file's problems."""

import os
import re
import unicodedata
import uuid
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.constructor import SafeConstructor

from opsmith.errors import FileError, error_like, suggestion

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # with every alias written out
MAX_SHOWN = 200

PathLike = str | os.PathLike[str]
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
# They look like spaces or like nothing: an indenting tab, and what is copied from a web page.
_FALSE_SPACE = re.compile("^ *\\t|[\xa0\u2000-\u200d\u202f\u205f\u2060\u3000]")
_PLAIN_TAGS = (None, "!", *(_TAG + name for name in "str int float bool null seq map set".split()))


def read_bytes(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as file:
            # A file may be a pipe, so its size is only a hint.
            content = file.read(min(limit, max(os.fstat(file.fileno()).st_size, 4 * MAX_BYTES)) + 1)
    except OSError as error:
        raise error_like(type(error), f"{path}: {error.strerror}") from None
    if len(content) > limit:
        raise FileError(f"{path}: the file is larger than the limit of {limit >> 20} MB")
    return content


def write_text(path: PathLike, text: str) -> None:
    """Replaces a file in one step. A pipe or a device is written to."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        # /dev/stdout may lead to a file, which the shell has opened already.
        if os.path.exists(path) and (
            not os.path.isfile(path) or (os.path.islink(path) and Path(path).parent == Path("/dev"))
        ):
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(text)
            return
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, target)
    except OSError as error:
        raise error_like(type(error), f"{path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def decode(name: str, content: bytes | str) -> str:
    try:
        return str(yaml.reader.Reader(content).buffer[:-1]).lstrip("\ufeff")
    except yaml.reader.ReaderError as error:
        before = content[: error.position]
        line = 1 + (before.count(b"\n") if isinstance(before, bytes) else before.count("\n"))
        raise FileError(f"{name}:{line}: not UTF-8 text: {error.reason}") from None


def is_null(node: Node | None) -> bool:
    return node is None or node.tag == _TAG + "null"


def _describe(node: Node) -> str:
    if isinstance(node, ScalarNode):
        return "nothing" if is_null(node) else f"{node.value!r:.60}"
    return "a list" if isinstance(node, SequenceNode) else "a mapping"


class Document:
    """A reader notes each problem and goes on. `check` then raises them all."""

    def __init__(self, name: str, content: bytes | str, most: int = MAX_VALUES) -> None:
        self.name, self._most = name, most
        self._problems: dict[tuple[int, int, str], None] = {}
        self.text = decode(name, content)
        self._lines = self.text.splitlines()
        try:
            self._check_limits()
            self.root: Node | None = yaml.compose(self.text, _Loader)
        except yaml.MarkedYAMLError as error:
            self._stop(error.problem_mark, f"not valid YAML: {error.problem} {error.context or ''}")

    @classmethod
    def read(cls, path: PathLike) -> "Document":
        return cls(os.fspath(path), read_bytes(path))

    def _stop(self, mark: Any, message: str) -> NoReturn:
        self._problems[mark.line, mark.column, message.strip()] = None
        raise FileError(self._report())

    def _check_limits(self) -> None:
        """Streams the file, so that a bomb is refused before anything is built from it."""
        count, anchored = 0, dict[str, tuple[int, int]]()  # values and height
        open_: list[list[Any]] = []  # anchor, count at its start, greatest depth within
        for event in yaml.parse(self.text, _Loader):
            depth = len(open_)
            if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
                self._stop(event.start_mark, f"the tag {tag} is not allowed")
            if isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchored:
                    self._stop(event.start_mark, f"*{event.anchor} is not defined before here")
                values, height = anchored[event.anchor]
                count, depth = count + values, depth + height
            elif isinstance(event, yaml.ScalarEvent):
                weight = 1 + len(event.value) // 64
                count += weight
                anchored[event.anchor or ""] = weight, 0
            elif isinstance(event, yaml.CollectionStartEvent):
                open_.append([event.anchor or "", count, depth := depth + 1])
                count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start, depth = open_.pop()
                anchored[anchor] = count - start, depth - len(open_)
            if open_:
                open_[-1][2] = max(open_[-1][2], depth)
            if depth > MAX_DEPTH:
                self._stop(event.start_mark, f"nested deeper than the limit of {MAX_DEPTH}")
            if count > self._most:
                self._stop(event.start_mark, f"more than the limit of {self._most:,} values")

    def place(self, node: Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"

    def problem(self, node: Node, message: str, offset: int = 0) -> None:
        """`offset` counts characters into a scalar's value."""
        line, column = node.start_mark.line, node.start_mark.column
        if offset:  # the value may be quoted or folded, so count what is not space
            wanted = len("".join(node.value[:offset].split()))
            wanted += bool(getattr(node, "style", ""))
            line, column = self._advance(line, column, wanted, offset >= len(node.value.rstrip()))
        self._problems[line, column, message] = None

    def _advance(self, line: int, column: int, count: int, is_end: bool) -> tuple[int, int]:
        last = line, column
        for index in range(line, len(self._lines)):
            for at, character in enumerate(self._lines[index][column:], column):
                if not character.isspace():
                    if count == 0:
                        return index, at
                    count, last = count - 1, (index, at + 1)
            if count == 0 and is_end:
                break
            column = 0
        return last

    def _false_spaces(self) -> Iterator[tuple[int, int, str]]:
        """Those on a line with a problem, and those where YAML needs a real space."""
        troubled = {line for line, _, _ in self._problems}
        for index, line in enumerate(self._lines):
            if not (found := _FALSE_SPACE.search(line.partition("#")[0])):
                continue
            before, odd = line[: found.end() - 1], found[0][-1]
            if index in troubled or (odd != "\t" and re.fullmatch(r"[ -]*|.*:", before)):
                name = f"{unicodedata.name(odd, 'tab').lower()} (U+{ord(odd):04X})"
                yield index, len(before), f"{name}; replace each of these with plain spaces"

    def _report(self) -> str:
        # False spaces make the parser report other things, which then only mislead.
        problems, parts = list(islice(self._false_spaces(), 1)) or sorted(self._problems), []
        for line, column, message in problems[:MAX_SHOWN]:
            start = max(0, column - 80)
            text = "".join(self._lines[line : line + 1])[start : start + 160]
            shown = "".join(c if c.isprintable() else " " for c in text)
            caret = " " * (column - start) + "^"
            parts.append(f"{self.name}:{line + 1}:{column + 1}: {message}\n  {shown}\n  {caret}")
        if len(problems) > 1:
            hidden = f"; the first {MAX_SHOWN} are shown" * (len(problems) > MAX_SHOWN)
            parts.append(f"{len(problems)} problems{hidden}")
        return "\n".join(parts)

    def check(self) -> None:
        if self._problems:
            raise FileError(self._report())

    def expected(self, node: Node, what: str, wanted: str) -> None:
        self.problem(node, f"{what} must be {wanted}, not {_describe(node)}")

    def string(self, node: Node, what: str) -> str | None:
        if isinstance(node, ScalarNode) and not is_null(node):
            return str(node.value)
        self.expected(node, what, "text")
        return None

    def flag(self, node: Node | None, what: str, default: bool = False) -> bool:
        if node is None or is_null(node):
            return default
        if node.tag == _TAG + "bool" and str(node.value).lower() in SafeConstructor.bool_values:
            return bool(SafeConstructor.bool_values[node.value.lower()])
        self.expected(node, what, "true or false")
        return default

    def items(self, node: Node | None, what: str) -> list[Node]:
        """A list's items. Null and `{}` are empty lists."""
        if isinstance(node, SequenceNode):
            return list(node.value)
        if node is not None and node.tag == _TAG + "set" and isinstance(node, MappingNode):
            return [key for key, _ in node.value]
        if node is not None and not is_null(node) and node.value != []:
            self.expected(node, what, "a list")
        return []

    def strings(self, node: Node | None, what: str) -> Iterator[tuple[str, Node]]:
        for item in self.items(node, what):
            if (text := self.string(item, f"an item of {what}")) is not None:
                yield text, item

    def pairs(self, node: Node | None, what: str) -> Iterator[tuple[str, Node, Node]]:
        """A mapping's keys, with their nodes and values. Null and `[]` are empty mappings."""
        if not isinstance(node, MappingNode):
            if node is not None and not is_null(node) and node.value != []:
                self.expected(node, what, "a mapping")
            return
        own: dict[str, Node] = {}
        merged = [value for key, value in node.value if key.tag == _TAG + "merge"]
        for key, value in node.value:
            if key.tag == _TAG + "merge" or (text := self.string(key, f"a key of {what}")) is None:
                continue
            if own.setdefault(text, key) is key:
                yield text, key, value
            else:
                self.problem(
                    key, f"{text!r} is given twice; it is first at {self.place(own[text])}"
                )
        for source in merged:
            for parent in source.value if isinstance(source, SequenceNode) else [source]:
                for text, key, value in self.pairs(parent, "what is merged"):
                    if text not in own:
                        own[text] = key
                        yield text, key, value

    def fields(self, node: Node | None, what: str, known: Collection[str]) -> dict[str, Node]:
        found = {}
        for text, key, value in self.pairs(node, what):
            if text in known:
                found[text] = value
            else:
                self.problem(key, f"unknown key {text!r:.60} in {what}.{self.hint(text, known)}")
        return found

    def hint(self, word: str, known: Collection[str]) -> str:
        if len(self._problems) > MAX_SHOWN:  # searching is slow, and nobody would see it
            return ""
        listed = f" Known: {', '.join(known)}." if 0 < len(known) <= 12 else ""
        return suggestion(word, known) or listed
