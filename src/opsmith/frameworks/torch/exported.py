"""Turns a program that `torch.export.save` wrote into a compiled function."""

import logging
import math
import re
import textwrap
import warnings
import zipfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opsmith.errors import FileError, OpsmithError, TraceError
from opsmith.frameworks.torch import decompositions, folding, guards, importer
from opsmith.frontend.annotations import DimVar, Tensor
from opsmith.frontend.promotion import TORCH
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, as_dim, lift
from opsmith.ir.graph import Location
from opsmith.operators.definition import RESERVED, define, with_parameters
from opsmith.operators.function_engine import FunctionEngine

# We have these too, but folding knows them only by their core names.
_SPELLINGS = ("conv1d", "conv2d", "conv3d", "_convolution", "batch_norm")


def _import_result_types(archive: zipfile.ZipFile) -> None:
    """PyTorch loads a program only once the classes that hold its results are defined."""
    for name in (name for name in archive.namelist() if name.endswith("models/model.json")):
        for module in set(re.findall(rb'type\\": \\"([\w.]+)\.\w+\\"', archive.read(name))):
            import_module(module.decode())


def _load(path: Path) -> Any:
    log = logging.getLogger("torch.export")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with zipfile.ZipFile(path) as archive:
            _import_result_types(archive)
        # Not torch.export.load, which hides the cause of a failure.
        return (
            import_module("torch.export.pt2_archive._package")
            .load_pt2(path)
            .exported_programs["model"]
        )
    except Exception as error:
        hint = " If it uses your own operators, name their files too." * ("torch.ops" in str(error))
        raise FileError(f"{path}: cannot load it as an exported program: {error}{hint}") from None
    finally:
        log.setLevel(level)


