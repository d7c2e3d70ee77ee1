"""Decides what a library exports: which variants, under which C names, with which signatures."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from opsmith.build import requests
from opsmith.build.declared import Declared, Variant, borrowed_variants
from opsmith.build.direct_calls import DirectCall, direct_calls
from opsmith.build.general import forms_of, signatures_for
from opsmith.build.platforms import Device
from opsmith.build.procedure_requests import Unknown
from opsmith.build.procedures import export_of
from opsmith.build.requests import Request
from opsmith.build.signatures import ANY_RANK, Signature, attempted, signature_for, specialised
from opsmith.build.training import Backward
from opsmith.errors import InvalidValueError, NeedsProcedure, OpsmithError, suggestion
from opsmith.frontend.tracing.promotion import NUMPY, Promotion
from opsmith.ir.dtypes import ALL, DType
from opsmith.schema.model import Kind, Name
from opsmith.selection.selection import Demand, Selection

# What `native/library/api.h` declares, less the library's prefix.
_TAKEN = """abi_version last_error find operator_at status context shape kind argument operator
    set_interrupt watch_steps load_weights use_weights"""
_INTERPRETED = "prim::"


@dataclass
class Export:
    """One C function. A functional variant shares it with its `out` variant."""

    variants: list[Variant]
    signatures: list[Signature]
    function: str = ""
    infer: str = ""
    has_state: bool = False  # its first argument is a model's state
    # If a model's last result holds sizes that depend on the data, the result and axis of each.
    result_sizes: Sequence[tuple[int, int]] = ()
    has_room: bool = False  # as models/results.py says

    def add(self, signatures: Iterable[Signature]) -> None:
        distinct = {s.identity: s for s in (*self.signatures, *signatures)}.values()
        # The first that fits a call is used, so the more particular come first.
        self.signatures = sorted(
            distinct,
            key=lambda s: (
                sum("ifc".find(x.dtype.kind) for x in s.items if x.dtype and x.is_number),
                sum(item.rank == ANY_RANK for item in s.items),
            ),
        )


@dataclass
class Contents:
    exports: list[Export] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _c_name(variant: Variant) -> str:
    def joined(name: Name) -> str:
        return "_".join(filter(None, (name.operator, name.overload)))

    schema = variant.schema
    if schema.kind is Kind.INPLACE:
        return joined(Name(None, schema.name.root, schema.name.overload)) + "_inplace"
    if schema.kind is not Kind.FUNCTIONAL or any(a.writes for a in schema.arguments):
        return joined(schema.name)
    outs = (s for s in variant.siblings if s.outs and s.inputs == schema.inputs)
    out = next((s for s in outs if len(s.outs) == len(variant.results)), None)
    if out:
        return joined(out.name)
    # A factory's `out` variant lacks its options, and so is another function.
    is_taken = any(joined(s.name) == joined(schema.name) + "_out" for s in variant.siblings)
    return joined(schema.name) + ("_new" if is_taken else "_out")


def _attempt(variant: Variant, asked: Iterable[Request], device: Device) -> list[Signature]:
    return attempted(partial(signature_for, variant, request, device) for request in asked)


def _signatures(
    variant: Variant,
    demand: Demand,
    promotion: Promotion,
    device: Device,
    only: Sequence[DType] | None,
) -> tuple[list[Signature], list[Request]]:
    """And the requests that they answer, but for those that a form does."""
    name, has_forms = variant.schema.name.qualified, bool(forms_of(variant))
    needs = demand.needs(name)
    signatures, asked = list[Signature](), list[Request]()
    selected = [x for x in requests.selected(needs.dtypes) if only is None or x in only]
    in_general = set(selected)

    def answer(found: Iterable[Request]) -> None:
        own = [r if promotion is NUMPY else replace(r, promotion=promotion) for r in found]
        signatures.extend(_attempt(variant, own, device))
        asked.extend(own)

    for_key = (
        variant.requests if isinstance(variant, DirectCall) else partial(requests.for_key, variant)
    )
    for key in sorted(needs.keys):
        for details in demand.calls.get((name, key), [{}]):
            try:
                answer(for_key(key, details))
            except (requests.Unbuildable, NeedsProcedure):
                if not has_forms or not (dtypes := requests.dtypes_of(key, details)):
                    raise
                in_general.update(dtypes)
    try:
        if has_forms:
            allowed = [dtype for dtype in ALL if dtype in in_general]
            signatures += signatures_for(variant, allowed, device) if allowed else []
        elif needs.dtypes != frozenset() and isinstance(variant, DirectCall):
            answer(for_key("", {}))
        elif needs.dtypes != frozenset():
            answer(requests.in_general(variant, selected))
    except requests.Unbuildable:
        if not (needs.keys and demand.selection.include_all_operators):
            raise
    return signatures, asked


def _result_count(item: Declared, demand: Demand) -> int | None:
    """A function without annotations shows its results only for the shapes of a recorded call."""
    for key in () if item.built_in else sorted(demand.needs(item.name).keys):
        for details in demand.calls.get((item.name, key), []):
            if "@shapes" in details and (draft := item.make(1)):
                return len(
                    specialised(
                        draft, next(requests.for_key(draft, key, details))
                    ).trace.graph.outputs
                )
    return None


def _name_functions(exports: list[Export]) -> None:
    counts = Counter(name for e in exports for name in (e.function, e.infer))
    counts.update(_TAKEN.split())
    taken = set(counts)
    for export in (e for e in exports if max(counts[e.function], counts[e.infer]) > 1):
        prefix = export.variants[0].schema.name.qualified.partition("::")[0] + "_"
        while {prefix + export.function, prefix + export.infer} & taken:
            prefix += "_"
        export.function, export.infer = prefix + export.function, prefix + export.infer
        taken |= {export.function, export.infer}


def _missing(
    selection: Selection, known: set[str], reached: set[str], hints: Iterable[str]
) -> list[str]:
    """An operator that is only reached through others needs no source of its own."""
    roots = {name.partition(".")[0] for name in known}
    lines: list[str] = []
    for name, entry in selection.operators.items():
        defined = name in known or (entry.include_all_overloads and name in roots)
        if (
            defined
            or name.startswith(_INTERPRETED)
            or (name in reached and not entry.is_root_operator)
        ):
            continue
        hint = suggestion(name, hints) if len(lines) < 20 else ""
        lines.append(f"{name}{hint and '.'}{hint}")
    return lines


def choose(
    declared: Mapping[str, Declared],
    selection: Selection,
    allow_missing: bool,
    promotion: Promotion,
    device: Device = "cpu",
    only: Sequence[DType] | None = None,
) -> Contents:
    """`only` narrows the dtypes of the operators that have no kernel keys."""
    declared = direct_calls() | borrowed_variants(selection.operators, declared) | dict(declared)
    own = any(not item.built_in for item in declared.values())
    exports: dict[tuple[object, str], Export] = {}
    contents, refused = Contents(), list[str]()
    known, demand = set(declared), Demand(selection)

    def add(variant: Variant, signatures: list[Signature]) -> None:
        function = _c_name(variant)
        blank = Export([], [], function, function.removesuffix("_out") + "_infer")
        export = exports.setdefault((variant.siblings[0], function), blank)
        if all(variant.schema != other.schema for other in export.variants):
            export.variants.append(variant)
        export.add(signatures)

    for name, item in sorted(declared.items()):
        by_name = demand.lists_as_root(name)
        by_default = not item.built_in if own else name.startswith("aten::")
        if not (by_name or (selection.include_all_operators and by_default)):
            continue
        try:
            if len(item.owners) > 1:
                kind = Unknown if item.jit and not item.jit.annotations else InvalidValueError
                raise kind("the sources define it twice; give one another `name=`")
            if item.jit:
                variant, signatures = export_of(item.jit, demand, promotion, device, only)
            elif variant := item.make(_result_count(item, demand)):
                signatures, asked = _signatures(variant, demand, promotion, device, only)
            else:
                known.remove(name)
                continue
        except OpsmithError as error:
            # Not every dtype suits in-place use, and nobody can annotate a built-in operator.
            implied = name not in selection.operators and name.partition(".")[0].endswith("_")
            lenient = item.built_in and (allow_missing or not by_name)
            lenient |= implied and not isinstance(error, requests.Unbuildable)
            # A `jit` function that nothing describes or names may be only a helper.
            lenient |= bool(item.jit) and (
                allow_missing or (isinstance(error, Unknown) and not by_name)
            )
            (contents.warnings if lenient else refused).append(f"{name} is not built: {error}")
            continue
        if not (variant and signatures):
            contents.warnings.append(f"{name} is not built: it has none of the selected dtypes")
            continue
        add(variant, signatures)
        if not item.jit and any(x.is_used_for_training for x in demand.entries(name).values()):
            backward = Backward(variant)
            if backward.schema.name.qualified not in declared:
                with suppress(OpsmithError):  # flags default to training, gradient or none
                    add(backward, _attempt(backward, backward.requests(asked), device))

    contents.exports = [export for export in exports.values() if export.signatures]
    _name_functions(contents.exports)
    reached = {name for e in contents.exports for s in e.signatures for name in s.reached}
    if missing := _missing(selection, known, reached, declared):
        text = f"no source defines {len(missing)} selected operator(s):\n  " + "\n  ".join(missing)
        if allow_missing:
            contents.warnings.append(text)
        else:
            refused.append(f"{text}\nName the files that do, or pass --allow-missing.")
    if skipped := [n for n in selection.operators if n.startswith(_INTERPRETED) and n not in known]:
        contents.warnings.append(
            f"{', '.join(skipped)}: skipped, as these are steps of TorchScript's interpreter"
        )
    if not (contents.exports or refused) and any(item.jit for item in declared.values()):
        refused = contents.warnings  # the library would be empty
    if refused:
        raise InvalidValueError("\n".join(refused))
    return contents
