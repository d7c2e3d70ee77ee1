"""What a library exports for models."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from opsmith.build.declared import (
    SOURCE_SUFFIXES,
    Declared,
    declared_operators,
    declared_variants_of,
)
from opsmith.build.exports import Contents, Export, choose
from opsmith.build.platforms import Device
from opsmith.build.precision import Narrowing, keep_the_sensitive
from opsmith.build.sharing import Sharing, lay_out_state
from opsmith.build.steps import describe
from opsmith.build.trial import Trial
from opsmith.errors import InvalidValueError, listing
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import FLOAT32, as_dtype
from opsmith.ir.graph import Graph
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import CONVERT
from opsmith.ir.regions import with_regions
from opsmith.ir.structural import Matmul, Take
from opsmith.models.model import Model
from opsmith.operators.engine.stateful import StateLayout
from opsmith.operators.function import Function
from opsmith.passes.kernels import Product
from opsmith.passes.pack import STORE_AS, WINOGRAD
from opsmith.passes.panels import KINDS, Kind
from opsmith.passes.plan import Plan
from opsmith.schema.model import Alias
from opsmith.selection.selection import Selection

_SUFFIXES = ".pt2", ".onnx"
_SMALL_TABLE = 1 << 14  # elements


class Options(NamedTuple):
    strict: bool = False
    kind: Kind | None = None  # of the learned matrices
    winograd: bool = False
    sharing: Sharing = Sharing()
    dims: Sequence[str] = ()  # each is `OLD=NEW`
    tolerance: float | None = None
    narrowing: Narrowing = Narrowing()
    capacity: int | None = None  # in tokens, of a model from transformers
    sequences: int | None = None  # how many its caches serve at once


class Models(NamedTuple):
    used: Selection  # their operators
    state: StateLayout
    trials: list[Trial]
    steps: dict[str, Any]  # of each operator, for `opsmith profile`


def is_model(path: Path) -> bool:
    """A file of one, a folder of one, or a hub's name."""
    if path.suffix in _SUFFIXES or path.is_dir():
        return True
    is_name = len(path.parts) == 2 and not (path.is_absolute() or path.parent.exists())
    return is_name and path.suffix not in SOURCE_SUFFIXES


def need(path: Path, package: str) -> None:
    if find_spec(package) is None:
        name = "PyTorch" if package == "torch" else package
        raise InvalidValueError(f"{path}: reading it needs {name}; install opsmith[{package}]")


def _names(paths: Sequence[Path]) -> list[str]:
    names = [path.stem for path in paths] if len(paths) > 1 else ["forward"]
    for path, name in zip(paths, names, strict=True):
        if not re.fullmatch(r"[A-Za-z]\w*(?<!_)", name, re.ASCII) or names.count(name) > 1:
            raise InvalidValueError(
                f"{path}: each model's operator is named after its file, so that name must be "
                "its own, and letters and digits with any underscores between them"
            )
    return names


def _name_dims(labels: Mapping[Path, dict[Any, str]], dims: Sequence[str]) -> None:
    """Renames each file's dynamic sizes. `torch.export.save` drops the names of the `Dim`s."""
    names = {old: new for old, _, new in (text.partition("=") for text in dims)}
    known = [name for own in labels.values() for name in own.values()]
    for old, new in names.items():
        if old not in known or not re.fullmatch(r"[A-Za-z_]\w*", new, re.ASCII):
            raise InvalidValueError(
                f"--dim takes SIZE=NAME, not {old}={new}. A name is an identifier. The dynamic "
                "sizes are: " + (listing(known, 8) or "none")
            )
    for path, own in labels.items():
        own.update({size: names.get(name, name) for size, name in own.items()})
        if len({*own.values()}) < len(own):
            raise InvalidValueError(
                f"--dim gives two sizes of {path} one name. To make them one size, export them "
                "with one Dim"
            )


def _with_exports(paths: Sequence[Path], options: Options) -> list[tuple[Path, Any]]:
    """Each file with None, and each program that a model of transformers gives, under a name."""
    found: list[tuple[Path, Any]] = []
    for path in paths:
        if path.suffix in _SUFFIXES and not path.is_dir():
            found.append((path, None))
            continue
        need(path, "transformers")
        need(path, "torch")
        from opsmith.frameworks.transformers.programs import exported

        programs = exported(str(path), options.capacity, options.sequences)
        found += ((path / name, x) for name, x in programs.items())
    if (options.capacity or options.sequences) and not any(program for _, program in found):
        flag = "--capacity" if options.capacity else "--sequences"
        raise InvalidValueError(f"{flag} is for a folder or a hub name of transformers")
    return found


