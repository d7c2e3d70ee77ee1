"""`ops.Library`: the operators of a schema file."""

import importlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from opsmith.documents import PathLike
from opsmith.errors import UnknownOperatorError, suggestion
from opsmith.frontend.regions import Frozen
from opsmith.library.bodies import MissingBody, find_body
from opsmith.library.overloads import Kernels, Overload, Overloads
from opsmith.library.sources import Source, Sources
from opsmith.schema.catalog import Catalog, Group
from opsmith.schema.model import Schema


class Library(Frozen):
    """Operators by name: `lib.axpby`, `lib.axpby.out` or `lib["ns::axpby.out"]`."""

    def __init__(self, catalog: Catalog, sources: Iterable[Source], recipe: Any = None) -> None:
        self._catalog, self._recipe = catalog, recipe
        bodies = Sources(sources).bodies
        namesakes: dict[Any, list[Group]] = defaultdict(list)
        self._kernels: list[Kernels] = []
        overloads = {}
        for group in catalog.groups:
            (others := namesakes[group.signature.name]).append(group)
            self._kernels.append(Kernels(group, cache(partial(find_body, group, others, bodies))))
            for entry in group.variants.values():
                overloads[entry.name] = Overload(self, entry.schema, self._kernels[-1])
        self._overloads = {name: overloads[name] for name in catalog.entries if name in overloads}
        by_name = defaultdict(list)
        for name, overload in self._overloads.items():
            by_name[name.partition(".")[0]].append(overload)
        self._named = {name: Overloads(self, name, found) for name, found in by_name.items()}

    @classmethod
    def from_yaml(
        cls,
        path: PathLike,
        source: Source | list[Source] = (),
        *,
        base: PathLike | None = None,  # type: ignore[assignment]
    ) -> "Library":
        """Reads a schema file, and reports all of its problems at once.

        source: the bodies, in a Python file, a module or a C++ header, or in a list of those.
        base: the schema file that `op:` entries refer to.
        """
        sources = list(source) if isinstance(source, list | tuple) else [source]
        catalog = Catalog(path, base)
        recipe = (
            os.path.abspath(path),
            list(map(_reference, sources)),
            base and os.path.abspath(base),
        )
        library = cls(catalog, sources, recipe)
        for kernels in library._kernels:
            try:
                kernels.body()
            except MissingBody as problem:
                catalog.document.problem(
                    kernels.group.lead.node, f"{kernels.group.label}: {problem}"
                )
        catalog.checked()
        for notice in catalog.skipped:
            warnings.warn(notice, stacklevel=2)
        return library

    def __repr__(self) -> str:
        return f"<library of {len(self._overloads)} schemas>"

    def __reduce__(self) -> tuple[Any, ...]:
        return (aten, ()) if self._recipe is None else (_reloaded, self._recipe)

    @property
    def schemas(self) -> list[Schema]:
        """Declared ones first, then generated ones."""
        return [overload.schema for overload in self._overloads.values()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._overloads)

    def __len__(self) -> int:
        return len(self._overloads)

    def __dir__(self) -> list[str]:
        return sorted({"schemas", *(name.partition("::")[2] for name in self._named)})

    def _overload(self, name: str) -> Overload:
        return self._overloads[name]

    def _matches(self, name: str) -> list[str]:
        table: dict[str, Any] = self._overloads if "." in name else self._named
        name = name.removesuffix(".default")
        if "::" in name:
            return [name] * (name in table)
        return [known for known in table if known.partition("::")[2] == name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._matches(name))

    def __getitem__(self, name: str) -> Any:
        found = self._matches(name := str(name))
        if len(found) > 1:
            raise UnknownOperatorError(
                f"{name} could be {' or '.join(found)}; write lib[{found[0]!r}]"
            )
        if not found:
            known = (n if "::" in name else n.partition("::")[2] for n in (*self._named, *self))
            raise UnknownOperatorError(f"there is no operator {name}.{suggestion(name, known)}")
        return (self._overloads if "." in name else self._named)[found[0]]

    def __getattr__(self, name: str) -> Any:
        if "_named" not in vars(self):
            raise AttributeError(name)
        found = vars(self)[name] = self[name]
        return found


def _reference(source: Source) -> Any:
    """What another process can find a source by."""
    if isinstance(source, ModuleType):
        return source.__name__
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else source


def _reloaded(path: str, sources: list[Any], base: str | None) -> Library:
    found = [importlib.import_module(s) if isinstance(s, str) else s for s in sources]
    return Library(Catalog(path, base).checked(), found, (path, sources, base))


@cache
def aten() -> Library:
    names = ("pointwise", "reductions", "linear")
    modules = [importlib.import_module(f"opsmith.library.aten.{name}") for name in names]
    return Library(Catalog(Path(__file__).parent / "aten" / "functions.yaml").checked(), modules)
