"""Makes the signatures that serve a built-in operator at any rank, from its forms."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opsmith.build import forms
from opsmith.build.aten_forms import EACH, SAME, USUAL, forms_by_name
from opsmith.build.declared import LibraryVariant, Variant
from opsmith.build.form_programs import Integer, Job, Operand, Tensors, compiled
from opsmith.build.forms import Axis, Floats, Form, Integers, Reader, Role, Unused
from opsmith.build.platforms import Device
from opsmith.build.requests import Slot, number_types
from opsmith.build.signatures import Arrangement, Fixed, Item, Signature, attempted, number_name
from opsmith.ir.dtypes import FLOAT64, DType
from opsmith.library.binding import default_of
from opsmith.library.patterns import RUN_TIME_TYPES, flattened
from opsmith.native_tables import enumeration
from opsmith.schema.model import Argument

_KINDS = enumeration("PREFIX_kind", "api.h")


def forms_of(variant: Variant) -> list[Form]:
    if not isinstance(variant, LibraryVariant) or not variant.is_built_in:
        return []
    group = variant.runner.kernels.group
    name = group.label.replace("_copy", "") if group.has_tag("view_copy") else group.label
    return [] if variant.runner.kernels.body().elementwise else forms_by_name().get(name, [])


class _Keep:
    """`keepdim`, which only changes how the result is viewed."""


def _usual(argument: Argument, dtype: DType, number: DType) -> list[Any]:
    kind, absent = argument.type, [None] * argument.type.is_optional
    if kind.has_tensors:
        return [*absent, dtype]
    if kind.base in RUN_TIME_TYPES:
        return [*absent, Slot(number if kind.base == "Scalar" else FLOAT64, (), True)]
    if kind.base == "bool":
        return [_Keep] if argument.name == "keepdim" else [False, True, *absent]
    if kind.base in ("int", "SymInt"):
        length = re.search(r"\d+", str(kind))
        return [*absent, Integers(f"~n{length[0]}" if length else "n")]
    return [None]


def _alternatives(
    argument: Argument, form: Form, dtype: Any, number: DType, fixes_numbers: bool
) -> list[Any]:
    usual = _usual(argument, dtype, number)
    given = form.arguments.get(argument.name or "", USUAL.get(argument.name or "", ...))
    found = usual if given is ... else given if isinstance(given, list) else [given]
    found = [usual[-1] if x is ... else dtype.numpy if x is SAME else x for x in found]
    if fixes_numbers and argument.type.base in RUN_TIME_TYPES and argument.default is not None:
        return [default_of(argument)]
    if not argument.type.has_tensors:
        return [Slot(x, (), True) if isinstance(x, DType) else x for x in found]
    if argument.type.is_list:
        own = USUAL.get(argument.name or "", dtype)
        return [[own if there is True else there or None for there in items] for items in found]
    return found


def _any_of(argument: Argument, *kinds: str) -> Item:
    kinds = kinds or (
        "INTS" if argument.type.is_list else "INT",
        *["NONE"] * argument.type.is_optional,
    )
    return Item(kinds=sum(1 << _KINDS[kind] for kind in kinds))


class _Call:
    """What a library does with each item of a call, and what the body then gets."""

    def __init__(self, form: Form, chosen: dict[Argument, Any]) -> None:
        self.form, self.roles = form, list[Role]()
        self.operands: list[Operand] = []
        self.integers: list[Integers] = []
        self.items: dict[Argument, list[Item]] = {argument: [] for argument in chosen}
        widths = (1 + len(value) if isinstance(value, list) else 1 for value in chosen.values())
        self._starts = dict(zip(chosen, itertools.accumulate(widths, initial=0), strict=False))
        tensors = [argument for argument in chosen if argument.type.has_tensors]
        self._patterns = dict(zip(tensors, form.sides[0], strict=False))
        self._named = [argument for argument, value in chosen.items() if isinstance(value, Axis)]
        is_list = any(argument.type.is_list for argument in self._named)
        self.reader = Reader({"@": forms.RANK if is_list else len(self._named)})

        self.roles += (Role(forms.AXIS, self._starts[argument]) for argument in self._named)
        # Indices name the axes that they are for.
        self._indices = [a for a in tensors if a.type.inner.is_optional and "@" in form.pattern]
        for argument in self._indices:
            self.roles += (
                Role(forms.FIXED_AXIS, 0, k) for k, x in enumerate(chosen[argument]) if x
            )
        if self.roles or form.rules:
            self.roles.append(
                Role(forms.AXES, self._starts[tensors[0]] + tensors[0].type.is_list, form.rules)
            )

        def turn(argument: Argument) -> int:
            if isinstance(value := chosen[argument], Integers) and "#" in value.group:
                return 0
            return 1 if argument.type.has_tensors else 2

        self.seen = {a: self._read(a, chosen[a]) for a in sorted(chosen, key=turn)}

    def _operand(self, dtype: DType, shape: tuple[int | str, ...] | None) -> Operand:
        self.operands.append(Operand(len(self.operands), dtype, shape))
        return self.operands[-1]

    def _tensor(self, argument: Argument, dtype: DType | None) -> Operand | None:
        items = self.items[argument]
        if dtype is None:
            items.append(Item())
            return None
        groups = self.reader.groups(self._patterns[argument])
        self.roles.append(Role(forms.TENSOR, self._starts[argument] + len(items), 0, groups))
        items.append(Item(dtype, input=len(self.operands)))
        return self._operand(
            dtype, tuple(f"n{g.symbol + k}" for g in groups for k in range(g.slots))
        )

    def _read(self, argument: Argument, value: Any) -> Any:
        items, start = self.items[argument], self._starts[argument]
        if isinstance(value, list):
            items.append(Item(fixed=Fixed("TENSORS", (len(value),))))
            found = [x for dtype in value if (x := self._tensor(argument, dtype))]
            skipped = len(self.operands[0].shape or ()) - len(found)
            return Tensors((None,) * skipped * (argument in self._indices) + tuple(found))
        if argument.type.has_tensors:
            return self._tensor(argument, value)
        if isinstance(value, Integers):
            (group,) = self.reader.groups(value.group, is_list=True)
            self.roles.append(Role(forms.INTEGERS, start, value.fill, (group,)))
            items.append(_any_of(argument, "INTS" if argument.type.is_list else "INT"))
            places = [Integer(len(self.integers) + k) for k in range(group.slots)]
            self.integers += [value] * group.slots
            return tuple(places) if argument.type.is_list else places[0]
        if isinstance(value, Floats):
            items.append(replace(_any_of(argument, "FLOATS"), input=len(self.operands)))
            return self._operand(FLOAT64, (value.length,))
        if isinstance(value, Slot):
            items.append(Item(value.dtype, True, 0, len(self.operands)))
            return self._operand(value.dtype, None)
        if isinstance(value, Axis):
            items.append(_any_of(argument, *value.kinds))
            if value.seen is not ...:
                return value.seen
            if argument.type.is_list:
                return tuple(range(-self.reader.slots["@"], 0))
            return self._named.index(argument) - len(self._named)
        if isinstance(value, Unused) or value is _Keep:
            self.roles += [Role(forms.KEEP, start)] * (value is _Keep)
            items.append(_any_of(argument))
            return isinstance(value, Unused) and value.seen
        items.append(Item(fixed=Fixed.of(argument.name, value)))
        return value


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, Slot):
        return number_name(value.dtype)
    is_any = isinstance(value, Integers | Floats | Axis | Unused) or value is _Keep
    return "any" if is_any else repr(value) if isinstance(value, str) else str(value)


def _signature(
    variant: LibraryVariant, form: Form, chosen: dict[Argument, Any], made: Any, device: Device
) -> Signature:
    """`made` is the dtype of an `out` that stands for a `dtype` argument."""
    call, schema = _Call(form, chosen), variant.schema
    given = variant.runner.given([call.seen.get(a, Slot(made)) for a in schema.arguments])
    job = Job(
        variant.runner.kernels,
        tuple(value for _, value in given),
        tuple(call.operands),
        tuple(call.integers),
        form.example,
        "=>" in form.pattern,
        tuple(chosen.get(target) for target in variant.destinations),  # type: ignore[arg-type]
        device,
    )
    signature, *finders = compiled(job)
    outputs, roles, fresh = enumerate(signature.outputs), [], list[Item]()
    for target, length, pattern in zip(
        variant.destinations, signature.results, form.sides[1], strict=True
    ):
        own = [Item(dtype, output=k) for k, dtype in itertools.islice(outputs, length or 1)]
        roles += [Role(forms.TENSOR, 0, 0, call.reader.groups(pattern))] * len(own)
        if target in chosen:
            own = [replace(call.items[target][0], output=own[0].output)]
        elif length is not None:
            own.insert(0, Item(fixed=Fixed("TENSORS", (length,))))
        if target:
            call.items[target] = own
        else:
            fresh += own
    assert signature.ranks == tuple(sum(g.slots for g in role.groups) for role in roles), form
    text = ", ".join(f"{argument.name}={_spelled(value)}" for argument, value in chosen.items())
    return replace(
        signature,
        items=(*(item for argument in schema.arguments for item in call.items[argument]), *fresh),
        input_items=sum(len(call.items[argument]) for argument in chosen),
        text=f"({text}) -> {', '.join(map(str, signature.outputs))}",
        tensors=tuple(
            {"name": argument.name, "dtype": dtype.name, "shape": None}
            for argument, value in chosen.items()
            for dtype in flattened([value])
            if isinstance(dtype, DType)
        ),
        form=Arrangement(tuple(call.roles), tuple(roles), tuple(finders)),
    )


def _choices(
    variant: LibraryVariant, form: Form, allowed: Sequence[DType]
) -> Iterator[tuple[dict[Argument, Any], Any]]:
    inputs, fixes_numbers = variant.schema.inputs, variant.runner.kernels.body().fixes_numbers
    is_factory = not any(argument.type.has_tensors for argument in inputs)
    converts, names_dtype = (
        form.arguments.get("dtype") is EACH,
        any(a.name == "dtype" for a in inputs),
    )
    for dtype in [*[None] * (is_factory and names_dtype), *allowed]:
        results = [*[None] * names_dtype, *allowed] if converts and not is_factory else [dtype]
        for made, number in itertools.product(results, number_types(filter(None, [dtype]))):
            choices = [
                [made and made.numpy]
                if converts and a.name == "dtype"
                else _alternatives(a, form, dtype, number, fixes_numbers)
                for a in inputs
            ]
            for values in itertools.product(*choices):
                yield dict(zip(inputs, values, strict=True)), made


def signatures_for(variant: Variant, allowed: Sequence[DType], device: Device) -> list[Signature]:
    assert isinstance(variant, LibraryVariant)
    calls = [
        (form, *choice) for form in forms_of(variant) for choice in _choices(variant, form, allowed)
    ]
    return attempted(partial(_signature, variant, *call, device) for call in calls)
