"""`ops.Selection`: the operators and dtypes that a build keeps."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import yaml

from opsmith.documents import PathLike, read_bytes, write_text
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.ir.dtypes import as_dtype
from opsmith.schema.model import Name, Schema
from opsmith.schema.scalar_types import NAME_OF
from opsmith.selection.keys import DEFAULT, call_feature, read_feature
from opsmith.selection.reading import (
    MAX_BYTES,
    NAME,
    SelectedOperator,
    check_readable,
    listed,
    read_fields,
)

# What PyTorch's kernel tags add to an operator's name, as in `add_stub` and `exp_vml_cpu`.
_TAG_SUFFIX = re.compile(r"(_(stub|vml|cpu|cuda|kernel|impl|out))*_?$")


@dataclass(frozen=True)
class Needs:
    """What to build of one operator: these kernel keys, and its general form for these dtypes."""

    keys: frozenset[str]
    dtypes: frozenset[str] | None  # None is all of them

    def covers(self, other: "Needs") -> bool:
        wider = self.dtypes is None or (other.dtypes is not None and other.dtypes <= self.dtypes)
        return wider and other.keys <= self.keys


def _name(operator: str | Schema) -> str:
    if isinstance(operator, Schema):
        return operator.name.qualified
    if not isinstance(operator, str):
        raise ArgumentError(f"expected a name or a schema, not {type(operator).__name__}")
    return Schema.parse(operator).name.qualified if "(" in operator else operator


def _sorted(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(items)))


def _united(a: tuple[str, ...] | None, b: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return None if a is None and b is None else _sorted((*(a or ()), *(b or ())))


def _united_tables(
    a: Mapping[str, Sequence[str]], b: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    return {key: (*a.get(key, ()), *b.get(key, ())) for key in (*a, *b)}


@dataclass(frozen=True)
class Selection:
    """The contents of a `selected_operators.yaml`. Its queries answer as torchgen's do."""

    operators: Mapping[str, SelectedOperator] = field(default_factory=dict)
    include_all_operators: bool = False
    include_all_non_op_selectives: bool = False
    kernel_metadata: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    et_kernel_metadata: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    custom_classes: frozenset[str] = frozenset()
    build_features: frozenset[str] = frozenset()
    debug_info: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        own = vars(self)
        own["operators"] = MappingProxyType(dict(sorted(self.operators.items())))
        for table in ("kernel_metadata", "et_kernel_metadata"):
            own[table] = MappingProxyType({k: _sorted(own[table][k]) for k in sorted(own[table])})
        for names in ("custom_classes", "build_features"):
            own[names] = frozenset(own[names])

    def __hash__(self) -> int:
        return hash((*self.operators.items(), *self.et_kernel_metadata.items()))

    def __repr__(self) -> str:
        count = "all" if self.include_all_operators else len(self.operators)
        return f"<selection of {count} operators>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection.from_dict, (self.to_dict(),)

    @classmethod
    def all(cls) -> "Selection":
        """Every operator."""
        return cls(include_all_operators=True)

    @classmethod
    def from_names(
        cls, names: Iterable[str | Schema], root: bool = True, training: bool = True
    ) -> "Selection":
        """Every overload and every dtype of these operators."""
        found = list(map(_name, [names] if isinstance(names, str) else names))
        if wrong := [name for name in found if not NAME.fullmatch(name)]:
            raise InvalidValueError(f"an operator's name is like aten::add.out, not {wrong[0]!r}")
        return cls(**listed(found, bool(root), bool(training)))

    @classmethod
    def load(cls, path: PathLike) -> "Selection":
        """Reads the full mapping, a list, one name a line, a schema file, or PyTorch's trace."""
        return cls(**read_fields(os.fspath(path), read_bytes(path, MAX_BYTES)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Selection":
        """From what a file would hold."""
        try:
            text = yaml.safe_dump(dict(data), width=1 << 30)
        except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"a selection is a dict of plain values: {error}") from None
        return cls(**read_fields("<dict>", text))

    def to_dict(self) -> dict[str, Any]:
        """What a file would hold."""

        def plain(values: Mapping[str, Any]) -> dict[str, Any]:
            kept = ((k, v) for k, v in sorted(values.items()) if v is not None)
            return {k: sorted(v) if isinstance(v, tuple | frozenset) else v for k, v in kept}

        return plain(
            {
                "operators": {name: plain(asdict(op)) for name, op in self.operators.items()},
                "include_all_operators": self.include_all_operators,
                "include_all_non_op_selectives": self.include_all_non_op_selectives,
                "kernel_metadata": plain(self.kernel_metadata),
                "et_kernel_metadata": plain(self.et_kernel_metadata),
                "custom_classes": self.custom_classes,
                "build_features": self.build_features,
                "debug_info": self.debug_info,
            }
        )

    def save(self, path: PathLike) -> None:
        """Replaces the file in one step."""
        check_readable(os.fspath(path), text := self._text())
        write_text(path, text)

    def _text(self) -> str:
        return yaml.safe_dump(self.to_dict(), width=1 << 30)

    def is_operator_selected(self, name: str | Schema) -> bool:
        """Whether it is listed, by its own name or with all overloads."""
        return bool(Demand(self).entries(_name(name))) or self.include_all_operators

    def is_operator_selected_for_training(self, name: str | Schema) -> bool:
        """Whether its backward pass is wanted too."""
        entries = Demand(self).entries(_name(name)).values()
        return self.include_all_operators or any(entry.is_used_for_training for entry in entries)

    def is_root_operator(self, name: str | Schema) -> bool:
        """Whether the model calls it, and not only another operator."""
        return Demand(self).lists_as_root(_name(name)) or self.include_all_operators

    def is_kernel_dtype_selected(self, kernel_tag: str | Schema, dtype: Any) -> bool:
        """`dtype` is a dtype, or PyTorch's name for one, such as "Float"."""
        if self.include_all_operators or self.include_all_non_op_selectives:
            return True
        name = dtype if isinstance(dtype, str) else NAME_OF[as_dtype(dtype)]
        name = {own.name: theirs for own, theirs in NAME_OF.items()}.get(name, name)
        tag = kernel_tag if isinstance(kernel_tag, str) else _name(kernel_tag)
        return name in self.kernel_metadata.get(tag, ())

    def et_get_selected_kernels(
        self, op_name: str | Schema, kernel_key: Iterable[str]
    ) -> list[str]:
        """Those of an operator's kernel keys that its recorded calls need."""
        name, offered = _name(op_name), list(kernel_key)
        if name not in self.et_kernel_metadata:
            return offered if self.include_all_operators else []
        if DEFAULT in self.et_kernel_metadata[name]:
            return offered
        by_tensors = {key.partition("/")[2]: key for key in reversed(offered) if key != DEFAULT}
        needed = {
            key: by_tensors.get(key.partition("/")[2], DEFAULT)
            for key in self.et_kernel_metadata[name]
        }
        if lacking := [key for key, kernel in needed.items() if kernel not in offered]:
            raise InvalidValueError(f"{name} has no kernel for {lacking[0]}, and no default one")
        return sorted(set(needed.values()))

    def __or__(self, other: "Selection") -> "Selection":
        """Whatever either one builds or exports, the result does too."""
        if not isinstance(other, Selection):
            return NotImplemented
        sides, operators = (self, other), {}
        demands = list(map(Demand, sides))
        for name in {*self.operators, *other.operators}:
            a, *rest = (side.operators[name] for side in sides if name in side.operators)
            b = rest[0] if rest else a
            operators[name] = SelectedOperator(
                any(side.lists_as_root(name) for side in demands),
                a.is_used_for_training or b.is_used_for_training,
                a.include_all_overloads or b.include_all_overloads,
                _united(a.debug_info, b.debug_info),
            )
        merged = Selection(
            operators,
            self.include_all_operators or other.include_all_operators,
            self.include_all_non_op_selectives or other.include_all_non_op_selectives,
            _united_tables(self.kernel_metadata, other.kernel_metadata),
            _united_tables(self.et_kernel_metadata, other.et_kernel_metadata),
            self.custom_classes | other.custom_classes,
            self.build_features | other.build_features,
            _united(self.debug_info, other.debug_info),
        )
        whole = Demand(merged)
        # One side's keys, tags or details must not narrow what the other leaves open.
        names = {name: name for name in (*merged.operators, *merged.et_kernel_metadata)}
        names |= {f"{name}.*": name for name in merged.operators if "." not in name}
        widened = {
            entry: [DEFAULT]
            for name, entry in names.items()
            for side, own in zip(sides, demands, strict=True)
            if side.is_root_operator(name) and not whole.needs(name).covers(own.needs(name))
        }
        plain = {
            call_feature(name, key, {})
            for name, key in whole.calls
            for side, own in zip(sides, demands, strict=True)
            if key in side.et_kernel_metadata.get(name, ()) and (name, key) not in own.calls
        }
        keys = _united_tables(merged.et_kernel_metadata, widened)
        return replace(
            merged, et_kernel_metadata=keys, build_features=merged.build_features | plain
        )


class Demand:
    """What a selection asks of a build."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def entries(self, name: str) -> dict[str, SelectedOperator]:
        """Those that select it: its own first, then that of all its overloads."""
        found = {name: self.selection.operators[name]} if name in self.selection.operators else {}
        bare = self.selection.operators.get(name.partition(".")[0])
        return found | (
            {name.partition(".")[0]: bare} if bare and bare.include_all_overloads else {}
        )

    def lists_as_root(self, name: str) -> bool:
        return any(entry.is_root_operator for entry in list(self.entries(name).values())[:1])

    @cached_property
    def _dtypes_by_root(self) -> dict[str, frozenset[str]]:
        """For each operator that a tag names. Under "", every dtype in the file."""
        found = defaultdict[str, set[str]](set)
        for tag, dtypes in self.selection.kernel_metadata.items():
            root = _TAG_SUFFIX.sub("", tag.rpartition("::")[2].partition(".")[0][:200])
            for key in (root, "") if dtypes else ():
                found[key].update(dtypes)
        return {root: frozenset(dtypes) for root, dtypes in found.items()}

    @cached_property
    def calls(self) -> dict[tuple[str, str], list[dict[str, Any]]]:
        """The details of the recorded calls of each operator and key."""
        found = defaultdict(list)
        for name, key, details in filter(
            None, map(read_feature, sorted(self.selection.build_features))
        ):
            found[name, key].append(details)
        return dict(found)

    def needs(self, name: str) -> Needs:
        keys = frozenset(self.selection.et_kernel_metadata.get(name, ()))
        bare = name.partition(".")[0]
        inherits = not keys and bare in self.entries(name)
        if DEFAULT in (self.selection.et_kernel_metadata.get(bare, ()) if inherits else keys):
            return Needs(keys - {DEFAULT}, None)
        if self.selection.include_all_operators or keys:
            return Needs(keys, None if self.selection.include_all_operators else frozenset())
        tagged = {} if self.selection.include_all_non_op_selectives else self._dtypes_by_root
        return Needs(keys, tagged.get(Name(None, bare.rpartition("::")[2]).root, tagged.get("")))