def _read(
    sources: Mapping[Path, Any], declared: Mapping[str, Declared], options: Options
) -> tuple[list[Model], StateLayout]:
    programs, models = [], dict[Path, Model]()
    labels: dict[Path, dict[Any, str]] = {}
    for path in (path for path in sources if path.suffix == ".onnx"):
        need(path, "onnx")
        from opsmith.frameworks.onnx.model import OnnxModel

        models[path] = model = OnnxModel(path, options.strict, options.narrowing.machine)
        labels[path] = model.labels
    if exports := [path for path in sources if path not in models]:
        need(exports[0], "torch")
        from opsmith.frameworks.torch import exported, registration
        from opsmith.frameworks.torch.program_files import ProgramFile

        for operator in declared_operators(declared):
            registration.register(operator)
        programs = [ProgramFile(path, sources[path]) for path in exports]
    _name_dims(labels | {x.path: x.sizes.labels for x in programs}, options.dims)
    state, offsets = lay_out_state(programs, options.sharing)
    for file, own in zip(programs, offsets, strict=True):
        models[file.path] = exported.ExportedModel(file, state, own, options.strict)
    return [models[path] for path in sources], state


def _ask_for(options: Options, graphs: Iterable[Graph], learned: set[Constant]) -> None:
    """Says how each learned matrix is stored. A table that is also multiplied shares its panels."""
    tables, matrices = set[Constant](), dict[Constant, None]()
    for node in (node for graph in graphs for node in with_regions(graph.nodes())):
        if not isinstance(node.op, Matmul | Convolution | Take):
            continue
        source = node.args[not isinstance(node.op, Take)]
        if isinstance(node.op, Matmul) and node.op.gathers:
            source = source.args[0]
        while source.op.aliases or source.op is CONVERT:
            source = source.args[0]
        if not isinstance(source.op, Captured):
            continue
        constant, kind = source.op.constant, options.narrowing.kind_for(node, options.kind)
        if options.winograd:
            constant.cache[WINOGRAD] = True
        if (
            constant not in learned
            or (own := as_dtype(constant.array.dtype)).compute is not FLOAT32
        ):
            continue
        if isinstance(node.op, Take):
            tables.add(constant)
        elif isinstance(node.op, Matmul):
            matrices[constant] = None
        if not isinstance(node.op, Take):
            constant.cache[STORE_AS] = kind or Kind(own)
        elif kind and kind != Kind(own) and constant.array.size >= _SMALL_TABLE:
            # No sum averages its errors out.
            constant.cache.setdefault(STORE_AS, KINDS["int8"] if kind.bits else kind)
    keep_the_sensitive(list(matrices), tables)


def _mark_written(export: Export, names: Sequence[str]) -> None:
    for variant in export.variants:
        arguments = (
            replace(a, alias=Alias((f"w{names.index(a.name)}",), True)) if a.name in names else a
            for a in variant.schema.arguments
        )
        variant.destinations  # noqa: B018 (these follow the schema as it was)
        variant.schema = replace(variant.schema, arguments=tuple(arguments))


def _slow_products(model: Model, plan: Plan) -> list[str]:
    """A warning, if a microcontroller's model of bytes has products outside its chains."""
    kernels = [(step, step.kernel) for step in plan.kernel_steps()]
    slow = [(step, x.op.precision) for step, x in kernels if isinstance(x, Product)]
    has_bytes = any(x.step_kind == "chain" for _, x in kernels) or any(
        x and x.core for _, x in slow
    )
    places = dict.fromkeys(str(line) for step, _ in slow for line in step.lines[:1])
    if not (has_bytes and places):
        return []
    return [f"{model.path}: these run in plain loops, many times slower: {listing(places, 4)}"]


def choose_models(
    paths: Sequence[Path], declared: Mapping[str, Declared], options: Options, device: Device
) -> tuple[Contents, Models]:
    """An operator for each. They may use those that are `declared`."""
    sources = _with_exports(paths, options)
    names = _names([path for path, _ in sources])
    (models, state), captures = _read(dict(sources), declared, options), Captures()
    engines = [model.function(name, captures) for model, name in zip(models, names, strict=True)]
    graphs = [engine.whole_graph(engine.sample(None, {})) for engine in engines]
    _ask_for(options, graphs, set().union(*(model.learned for model in models)))
    options.narrowing.check_patterns(graphs)
    contents, described = Contents(), {}
    for name, model, engine in zip(names, models, engines, strict=True):
        engine.rewrite = partial(options.narrowing.applied, model, state)
        wanted = Selection.from_names([f"opsmith::{name}"], training=False)
        own = choose(declared_variants_of(Function(engine)), wanted, False, TORCH, device)
        (export,) = own.exports
        _mark_written(export, model.written_names)
        export.has_state, export.result_sizes = model.has_state, model.result_sizes
        export.has_room = model.has_room
        contents.exports.append(export)
        described[name] = describe(engine, model.example_shapes())
        contents.warnings += _slow_products(model, engine.lowered[-1][0])
        contents.warnings += own.warnings + ([] if dict(sources)[model.path] else model.warnings())
    used = sorted({name for model in models for name in model.operator_names})
    trials = [
        Trial(*pair, options.tolerance, options.narrowing)
        for pair in zip(names, models, strict=True)
    ]
    return contents, Models(Selection.from_names(used, training=False), state, trials, described)