def _decomposed(path: Path, program: Any) -> Any:
    # Loading gives a range to each derived size too, on which decomposing then fails.
    for fake in (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")):
        if environment := getattr(getattr(fake, "fake_mode", None), "shape_env", None):
            for key in [key for key in environment.var_to_range if not key.is_Symbol]:
                del environment.var_to_range[key]
    table = torch.export.default_decompositions().materialize()
    table = {
        target: rule
        for target, rule in table.items()
        if importer.lowering(target) is None or importer.name_of(target) in _SPELLINGS
    }
    try:
        return program.run_decompositions(table | decompositions.table())
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        raise FileError(
            f"{path}: PyTorch cannot decompose it ({cause}); try exporting it with strict=True"
        ) from None


def _module_of(node: fx.Node) -> str:
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    return names[-1] if names and names[-1] else "the model"


class Model:
    def __init__(self, path: Path, strict: bool) -> None:
        self.path, self.strict = path, strict
        with warnings.catch_warnings(action="ignore"):
            self.loaded = _load(path)
            self.program = program = _decomposed(path, self.loaded)
        by_name = {node.name: node for node in program.graph.nodes}
        stored = {**program.state_dict, **program.constants}
        self.inputs: list[fx.Node] = []
        self.known: dict[fx.Node, Any] = {}
        for spec in program.graph_signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                continue
            if spec.kind is InputKind.TOKEN:
                raise TraceError(f"{path}: it has side effects, such as a print or a linalg check")
            if not isinstance((node := by_name[spec.arg.name]).meta.get("val"), torch.Tensor):
                raise TraceError(f"{path}: its input {spec.arg.name} is not a tensor")
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
            else:
                self.known[node] = stored[spec.target].detach()
        for spec in program.graph_signature.output_specs:
            if spec.kind is not OutputKind.USER_OUTPUT:
                raise TraceError(
                    f"{path}: it writes to {spec.target}; export it in eval mode, with no cache"
                )
        folding.fold_constants(program.graph, self.known)
        if not strict:
            folding.fold_batch_norms(program.graph, self.known)
        self.outputs = [x for x in program.graph.output_node().args[0] if x is not None]
        if not all(
            isinstance(getattr(x, "meta", {}).get("val"), torch.Tensor) for x in self.outputs
        ):
            raise TraceError(f"{path}: one of its results is not a tensor")
        self.nodes = self._needed()
        lacking = defaultdict(list)
        for node in importer.unsupported(node for node in self.nodes if not self._is_stored(node)):
            lacking[str(node.target)].append(_module_of(node))
        self._refuse(lacking)

    def _is_stored(self, node: fx.Node) -> bool:
        """A view of a constant shares its memory."""
        return node in self.known and not (folding.is_view(node) and importer.lowering(node.target))

    def _needed(self) -> list[fx.Node]:
        needed = set(self.outputs)
        needed.update(
            x for x in self.program.graph.nodes if importer.name_of(x.target) == "_assert_scalar"
        )
        for node in reversed(self.program.graph.nodes):
            if node in needed and not self._is_stored(node):
                needed.update(node.all_input_nodes)
        return [n for n in self.program.graph.nodes if n in needed and n not in self.inputs]

    def _refuse(self, problems: dict[str, list[str]]) -> None:
        def listed(modules: list[str]) -> str:
            names = list(dict.fromkeys(modules))
            return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

        lines = (f"\n  {what}, in {listed(modules)}" for what, modules in problems.items())
        if problems:
            raise TraceError(f"{self.path} uses what is not supported:{''.join(lines)}")

    @property
    def operator_names(self) -> list[str]:
        schemas = (node.target._schema for node in self.nodes if hasattr(node.target, "_schema"))
        return sorted({f"{s.name}.{s.overload_name}".rstrip(".") for s in schemas})

    def _dimension(self, size: Any, name: str) -> DimVar:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return DimVar(int(size))
        bounds = self.program.range_constraints.get(size.node.expr)
        low, high = (float(bounds.lower), float(bounds.upper)) if bounds else (1, math.inf)
        # PyTorch traces with sizes of at least 2, and then lets 1 through.
        return DimVar(name, int(low) if low > 2 else 1, int(high) if high < 2**62 else None)

    def function(self) -> FunctionEngine:
        names = [node.name + "_" * (node.name in RESERVED) for node in self.inputs]
        labels: dict[str, str] = {}  # a size is named after where it first appears
        types = {}
        for name, node in zip(names, self.inputs, strict=True):
            fake = node.meta["val"]
            dims = (
                self._dimension(size, labels.setdefault(str(size), f"{name}_dim{d}"))
                for d, size in enumerate(fake.shape)
            )
            types[name] = Tensor(dims, fake.dtype)
        definition = define(with_parameters(partial(self._trace), names, ()), "forward")
        return FunctionEngine(
            replace(definition, annotations=types, promotion=TORCH, strict=self.strict)
        )

    def _symbols(self, tensors: tuple[Value, ...]) -> dict[Any, Any]:
        symbols: dict[Any, Any] = {}
        for node, tensor in zip(self.inputs, tensors, strict=True):
            importer.bind_sizes(node.meta["val"], tensor, symbols)
        plain = {key: size for key, size in symbols.items() if key.is_Symbol}
        for expression in [key for key in symbols if key.free_symbols and key not in plain]:
            (symbol,) = expression.free_symbols  # an input's size is linear in one symbol
            offset, size = int(expression.subs(symbol, 0)), symbols[expression]
            plain.setdefault(symbol, (size - offset) // int(expression.coeff(symbol)))
            difference = as_dim(importer.evaluate(expression, plain)) - as_dim(size)
            current().require(difference, "an input's size is not of the form {}", expression)
        return symbols | plain

    def _trace(self, *tensors: Value) -> tuple[Any, ...]:
        symbols, values = self._symbols(tensors), dict(zip(self.inputs, tensors, strict=True))
        guards.insist_on_guards(self.loaded, {x.name: values[x] for x in self.inputs})
        for index, node in enumerate(self.nodes):
            try:
                with current().at(Location(_module_of(node), index)):
                    if self._is_stored(node):
                        values[node] = lift(self.known[node])
                    else:
                        importer.run_nodes([node], values, symbols)
            except OpsmithError as error:
                self._refuse({f"{node.target}: {error}": [_module_of(node)]})
        return tuple(values[node] for node in self.outputs)
