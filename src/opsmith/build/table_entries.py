"""Writes what a signature's table points at: kernels, device code and constants."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opsmith.backends.cpp import string
from opsmith.backends.cpu import units
from opsmith.backends.cuda.units import DeviceUnit
from opsmith.backends.registers import TableIndex
from opsmith.build.platforms import Platform
from opsmith.build.signatures import Signature
from opsmith.build.weights import Weights
from opsmith.ir.constants import Constant


@dataclass
class Sources:
    files: dict[str, str] = field(default_factory=dict)  # under src/
    has_drivers: bool = False  # other than the elementwise one
    kernels: list[str] = field(default_factory=list)  # those that each instruction set compiles
    procedures: list[str] = field(default_factory=list)  # likewise, with flags of their own
    kinds: dict[str, str] = field(default_factory=dict)  # of each kernel
    uses: dict[int, list[str]] = field(default_factory=dict)  # each signature's, by its identity


class EntryWriter:
    def __init__(self, prefix: str, platform: Platform, weights: Weights | None) -> None:
        self.prefix, self.platform, self.weights = prefix, platform, weights
        self.sources = Sources()
        self.externs: list[str] = []
        self.lines: list[str] = []
        self.arrays: dict[tuple[str, str], str] = {}
        self.known: dict[int, tuple[Any, str]] = {}  # units and constants, by their identity
        self.blobs: dict[bytes, str] = {}
        self.sizes = 0

    def array(self, kind: str, items: Iterable[Any]) -> str:
        """Equal arrays are written once."""
        if not (text := ", ".join(map(str, items))):
            return "nullptr"
        if (kind, text) not in self.arrays:
            name = self.arrays[kind, text] = f"array{len(self.arrays)}"
            self.lines.append(f"static {kind} const {name}[] = {{{text}}};")
        return self.arrays[kind, text]

    def variable(self, declaration: str, value: str) -> str:
        """`declaration` has {} in place of the name."""
        name = f"data{len(self.lines)}"
        self.lines.append(f"{declaration.format(name)} = {value};")
        return name

    def blob(self, content: bytes) -> str:
        if content not in self.blobs:
            self.blobs[content] = self.variable(
                "alignas(64) static const char {}[]", string(content)
            )
        return self.blobs[content]

    def constant(self, constant: Constant) -> str:
        if self.weights:
            return f"(void*){self.weights.offset(constant)}"
        return self.blob(constant.array.tobytes())

    def device_entry(self, entry: DeviceUnit | Constant) -> str:
        if isinstance(entry, Constant):
            members = f"{{{self.constant(entry)}, {entry.array.nbytes}, {{}}}}"
            return self.variable("static DeviceConstant {}", members)
        first = "nullptr"
        for gpu in self.platform.gpus:  # the list runs from the newest
            for words in reversed(list(entry.codes(entry.shipped(), gpu))):
                fields = (self.blob(x) if isinstance(x, bytes) else str(x) for x in words)
                first = "&" + self.variable(
                    "static DeviceCode {}", f"{{{', '.join((first, *fields))}}}"
                )
        prefix = f"&{self.prefix}_{self.platform.isas[0].name}_"
        prelude = prefix + self.kernel(entry.prelude) if entry.prelude else 0
        words = entry.words(first, prelude, partial(self.array, "i64"))
        return self.variable("static const DeviceKernel {}", f"{{{', '.join(map(str, words))}}}")

    def device_table(self, signature: Signature) -> str:
        """As native/library/on_cuda.h reads it."""
        entries: Sequence[Any] = signature.table
        for x in entries:
            if id(x) not in self.known:
                self.known[id(x)] = x, self.device_entry(x)
        self.sources.uses[id(signature)] = []
        return self.array(
            "const void*",
            (
                f"&{self.known[id(x)][1]}" if isinstance(x, kind) else "nullptr"
                for kind in (DeviceUnit, Constant)
                for x in entries
            ),
        )

    def kernel(self, unit: units.Unit) -> str:
        text = units.library_source(unit)
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:12]
        if (path := f"kernels/{name}.cpp") not in self.sources.files:
            # In a namespace of its own, it can be compiled with others.
            text = text.replace("namespace opsmith {", f"namespace opsmith::{name} {{", 1)
            self.sources.files[path] = text.replace(
                units.LIBRARY_SYMBOL, f"OPSMITH_JOIN(opsmith, _{name})"
            )
            is_procedure = isinstance(unit, units.Written)
            (self.sources.procedures if is_procedure else self.sources.kernels).append(path)
            self.sources.kinds[path] = units.kind_of(unit)
            symbols = (f"{self.prefix}_{isa.name}_{name}" for isa in self.platform.isas)
            self.externs.append(f'extern "C" const {units.c_type(unit)} {", ".join(symbols)};')
            self.sizes |= sum(units.element_sizes(unit))
        return name

    def _name_of(self, x: Any) -> str:
        if id(x) not in self.known:
            self.known[id(x)] = x, self.constant(x) if isinstance(x, Constant) else self.kernel(x)
        return self.known[id(x)][1]

    def table(self, signature: Signature) -> tuple[Sequence[int], str, int]:
        """Its code, its table, and that table's length. Equal kernels share an entry, as those of
        a model's layers do, since each entry costs a relocation."""
        code = signature.code or ()
        if self.platform.gpus:
            return code, self.device_table(signature), len(signature.table)
        names = list(map(self._name_of, signature.table))
        self.sources.uses[id(signature)] = [f"kernels/{n}.cpp" for n in names if n[0] == "k"]
        if self.weights:
            self.weights.is_read_by((signature.code, names))
        if code:
            places = {name: k for k, name in enumerate(dict.fromkeys(names))}
            code = tuple(places[names[x]] if isinstance(x, TableIndex) else x for x in code)
            names = list(places)
        items = [
            f"&{self.prefix}_{isa.name}_{name}" if name[0] == "k" else name
            for isa in self.platform.isas
            for name in names
        ]
        return code, self.array("const void*", items), len(names)
