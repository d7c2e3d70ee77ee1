"""Finds every variant that a build's sources and the built-in operators declare."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from opsmith.errors import InvalidValueError
from opsmith.library.library import Library, aten
from opsmith.library.names import borrowed_runners, runner_named, runners_of
from opsmith.library.overloads import SchemaRunner
from opsmith.library.sources import HEADER_SUFFIXES, Source
from opsmith.operators import elementwise_functions
from opsmith.operators.definition import Definition
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.jit.function import Jit, definition_of
from opsmith.operators.modules import run_file
from opsmith.operators.operator import Operator, engine_of
from opsmith.operators.schemas import schemas_of
from opsmith.schema.catalog import Catalog
from opsmith.schema.model import Argument, Kind, Schema
from opsmith.schema.variants import destinations

SOURCE_SUFFIXES = ".py", ".yaml", ".yml", *HEADER_SUFFIXES
Maker = Callable[[int | None], "Variant | None"]
Split = tuple[GraphEngine, list[Any], dict[str, Any]]


class Variant:
    """One schema that can be built. This kind is an `@ops.ufunc`'s or an `@ops.compile`'s."""

    def __init__(self, engine: GraphEngine, schema: Schema, siblings: list[Schema]) -> None:
        self._engine, self.schema, self.siblings = engine, schema, siblings

    @property
    def results(self) -> tuple[Argument, ...]:
        return next(s for s in self.siblings if s.kind is Kind.FUNCTIONAL).returns

    @cached_property
    def destinations(self) -> list[Argument | None]:
        """The argument that takes each of the kernel's results, if any."""
        by_name = {argument.name: argument for argument in self.schema.arguments}
        mutated = [by_name[name] for name in self._engine.definition.mutates]
        if mutated and mutated[0].writes:
            return [*mutated, *[None] * len(self.schema.returns)]
        return destinations(self.schema, self.results)

    def split(self, values: Sequence[Any]) -> Split:
        """The operator that runs a call of these inputs, and its own tensors and keywords."""
        definition = self._engine.definition
        count = len(definition.tensors)
        given = zip(definition.keywords, values[count:], strict=True)
        keywords = {k: definition.defaults.get(k) if v is None else v for k, v in given}
        return self._engine.functional, list(values[:count]), keywords

    def grouped(self, values: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The kernel's outputs as the results that they make up."""
        return list(outputs)


class LibraryVariant(Variant):
    def __init__(self, runner: SchemaRunner, results: int | None) -> None:
        self.runner, self.schema = runner, runner.schema
        self.siblings = [entry.schema for entry in runner.kernels.group.variants.values()]

    @property
    def results(self) -> tuple[Argument, ...]:
        return self.runner.kernels.group.results

    @cached_property
    def destinations(self) -> list[Argument | None]:
        return destinations(self.schema, self.results)

    @property
    def is_built_in(self) -> bool:
        return runner_named(aten(), self.schema.name.qualified) is self.runner

    def split(self, values: Sequence[Any]) -> Split:
        kernel, tensors, keywords = self.runner.split(list(values))
        return kernel.engine, tensors, keywords

    def grouped(self, values: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        kernel, _, keywords = self.runner.split(list(values))
        return kernel.structured(tuple(outputs), keywords)


@dataclass(frozen=True)
class Declared:
    name: str
    owners: tuple[Any, ...]  # more than one is a conflict
    # Takes the number of results, if a recorded call shows it. None if there is no such variant.
    make: Maker
    built_in: bool
    jit: Definition | None = None  # for such a function, whose schema follows from its traces


def _operator_variant(engine: GraphEngine, name: str, results: int | None) -> Variant | None:
    d = engine.definition
    schemas = schemas_of(d, max(results, len(d.mutates)), True) if results else engine.schemas
    return next((Variant(engine, s, schemas) for s in schemas if s.name.qualified == name), None)


def _variants_of(thing: Any) -> Iterator[tuple[str, Any, Maker]]:
    """Tracing waits until a variant is wanted."""
    if isinstance(thing, Library):
        for name, runner in runners_of(thing).items():
            yield name, runner, partial(LibraryVariant, runner)
    elif isinstance(thing, Jit):
        yield definition_of(thing).qualified_name, thing, lambda _: None
    elif isinstance(thing, Operator):
        d = engine_of(thing).definition
        others = [d.twin_name] if d.mutates else [f"{d.name}_", f"{d.name}.out"]
        for name in (f"{d.namespace}::{own}" for own in (d.name, *others)):
            yield name, thing, partial(_operator_variant, engine_of(thing), name)


def check_sources(paths: Sequence[Path]) -> None:
    for path in (path for path in paths if path.suffix not in SOURCE_SUFFIXES):
        raise InvalidValueError(
            f"{path}: a source is a .py or .yaml file, a C++ header, a .pt2 or .onnx model, or the "
            "folder or hub name of a transformers model. For another format, load it in PyTorch "
            "and write it with torch.export.save"
        )


def _read_sources(paths: Sequence[Path], base: Path | None) -> Iterator[Any]:
    modules = [run_file(path) for path in paths if path.suffix == ".py"]
    bodies: list[Source] = [*modules, *(path for path in paths if path.suffix in HEADER_SUFFIXES)]
    for module in modules:
        yield from module.values()
    for path in (path for path in paths if path.suffix in (".yaml", ".yml")):
        beside = (path.with_suffix(suffix) for suffix in (".py", *HEADER_SUFFIXES))
        yield Library(Catalog(path, base).checked(), bodies or [p for p in beside if p.is_file()])


def declared_operators(declared: Mapping[str, Declared]) -> list[Operator[Any]]:
    """The sources' own, that are written in Python."""
    owners = (owner for item in declared.values() if not item.built_in for owner in item.owners)
    return [owner for owner in dict.fromkeys(owners) if isinstance(owner, Operator)]


def declared_variants_of(operator: Operator[Any]) -> dict[str, Declared]:
    return {n: Declared(n, (owner,), make, False) for n, owner, make in _variants_of(operator)}


def borrowed_variants(
    names: Iterable[str], declared: Mapping[str, Declared]
) -> dict[str, Declared]:
    """PyTorch's operators of these names, where nothing else has the name."""
    known = {*declared, *(name.partition(".")[0] for name in declared)}
    lacking = (name for name in names if name.startswith("aten::") and name not in known)
    return {
        name: Declared(name, (runner,), partial(LibraryVariant, runner), True)
        for wanted in lacking
        for name, runner in borrowed_runners(aten(), wanted).items()
        if name not in declared and wanted in (name, name.partition(".")[0])
    }


def _may_be_helper(owner: Any) -> bool:
    """Such a function gives way to an operator of its name."""
    return isinstance(owner, Jit) and not definition_of(owner).annotations


def declared_variants(paths: Sequence[Path], base: Path | None) -> dict[str, Declared]:
    """The sources' variants hide built-in ones of the same name."""
    own = [aten(), *vars(elementwise_functions).values()]
    found: dict[str, Declared] = {}
    for thing in own:
        for name, owner, make in _variants_of(thing):
            found[name] = Declared(name, (owner,), make, True)
    for thing in _read_sources(paths, base):
        for name, owner, make in () if any(thing is x for x in own) else _variants_of(thing):
            earlier = found[name].owners if name in found and not found[name].built_in else ()
            owners = tuple(dict.fromkeys((*earlier, owner)))
            owners = tuple(x for x in owners if not _may_be_helper(x)) or owners
            if owner in owners:
                jit = definition_of(owner) if isinstance(owner, Jit) else None
                found[name] = Declared(name, owners, make, False, jit)
    return found
