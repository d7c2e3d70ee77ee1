"""`ops.Library`: the operators of a schema file."""

import importlib
import os
import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from opsmith.documents import PathLike
from opsmith.library.bodies import MissingBody, find_body
from opsmith.library.names import Namespace, runners_of
from opsmith.library.overloads import Kernels, SchemaRunner
from opsmith.library.sources import Source, Sources
from opsmith.library.views import ViewRunner
from opsmith.schema.catalog import Catalog, Group


class Library(Namespace):
    """A schema file's operators: `lib.axpby`, `lib.axpby.out` or `lib["ns::axpby.out"]`."""

    def __init__(self, catalog: Catalog, sources: Iterable[Source], recipe: Any = None) -> None:
        self._catalog, self._recipe = catalog, recipe
        bodies = Sources(sources).bodies
        namesakes: dict[Any, list[Group]] = defaultdict(list)
        overloads = {}
        for group in catalog.groups:
            (others := namesakes[group.signature.name]).append(group)
            kernels = Kernels(group, cache(partial(find_body, group, others, bodies)))
            for entry in group.variants.values():
                kind = ViewRunner if entry.schema.is_view else SchemaRunner
                overloads[entry.name] = kind(entry.schema, kernels)
        super().__init__(overloads[name] for name in catalog.entries if name in overloads)

    @classmethod
    def from_yaml(
        cls,
        path: PathLike,
        source: Source | Sequence[Source] = (),
        *,
        base: PathLike | None = None,
    ) -> "Library":
        """Reads a schema file, and reports all of its problems at once.

        source: the bodies, in a Python file, a module or a C++ header, or in a list of those.
        base: the schema file that `op:` entries refer to.
        """
        sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
        catalog = Catalog(path, base)
        recipe = (
            os.path.abspath(path),
            list(map(_reference, sources)),
            base and os.path.abspath(base),
        )
        library = cls(catalog, sources, recipe)
        for kernels in dict.fromkeys(x.kernels for x in runners_of(library).values()):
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

    def __reduce__(self) -> tuple[Any, ...]:
        return (aten, ()) if self._recipe is None else (_reloaded, self._recipe)


def _reference(source: Source) -> Any:
    """What another process can find a source by."""
    if isinstance(source, ModuleType):
        return source.__name__
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else source


def _reloaded(path: str, sources: list[Any], base: str | None) -> Library:
    found = [importlib.import_module(s) if isinstance(s, str) else s for s in sources]
    return Library(Catalog(path, base).checked(), found, (path, sources, base))


class _BuiltIn(Library):
    _borrows = True


@cache
def aten() -> Library:
    folder = Path(__file__).parent / "aten"
    names = sorted(module.name for module in pkgutil.iter_modules([str(folder)]))
    modules = [importlib.import_module(f"opsmith.library.aten.{name}") for name in names]
    return _BuiltIn(Catalog(folder / "functions.yaml").checked(), modules)
