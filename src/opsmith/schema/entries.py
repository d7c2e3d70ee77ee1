"""Reads the entries of a schema file, in PyTorch's dialect or ExecuTorch's."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from yaml import MappingNode, Node, ScalarNode

from opsmith.documents import Document, is_null
from opsmith.ir.dtypes import DType
from opsmith.schema import scalar_types
from opsmith.schema.model import TENSOR, Name, Schema
from opsmith.schema.parser import SchemaError, parse_name, parse_schema

MAX_KERNEL_KEYS = 4096

BINARY_LOOPS = ("CUDAFunctorOnSelf", "CUDAFunctorOnOther")
GPU_LOOPS = ("CUDAFunctor", *BINARY_LOOPS)
_LOOPS = ("Generic", "ScalarOnly", "CPUScalar", "CPUVector", *GPU_LOOPS)
_FLAGS = (
    *("structured", "manual_cpp_binding", "manual_kernel_registration", "device_guard"),
    "use_const_ref_for_mutable_tensors",
)
_KEYS = (
    *("func", "op", "autogen", "dispatch", "tags", "ufunc_inner_loop", "structured_delegate"),
    *("kernels", "type_alias", "dim_order_alias", *_FLAGS),
    # These shape only PyTorch's own bindings.
    *("variants", "device_check", "python_module", "structured_inherits", "cpp_no_default_args"),
    *("category_override", "precomputed"),
)
_LOOP = re.compile(r"\s*([A-Za-z_]\w*)\s*\(([^()]*)\)\s*", re.ASCII)
T = TypeVar("T")


@dataclass(frozen=True)
class InnerLoop:
    function: str
    dtypes: tuple[DType, ...]


@dataclass(frozen=True)
class KernelChoice:
    """An ExecuTorch kernel: its name, and each tensor's dtype and memory order unless it is the
    fallback."""

    name: str
    tensors: tuple[tuple[str, str, tuple[int, ...]], ...] | None


@dataclass(frozen=True)
class Entry:
    schema: Schema
    node: Node = field(compare=False)  # where it is declared
    generated: bool = False
    borrowed: bool = False  # from the base file
    tags: frozenset[str] = frozenset()
    autogen: Mapping[str, Node] = field(default_factory=dict, compare=False)
    manual: bool = False
    composite: bool = False  # PyTorch writes it in terms of other operators
    delegate: Name | None = None
    loops: Mapping[str, InnerLoop] = field(default_factory=dict)
    kernels: tuple[KernelChoice, ...] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return self.schema.name.qualified


class EntryReader:
    def __init__(self, document: Document, base: Mapping[str, Entry] | None) -> None:
        self.document, self.base = document, base
        self.skipped: list[str] = []
        # Only in a file that names kernels does an entry without one mean a composite.
        self._names_kernels = False

    def entries(self) -> Iterator[Entry]:
        document = self.document
        items = document.items(document.root, "a schema file")
        read = [(item, document.fields(item, "an entry", _KEYS)) for item in items]
        self._names_kernels = any("dispatch" in fields for _, fields in read)
        for item, fields in read:
            if ("func" in fields) == ("op" in fields):
                if isinstance(item, MappingNode) or is_null(item):
                    document.problem(item, "an entry needs either `func:` or `op:`")
                continue
            entry = self._declared(fields) if "func" in fields else self._borrowed(fields["op"])
            schema = entry.schema if entry else None
            loops, kernels = self._loops(fields, schema), tuple(self._kernels(fields, schema))
            if entry:
                yield replace(entry, loops=loops or entry.loops, kernels=kernels)

    def _parsed(self, parse: Callable[[str], T], node: Node, what: str) -> T | None:
        try:
            return None if (text := self.document.string(node, what)) is None else parse(text)
        except SchemaError as error:
            self.document.problem(node, error.problem, error.offset)
            return None

    def _words(self, node: Node | None, what: str) -> dict[str, Node]:
        """A list, or one line with commas."""
        if isinstance(node, ScalarNode) and not is_null(node):
            return {word.strip(): node for word in node.value.split(",") if word.strip()}
        return dict(self.document.strings(node, what))

    def _declared(self, fields: dict[str, Node]) -> Entry | None:
        document = self.document
        schema = self._parsed(parse_schema, fields["func"], "func")
        flags = {key: document.flag(fields.get(key), key) for key in _FLAGS}
        tags = frozenset(self._words(fields.get("tags"), "tags"))
        autogen = self._words(fields.get("autogen"), "autogen")
        backends = {
            backend.strip()
            for key, _, kernel in document.pairs(fields.get("dispatch"), "dispatch")
            if document.string(kernel, "a kernel's name")
            for backend in key.split(",")
        }
        delegate = None
        if "structured_delegate" in fields:
            delegate = self._parsed(
                parse_name, fields["structured_delegate"], "structured_delegate"
            )
        if schema is None:
            return None
        own = backends or flags["structured"] or delegate or not self._names_kernels
        own = own or fields.keys() & {"kernels", "ufunc_inner_loop"}
        return Entry(
            schema,
            fields["func"],
            tags=tags,
            autogen=autogen,
            manual=flags["manual_cpp_binding"],
            composite="CompositeImplicitAutograd" in backends or not own,
            delegate=delegate and replace(delegate, namespace=schema.name.namespace),
        )

    def _borrowed(self, node: Node) -> Entry | None:
        if (name := self._parsed(parse_name, node, "op")) is None:
            return None
        if self.base is None:
            self.document.problem(node, "`op:` names an operator of a base file; pass --base FILE")
        elif name.qualified not in self.base:
            hint = self.document.hint(name.qualified, self.base)
            self.document.problem(node, f"the base file has no {name}.{hint}")
        else:
            entry = self.base[name.qualified]
            return replace(entry, node=node, borrowed=True, autogen={}, delegate=None)
        return None

    def _dtype_names(self, word: str, node: Node, offset: int = 0) -> tuple[str, ...]:
        if word in scalar_types.NAMES or word in scalar_types.CLASSES:
            return scalar_types.CLASSES.get(word, (word,))
        spelled = {dtype.name: name for dtype, name in scalar_types.NAME_OF.items()}
        known = (*scalar_types.SUPPORTED, *scalar_types.CLASSES)
        hint = self.document.hint(spelled.get(word, word), known)
        self.document.problem(node, f"unknown dtype {word!r:.40}.{hint}", offset)
        return ()

    def _loop(self, node: Node) -> InnerLoop | None:
        if (text := self.document.string(node, "an inner loop")) is None:
            return None
        if not (match := _LOOP.fullmatch(text)) or not match[2].strip(", "):
            self.document.expected(node, "an inner loop", "like `add (Floating, Half)`")
            return None
        names = {
            name: None
            for word in re.finditer(r"[^,\s]+", match[2])
            for name in self._dtype_names(word[0], node, match.start(2) + word.start())
        }
        if lacking := [name for name in names if name not in scalar_types.SUPPORTED]:
            place = self.document.place(node)
            self.skipped.append(f"{place}: {', '.join(lacking)} is not supported, and is skipped")
        found = (scalar_types.SUPPORTED[name] for name in names if name not in lacking)
        return InnerLoop(match[1], tuple(found))

    def _loops(self, fields: dict[str, Node], schema: Schema | None) -> dict[str, InnerLoop]:
        if (node := fields.get("ufunc_inner_loop")) is None or is_null(node):
            return {}
        nodes = {"Generic": node}
        if not isinstance(node, ScalarNode):
            nodes = self.document.fields(node, "ufunc_inner_loop", _LOOPS)
        if schema:
            tensors = [a for a in schema.inputs if a.type.has_tensors]
            for key in (key for key in BINARY_LOOPS if key in nodes and len(tensors) != 2):
                problem = f"{key} is for an operator of two tensors, but this has {len(tensors)}"
                self.document.problem(nodes[key], problem)
            plain = ("Tensor", "Scalar", "float", "int", "bool")
            if (
                not tensors
                or any(str(a.type) not in plain for a in schema.inputs)
                or [r.type for r in schema.outs or schema.returns] != [TENSOR]
            ):
                problem = "an inner loop takes plain tensors and numbers, and gives one tensor"
                self.document.problem(node, problem)
        return {key: loop for key, value in nodes.items() if (loop := self._loop(value))}

    def _dim_orders(self, node: Node) -> list[tuple[int, ...]]:
        items = self.document.items(node, "a dim order")
        nested = bool(items) and not isinstance(items[0], ScalarNode)
        orders = []
        for order in items if nested else [node]:
            words = [word for word, _ in self.document.strings(order, "a dim order")]
            if sorted(words) == sorted(map(str, range(len(words)))):
                orders.append(tuple(map(int, words)))
            else:
                self.document.problem(order, "a dim order lists each dimension once: [0, 2, 3, 1]")
        return orders

    def _kernels(self, fields: dict[str, Node], schema: Schema | None) -> Iterator[KernelChoice]:
        document = self.document
        types = {
            alias: [
                n for w, at in self._words(node, alias).items() for n in self._dtype_names(w, at)
            ]
            for alias, _, node in document.pairs(fields.get("type_alias"), "type_alias")
        }
        orders = {
            alias: self._dim_orders(node)
            for alias, _, node in document.pairs(fields.get("dim_order_alias"), "dim_order_alias")
        }
        room = MAX_KERNEL_KEYS
        for item in document.items(fields.get("kernels"), "kernels"):
            parts = document.fields(item, "a kernel", ("arg_meta", "kernel_name"))
            if "kernel_name" not in parts:
                document.problem(item, "a kernel needs a `kernel_name:`")
                continue
            name = document.string(parts["kernel_name"], "kernel_name") or ""
            meta = parts.get("arg_meta")
            if meta is None or is_null(meta) or meta.value == "None":
                yield KernelChoice(name, None)
                continue
            uses = list(self._uses(meta, schema, types, orders))
            used_types = {alias: types[alias] for _, alias, _ in uses}
            used_orders = {alias: orders[alias] for _, _, alias in uses}
            room -= math.prod([*map(len, used_types.values()), *map(len, used_orders.values())])
            if room < 0:
                document.problem(meta, f"the aliases make more than {MAX_KERNEL_KEYS:,} kernels")
                return
            for picked in itertools.product(*used_types.values()):
                for arranged in itertools.product(*used_orders.values()):
                    dtype = dict(zip(used_types, picked, strict=True))
                    order = dict(zip(used_orders, arranged, strict=True))
                    yield KernelChoice(name, tuple((a, dtype[t], order[d]) for a, t, d in uses))

    def _uses(
        self,
        meta: Node,
        schema: Schema | None,
        types: Mapping[str, object],
        orders: Mapping[str, object],
    ) -> Iterator[tuple[str, str, str]]:
        """Each argument of an `arg_meta`, with its two aliases."""
        document = self.document
        for argument, key, node in document.pairs(meta, "arg_meta"):
            known = [a.name or "" for a in schema.arguments] if schema else [argument]
            if argument not in known:
                document.problem(key, f"no argument is named so.{document.hint(argument, known)}")
            words = list(document.strings(node, f"arg_meta's {argument}"))
            if len(words) != 2:
                document.problem(
                    node, "expected a type alias and a dim order alias, as in [T0, D0]"
                )
                continue
            for (word, at), aliases in zip(words, (types, orders), strict=True):
                if word not in aliases:
                    document.problem(
                        at, f"unknown alias {word!r:.40}.{document.hint(word, aliases)}"
                    )
            if words[0][0] in types and words[1][0] in orders:
                yield argument, words[0][0], words[1][0]
