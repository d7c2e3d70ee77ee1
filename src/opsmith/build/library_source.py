"""Writes a library's tables of operators and signatures, and its settings."""

from collections.abc import Callable, Iterator, Sequence

from opsmith.backends.cpp import string
from opsmith.backends.cpu.one_lane import OneLane, most_operands
from opsmith.backends.cpu.units import Winograd
from opsmith.backends.tables import CONTROL_KINDS, STEP_KINDS
from opsmith.build import interface
from opsmith.build.exports import Export
from opsmith.build.forms import Role
from opsmith.build.platforms import Platform
from opsmith.build.signatures import Arrangement, Fixed, Item, ProcedureCall, Signature
from opsmith.build.table_entries import EntryWriter, Sources
from opsmith.build.weights import Weights
from opsmith.ir import dtypes
from opsmith.passes.kernels import Reduction


def _integer(number: int) -> str:
    return str(number) if abs(number) < 2**31 else f"i64({number % 2**64}ull)"


def _room(signatures: Sequence[Signature]) -> tuple[int, int]:
    """The most dimensions and operands that a microcontroller's steps have."""
    ranks = (max([s.needs.rank, *(x.rank for x in s.items)]) for s in signatures)
    kernels = (x for s in signatures for x in s.table if isinstance(x, OneLane))
    operands = (*map(most_operands, kernels), *(s.needs.operands for s in signatures))
    return 64 if any(s.form for s in signatures) else max([8, *ranks]), max([3, *operands])


