"""A schema file as a whole: its operators, each with its declared and generated variants."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from opsmith.documents import Document, PathLike
from opsmith.schema.entries import Entry, EntryReader, InnerLoop
from opsmith.schema.model import Argument, Kind, Schema
from opsmith.schema.variants import functional_of, out_of, signature

_COMPOSITE = "it is a composite: give it a `dispatch:` kernel or the tag `core`"


@dataclass(eq=False)
class Group:
    """The variants of one operator."""

    signature: Schema
    variants: dict[Kind, Entry] = field(default_factory=dict)

    @property
    def lead(self) -> Entry:
        return next(self.variants[kind] for kind in Kind if kind in self.variants)

    @property
    def label(self) -> str:
        return self.lead.name.removeprefix("aten::")

    @property
    def results(self) -> tuple[Argument, ...]:
        """Of the functional form."""
        return self.signature.returns

    @property
    def options(self) -> tuple[Argument, ...]:
        """A factory's dtype, layout, device and pinning, which its `out` variant lacks."""
        common = {argument.name for argument in self.signature.arguments}
        return tuple(a for a in self.lead.schema.inputs if a.name not in common)

    @property
    def loops(self) -> dict[str, InnerLoop]:
        return {k: loop for entry in self.variants.values() for k, loop in entry.loops.items()}

    def has_tag(self, tag: str) -> bool:
        return any(tag in entry.tags for entry in self.variants.values())


def _without_defaults(schema: Schema) -> Schema:
    return replace(schema, arguments=tuple(replace(a, default=None) for a in schema.arguments))


class Catalog:
    """Reads a file. Its problems are left in `document`, for a caller to add to and check."""

    def __init__(self, path: PathLike | Document, base: PathLike | None = None) -> None:
        borrowed = None if base is None else Catalog(base).checked().entries
        self.document = path if isinstance(path, Document) else Document.read(path)
        self.entries: dict[str, Entry] = {}
        reader = EntryReader(self.document, borrowed)
        for entry in reader.entries():
            self._declare(entry)
        self.skipped = reader.skipped
        self.notes = list(reader.skipped)
        self.groups = list(self._grouped())
        for group in self.groups:
            self._complete(group)
            self._check_delegates(group)

    def checked(self) -> "Catalog":
        self.document.check()
        return self

    def _note(self, entry: Entry, text: str) -> None:
        self.notes.append(f"{self.document.place(entry.node)}: {entry.schema.name} {text}")

    def _declare(self, entry: Entry) -> None:
        first = self.entries.setdefault(entry.name, entry)
        same_name = replace(entry.schema, name=first.schema.name)  # `aten::` may be left out
        if (
            replace(entry, schema=same_name) != first
            or entry.autogen.keys() != first.autogen.keys()
        ):
            self.document.problem(
                entry.node,
                f"{entry.schema.name} conflicts with its entry at {self.document.place(first.node)}"
                ". Remove one, or give it another overload name",
            )
        elif first is not entry:
            kernels = tuple(dict.fromkeys(first.kernels + entry.kernels))
            self.entries[entry.name] = replace(first, kernels=kernels)

    def _grouped(self) -> Iterator[Group]:
        groups: dict[Schema, Group] = {}
        for entry in self.entries.values():
            common = signature(entry.schema)
            group = groups.setdefault(common, Group(common))
            if (first := group.variants.setdefault(entry.schema.kind, entry)) is not entry:
                self.document.problem(
                    entry.node,
                    f"{entry.schema.name} conflicts with {first.schema.name} at "
                    f"{self.document.place(first.node)}: no call could tell them apart",
                )
        # A lone functional schema joins the variants that differ from it only in a default.
        lacking = defaultdict(list)
        for group in groups.values():
            if Kind.FUNCTIONAL not in group.variants:
                lacking[_without_defaults(group.signature)].append(group)
        for group in groups.values():
            lone = list(group.variants) == [Kind.FUNCTIONAL]
            if lone and (others := lacking.get(_without_defaults(group.signature))):
                other = others.pop()
                self._note(group.lead, f"is grouped with {other.label}, though a default differs")
                other.variants[Kind.FUNCTIONAL] = group.lead
            else:
                yield group

    def _exclusion(self, group: Group) -> str | None:
        entries = group.variants.values()
        asked = any(entry.autogen for entry in entries)
        if any(e.schema.is_view for e in entries) or (group.has_tag("inplace_view") and not asked):
            return "it is a view"
        if all(entry.manual for entry in entries):
            return "it has a manual binding"
        if all(entry.composite for entry in entries) and not group.has_tag("core"):
            return _COMPOSITE
        return "it is the base file's" if all(entry.borrowed for entry in entries) else None

    def _missing(self, group: Group, asked: list[str]) -> Iterator[Schema]:
        variants = group.variants
        order = (Kind.MUTABLE, Kind.INPLACE, Kind.OUT, Kind.FUNCTIONAL)
        source = next(variants[kind] for kind in order if kind in variants)
        has_out = Kind.OUT in variants
        if list(variants) == [Kind.OUT] and not asked:
            self._note(source, "has only an out variant; `autogen:` can add a functional one")
            return
        if not has_out and (out := out_of(source.schema)) is None:
            self._note(source, "can have no out variant")
        elif not has_out and out and any("out" in name.partition(".")[2] for name in asked):
            has_out = True
            yield out
        if Kind.FUNCTIONAL not in variants:
            if has_out or asked:
                yield functional_of(source.schema)
            else:
                self._note(source, "has no functional variant; `autogen:` can add one")

    def _complete(self, group: Group) -> None:
        namespace = f"{group.signature.name.namespace}::"
        asked = {
            name.removeprefix(namespace): node
            for entry in group.variants.values()
            for name, node in entry.autogen.items()
        }
        lead, excluded = group.lead, self._exclusion(group)
        made = []
        for schema in [] if excluded else list(self._missing(group, list(asked))):
            entry = Entry(schema, lead.node, generated=True, tags=frozenset({"generated"}))
            made.append(entry.name.removeprefix(namespace))
            if (first := self.entries.setdefault(entry.name, entry)) is entry:
                group.variants[schema.kind] = entry
            else:
                problem = f"cannot generate {schema.name}: {self.document.place(first.node)} has it"
                self.document.problem(asked.get(made[-1], lead.node), problem)
        for name, node in asked.items():
            if excluded is _COMPOSITE:  # PyTorch's own file has such lines
                self._note(lead, f"gets no {name:.80}, as {excluded}")
                self.skipped.append(self.notes[-1])
            elif name not in made:
                out = None if Kind.OUT in group.variants else out_of(lead.schema)
                possible = made + ([str(replace(out.name, namespace=None))] if out else [])
                reason = f"it can be {' or '.join(possible)}" if possible else excluded
                if namespace + name in self.entries:
                    reason = "it is declared already"
                reason = excluded or reason or "this operator can have no other variant"
                offset = node.value.find(name)
                self.document.problem(node, f"autogen cannot make {name:.80}: {reason}", offset)

    def _check_delegates(self, group: Group) -> None:
        out = group.variants.get(Kind.OUT)
        for entry in group.variants.values():
            if entry.delegate and not (out and out.name == entry.delegate.qualified):
                hint = f" Did you mean {out.schema.name}?" if out else ""
                problem = f"its delegate {entry.delegate} is no out variant with this signature."
                self.document.problem(entry.node, problem + hint)
