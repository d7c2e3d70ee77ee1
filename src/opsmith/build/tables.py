"""Writes the sources of a library: a file for each kernel, and the tables that lead to them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from opsmith.build import interface
from opsmith.build.exports import Export
from opsmith.build.signatures import Fixed, Item, Signature
from opsmith.build.targets import Platform
from opsmith.build.weights import Weights
from opsmith.codegen import units
from opsmith.codegen.expressions import string
from opsmith.codegen.program import STEP_NUMBERS
from opsmith.cuda.units import CHOICES, DeviceUnit
from opsmith.ir import dtypes
from opsmith.ir.constants import Constant


def _integer(number: int) -> str:
    return str(number) if abs(number) < 2**31 else f"i64({number % 2**64}ull)"


@dataclass
class Sources:
    files: dict[str, str] = field(default_factory=dict)  # under src/
    has_drivers: bool = False  # other than the elementwise one
    kernels: list[str] = field(default_factory=list)  # those that each instruction set compiles
    uses: dict[int, list[str]] = field(default_factory=dict)  # each signature's, by its identity


class _Writer:
    def __init__(self, prefix: str, platform: Platform, weights: Weights | None) -> None:
        self.prefix, self.platform, self.weights = prefix, platform, weights
        self.weight_places: list[str] = []
        self.sources = Sources()
        self.externs: list[str] = []
        self.lines: list[str] = []
        self.arrays: dict[tuple[str, str], str] = {}
        self.fixed: dict[Fixed, int] = {Fixed("NONE"): 0}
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
        gpus = self.platform.gpus
        codes = (
            entry.code(index, gpu, entry.is_shipped(index))
            for gpu in gpus
            for index in range(entry.code_count)
        )
        rows = (
            ", ".join(self.blob(x) if isinstance(x, bytes) else str(x) for x in c) for c in codes
        )
        prefix = f"&{self.prefix}_{self.platform.isas[0].name}_"
        words = entry.words(
            self.variable("static DeviceCode {}[]", "{{" + "}, {".join(rows) + "}}"),
            *(len(gpus), self.array("i64", entry.sizes), self.array("i64", entry.accesses)),
            prefix + self.kernel(entry.prelude) if entry.prelude else 0,
            self.variable(f"static i32 {{}}[{CHOICES}]", "{}") if entry.matmul else 0,
        )
        return self.variable("static const DeviceKernel {}", f"{{{', '.join(map(str, words))}}}")

    def device_table(self, signature: Signature) -> str:
        """As native/launching.h reads it."""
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
            self.sources.files[path] = text.replace(
                units.LIBRARY_SYMBOL, f"OPSMITH_JOIN(opsmith, _{name})"
            )
            self.sources.kernels.append(path)
            symbols = (f"{self.prefix}_{isa.name}_{name}" for isa in self.platform.isas)
            self.externs.append(f'extern "C" const {type(unit).__name__} {", ".join(symbols)};')
            self.sizes |= sum(units.element_sizes(unit))
        return name

    def table(self, signature: Signature) -> str:
        if self.platform.gpus:
            return self.device_table(signature)
        entries: Sequence[Any] = signature.table
        for x in entries:
            if id(x) not in self.known:
                self.known[id(x)] = (
                    x,
                    self.constant(x) if isinstance(x, Constant) else self.kernel(x),
                )
        names = [self.known[id(x)][1] for x in signature.table]
        self.sources.uses[id(signature)] = [f"kernels/{n}.cpp" for n in names if n[0] == "k"]
        items = [
            f"&{self.prefix}_{isa.name}_{name}" if name[0] == "k" else name
            for isa in self.platform.isas
            for name in names
        ]
        if not self.weights or not items:
            return self.array("const void*", items)
        table = self.variable("static const void* {}[]", f"{{{', '.join(items)}}}")
        self.weight_places += (f"{table} + {k}" for k, item in enumerate(items) if item[0] != "&")
        return table

    def expected(self, item: Item) -> str:
        if item.fixed or item.dtype is None:
            index = self.fixed.setdefault(item.fixed or Fixed("NONE"), len(self.fixed))
            return f"{{Expected::kFixed, 0, 0, -1, -1, {index}}}"
        self.sizes |= 0 if item.is_number else item.dtype.size
        form, code = "kNumber" if item.is_number else "kTensor", dtypes.ALL.index(item.dtype)
        return f"{{Expected::{form}, {code}, {item.rank}, {item.input}, {item.output}, 0}}"

    def signature(self, s: Signature) -> str:
        self.sources.has_drivers |= not s.steps <= {"map", "copy", "take"}
        self.sizes |= 31 * ("take" in s.steps)
        members = (
            self.array("Expected", map(self.expected, s.items)),
            *(len(s.items), s.input_items, s.inputs, len(s.outputs)),
            self.array("u8", map(dtypes.ALL.index, s.outputs)),
            self.array("i64", map(_integer, s.code or ())),
            *(self.table(s), len(s.table)),
            self.array("const char*", map(string, s.errors)),
        )
        return f"{{{', '.join(map(str, members))}}}"

    def export(self, export: Export, name: str) -> Iterator[str]:
        """Writes its table, and gives its rows of `kOperators`."""
        arguments = interface.arguments_of(export)
        texts = [signature.text for signature in export.signatures]
        members = (
            string(export.variants[-1].schema.name.qualified),
            string("".join(f"{argument.name}\0" for argument in arguments)),
            string("; ".join(texts[:16]) + f"; and {len(texts) - 16} more" * (len(texts) > 16)),
            self.array("Signature", map(self.signature, export.signatures)),
            *(len(texts), len(arguments), sum(not argument.is_out for argument in arguments)),
        )
        self.lines.append(f"static const Export {name}{{{', '.join(map(str, members))}}};")
        most = max(len(signature.outputs) for signature in export.signatures)
        for schema in (variant.schema for variant in export.variants):
            words = f"{string(schema.name.qualified)}, {string(str(schema))}"
            yield f"  {{{words}, call_generic<{name}>, infer_generic<{name}>, {most}}},"

    def fixed_value(self, fixed: Fixed) -> str:
        kind, value = fixed
        if kind.startswith("FLOAT"):
            special = {"inf": "kInf", "-inf": "-kInf", "nan": "kNan"}
            value = [special.get(text, text) for text in value]
        members: dict[str, Callable[[], str]] = {
            "NONE": lambda: "nullptr",
            "STRING": lambda: string(value),
            "DTYPE": lambda: f"nullptr, {dtypes.ALL.index(value)}",
            "FLOAT": lambda: f"nullptr, 0, {value[0]}",
            "INTS": lambda: f"{self.array('i64', map(_integer, value))}, {len(value)}",
            "FLOATS": lambda: f"{self.array('f64', value)}, {len(value)}",
        }
        rest = members[kind]() if kind in members else f"nullptr, {_integer(value[0])}"
        return f"{{UPPER({kind}), {rest}}}"

    def config(self, signatures: Sequence[Signature]) -> str:
        steps = {STEP_NUMBERS[kind] for s in signatures for kind in s.steps}
        steps |= {0} if any(s.code for s in signatures) else set()
        settings = {
            "API(name)": f"{self.prefix}_##name",
            "UPPER(name)": f"{self.prefix.upper()}_##name",
            "OPSMITH_TARGET": string(self.platform.isas[0].name),
            "OPSMITH_THREADS": int(not self.platform.is_wasm),
            "OPSMITH_CUDA": min(self.platform.gpus, default=0),
            "OPSMITH_WEIGHTS": self.weights.size if self.weights else 0,
            "OPSMITH_TABLE": max([1, *(len(s.table) for s in signatures)]),
            "OPSMITH_STEPS": sum(1 << step for step in steps),
            "OPSMITH_SIZES": self.sizes,
            "OPSMITH_REGISTERS": max([1, *(s.code[0] for s in signatures if s.code)]),
        }
        levels = ", ".join(map(str, self.platform.levels))
        return "\n".join(
            [
                "// What this build needs of the runtime.",
                "#pragma once",
                f'#include "../../{self.prefix}.h"',
                *(f"#define {name} {value}" for name, value in settings.items()),
                f"constexpr int kCpuLevels[] = {{{levels}}};\n",
            ]
        )

    def write(self, exports: Sequence[Export]) -> Sources:
        rows = [row for k, e in enumerate(exports) for row in self.export(e, f"export{k}")]
        if self.weights:
            places = ", ".join([*self.weight_places, "nullptr"])
            self.lines.append(f"const char kWeightsHeader[65] = {string(self.weights.header())};")
            self.lines.append(f"const void** const kWeightPlaces[] = {{{places}}};")
        fixed = ", ".join(map(self.fixed_value, self.fixed))
        typed = [
            line
            for k, e in enumerate(exports)
            for line in interface.definitions(self.prefix, e, f"export{k}")
        ]
        self.sources.files["include/config.h"] = self.config(
            [s for e in exports for s in e.signatures]
        )
        self.sources.files["library.cpp"] = "\n".join(
            [
                *('#include "config.h"', '#include "call.h"', "", "namespace opsmith {", ""),
                *self.externs,
                *self.lines,
                f"const Argument kFixedValues[] = {{{fixed}}};",
                *("const API(operator) kOperators[] = {", *rows, "  {},", "};", "", "}", ""),
                *("using namespace opsmith;", "", *typed, ""),
            ]
        )
        return self.sources


def write_sources(
    prefix: str, platform: Platform, exports: Sequence[Export], weights: Weights | None
) -> Sources:
    """Constants go to `weights`, if there are any, and else into the library."""
    return _Writer(prefix, platform, weights).write(exports)