class _Writer(EntryWriter):
    def __init__(self, prefix: str, platform: Platform, weights: Weights | None) -> None:
        super().__init__(prefix, platform, weights)
        self.fixed: dict[Fixed, int] = {Fixed("NONE"): 0}

    def expected(self, item: Item) -> str:
        if item.kinds:
            return f"{{Expected::kAnyOf, 0, 0, {item.input}, -1, {item.kinds}}}"
        if item.fixed or item.dtype is None:
            index = self.fixed.setdefault(item.fixed or Fixed("NONE"), len(self.fixed))
            return f"{{Expected::kFixed, 0, 0, -1, -1, {index}}}"
        self.sizes |= 0 if item.is_number else item.dtype.size
        form, code = "kNumber" if item.is_number else "kTensor", dtypes.ALL.index(item.dtype)
        return f"{{Expected::{form}, {code}, {item.rank}, {item.input}, {item.output}, 0}}"

    def roles(self, roles: Sequence[Role]) -> str:
        def written(role: Role) -> str:
            groups = self.array("Group", (f"{{{', '.join(map(str, g))}}}" for g in role.groups))
            return f"{{{role.kind}, {role.item}, {len(role.groups)}, {role.value:d}, {groups}}}"

        return self.array("Role", map(written, roles))

    def form(self, form: Arrangement) -> str:
        finders = self.array("Signature", map(self.signature, form.finders))
        arrays = f"{self.roles(form.inputs)}, {self.roles(form.outputs)}, {finders}"
        return self.array("Arrangement", [f"{{{arrays}, {len(form.inputs)}, {len(form.finders)}}}"])

    def procedure(self, call: ProcedureCall) -> str:
        rows = (f"{{{x.layout}, {x.group}, {x.is_written:d}}}" for x in call.operands)
        flags = f"{call.sizes_depend_on_data:d}, {call.has_scalar_tensors:d}"
        return self.array("ProcedureInfo", [f"{{{self.array('ProcedureOperand', rows)}, {flags}}}"])

    def signature(self, s: Signature) -> str:
        self.sources.has_drivers |= not s.step_kinds <= {"map", "take", *CONTROL_KINDS}
        self.sizes |= s.needs.taken_sizes * ("take" in s.step_kinds)
        code, *table = self.table(s)
        members = (
            self.array("Expected", map(self.expected, s.items)),
            *(len(s.items), s.input_items, s.inputs, len(s.outputs)),
            self.array("u8", map(dtypes.ALL.index, s.outputs)),
            self.array("CodeWord", code),
            *table,
            self.array("const char*", map(string, s.errors)),
            self.form(s.form) if s.form else "nullptr",
            *([self.procedure(s.procedure)] if s.procedure else []),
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
            int(export.has_state),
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
        steps = {STEP_KINDS[kind] for s in signatures for kind in s.step_kinds}
        steps |= {STEP_KINDS["map"]} if any(s.code for s in signatures) else set()
        items = [item for s in signatures for item in s.items]
        units = [x for s in signatures for x in s.table]
        is_short = all(-(2**15) <= word < 2**15 for s in signatures for word in s.code or ())
        settings = {
            "API(name)": f"{self.prefix}_##name",
            "UPPER(name)": f"{self.prefix.upper()}_##name",
            "OPSMITH_TARGET": string(self.platform.isas[0].name),
            "OPSMITH_THREADS": int(bool(self.platform.system)),
            "OPSMITH_BARE": int(self.platform.is_bare),
            "OPSMITH_BACKEND": string(f"on_{self.platform.device}.h"),
            "OPSMITH_ELEMENTWISE": int(any(s.is_elementwise for s in signatures)),
            "OPSMITH_NUMBERS": int(any(x.is_number for x in items)),
            "OPSMITH_FIXED": int(any(not x.kinds and (x.fixed or not x.dtype) for x in items)),
            "OPSMITH_WEIGHTS": self.weights.size if self.weights else 0,
            "OPSMITH_STATE": self.weights.state_bytes if self.weights else 0,
            "OPSMITH_FORMS": int(any(s.form for s in signatures)),
            "OPSMITH_TABLE": max([1, *(len(s.table) for s in signatures)]),
            "OPSMITH_ARRAYS": max(
                [1, *(max(len(s.items), s.inputs + len(s.outputs)) for s in signatures)]
            ),
            "OPSMITH_OUTPUTS": max([1, *(len(s.outputs) for s in signatures)]),
            "OPSMITH_STEPS": sum(1 << step for step in steps),
            "OPSMITH_LOOPS": int(STEP_KINDS["loop"] in steps and not self.platform.is_bare),
            "OPSMITH_COLUMN_SUMS": int(
                any(isinstance(x, Reduction) and x.column_sums for x in units)
            ),
            "OPSMITH_WINOGRAD": int(any(isinstance(x, Winograd) for x in units)),
            "OPSMITH_LEVEL": max(self.platform.levels),
            "OPSMITH_SIZES": self.sizes,
            "OPSMITH_CODE_WORD": "i16" if is_short else "i32",
            "OPSMITH_REGISTERS": max([1, *(s.code[0] for s in signatures if s.code)]),
        }
        if procedures := [s for s in signatures if s.procedure]:
            words = (sum(1 + 2 * x.rank for x in s.items if x.input >= 0) for s in procedures)
            settings["OPSMITH_WORDS"] = max([1, *words])
            settings["OPSMITH_PROCEDURES"] = 1
            settings["OPSMITH_ONLY_PROCEDURES"] = int(len(procedures) == len(signatures))
        if self.platform.is_bare:
            settings["OPSMITH_RANK"], settings["OPSMITH_OPERANDS"] = _room(signatures)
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
            starts = "".join(f"{{{at}, {source}, {n}}}, " for at, source, n in self.weights.starts)
            own = b"".join(self.weights.parts()) if self.platform.is_bare else self.weights.header
            self.lines.append(f"alignas(8) const char kWeightsHeader[] = {string(own)};")
            self.lines.append(f"const StateStart kStateStarts[] = {{{starts}{{}}}};")
        fixed = ", ".join(map(self.fixed_value, self.fixed))
        typed = [
            line
            for k, e in enumerate(exports)
            for line in interface.definitions(self.prefix, e, f"export{k}")
        ]
        self.sources.files["include/config.h"] = self.config(
            [own for e in exports for s in e.signatures for own in s.programs]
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
