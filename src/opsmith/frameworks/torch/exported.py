"""Turns a program that `torch.export.save` wrote into a compiled function."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from opsmith.errors import OpsmithError, TraceError
from opsmith.frameworks.torch import folding, guards, importer
from opsmith.frameworks.torch.program_files import ProgramFile, array_of
from opsmith.frontend.annotations import DimVar, Tensor
from opsmith.frontend.conversion import convert
from opsmith.frontend.promotion import TORCH
from opsmith.frontend.trace import Captures, current
from opsmith.frontend.value import Value, as_dim, lift
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import UINT8, as_dtype
from opsmith.ir.graph import Location, Node, ordered
from opsmith.ir.leaves import Captured, Input
from opsmith.operators.definition import RESERVED, define, with_parameters
from opsmith.operators.stateful import Effects, StatefulEngine, StateLayout

STATE = "state"
_SMALL = 1 << 12  # elements


def _module_of(node: fx.Node) -> str:
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    return names[-1] if names and names[-1] else "the model"


class Model:
    def __init__(
        self, file: ProgramFile, state: StateLayout, offsets: Mapping[str, int], strict: bool
    ) -> None:
        """`offsets` says which of its buffers are in the state, and where."""
        self.file, self.program, self.state, self.strict = file, file.program, state, strict
        self.inputs = file.inputs
        held = {file.targets[name]: offset for name, offset in offsets.items()}
        self.held = {x: offset for x, offset in held.items() if x.users or x in file.writes}
        self.known = {node: tensor for node, tensor in file.stored.items() if node not in held}
        folding.fold_constants(self.program.graph, self.known)
        if not strict:
            folding.fold_batch_norms(self.program.graph, self.known)
        # Folding may have replaced them.
        outputs = [x for x in self.program.graph.output_node().args[0] if x is not None]
        self.writes = dict(zip(file.writes, outputs, strict=False))
        self.outputs = outputs[len(self.writes) :]
        self.nodes = self._needed()
        self.learned: set[Constant] = set()  # what its parameters became
        self._small: dict[fx.Node, Constant] = {}
        self._fixed: set[fx.Node] = file.stored.keys() - file.parameters  # no parameter gave them
        for node in self.program.graph.nodes:
            if node.op == "call_function" and self._fixed.issuperset(node.all_input_nodes):
                self._fixed.add(node)
        lacking = defaultdict(list)
        for node in importer.unsupported(node for node in self.nodes if not self._is_stored(node)):
            lacking[str(node.target)].append(_module_of(node))
        self._refuse(lacking)

    def _is_stored(self, node: fx.Node) -> bool:
        """A view of a constant shares its memory."""
        return node in self.known and not (folding.is_view(node) and importer.lowering(node.target))

    def _needed(self) -> list[fx.Node]:
        needed = {*self.outputs, *self.writes.values()}
        needed.update(
            x for x in self.program.graph.nodes if importer.name_of(x.target) == "_assert_scalar"
        )
        for node in reversed(self.program.graph.nodes):
            if node in needed and not self._is_stored(node):
                needed.update(node.all_input_nodes)
        needed -= {*self.inputs, *self.held}
        return [node for node in self.program.graph.nodes if node in needed]

    def _refuse(self, problems: dict[str, list[str]]) -> None:
        def listed(modules: list[str]) -> str:
            names = list(dict.fromkeys(modules))
            return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

        lines = (f"\n  {what}, in {listed(modules)}" for what, modules in problems.items())
        if problems:
            raise TraceError(f"{self.file.path} uses what is not supported:{''.join(lines)}")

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
        least = low if low > 2 else 0 if self._is_only_joined(size) else 1
        return DimVar(name, int(least), int(high) if high < 2**62 else None)

    def _is_only_joined(self, size: Any) -> bool:
        """Whether inputs of this size are only concatenated, as a cache is. They may be empty."""
        owners = (x for x in self.inputs if str(size) in map(str, x.meta["val"].shape))
        users = {importer.name_of(user.target) for x in owners for user in x.users}
        return users - {"sym_size", "_assert_tensor_metadata"} == {"cat"}

    def _name(self, node: fx.Node) -> str:
        return node.name + "_" * (node.name in RESERVED or (node.name == STATE and bool(self.held)))

    @property
    def written_names(self) -> list[str]:
        """Of its function's arguments."""
        return [STATE] * bool(self.held) + [self._name(x) for x in self.inputs if x in self.writes]

    def function(self, operator: str, captures: Captures) -> StatefulEngine:
        names = list(map(self._name, self.inputs))
        labels: dict[str, str] = {}  # a size is named after where it first appears
        types = {STATE: Tensor([self.state.size], UINT8)} if self.held else {}
        for name, node in zip(names, self.inputs, strict=True):
            fake = node.meta["val"]
            dims = (
                self._dimension(size, labels.setdefault(str(size), f"{name}_dim{d}"))
                for d, size in enumerate(fake.shape)
            )
            types[name] = Tensor(dims, fake.dtype)
        definition = define(with_parameters(partial(self._trace), list(types), ()), operator)
        definition = replace(definition, annotations=types, promotion=TORCH, strict=self.strict)
        self._engine = StatefulEngine(definition, captures)
        return self._engine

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

    def _constant(self, node: fx.Node) -> Value:
        tensor = self.known[node]
        if node in self._fixed or not isinstance(tensor, torch.Tensor):
            return lift(tensor)
        if tensor.numel() < _SMALL:  # equal ones stay apart, for a fine-tune's may differ
            op = Captured(self._small.setdefault(node, Constant(array_of(tensor))))
            value = Value(current().emit(op, (), as_dtype(tensor.dtype)))
        else:
            value = lift(tensor)
        self.learned.update(
            x.op.constant for x in ordered([value.node]) if isinstance(x.op, Captured)
        )
        return value

    def _trace(self, *arguments: Value) -> tuple[Any, ...]:
        tensors = arguments[bool(self.held) :]
        symbols, values = self._symbols(tensors), dict(zip(self.inputs, tensors, strict=True))
        guards.insist_on_guards(self.file.loaded, {x.name: values[x] for x in self.inputs})
        for index, node in enumerate(self.held, len(arguments)):
            start = self.file.stored[node]
            values[node] = Value(
                Node.of(Input(index, tuple(start.shape)), (), as_dtype(start.dtype), None)
            )
        before = {node: value.node for node, value in values.items()}
        for index, node in enumerate(self.nodes):
            try:
                with current().at(Location(_module_of(node), index)):
                    if self._is_stored(node):
                        values[node] = self._constant(node)
                    else:
                        importer.run_nodes([node], values, symbols)
            except OpsmithError as error:
                self._refuse({f"{node.target}: {error}": [_module_of(node)]})
        self._engine.effects[arguments[0].node] = Effects(
            {before[node]: offset for node, offset in self.held.items()},
            {before[x]: convert(values[new], before[x].dtype) for x, new in self.writes.items()},
        )
        return tuple(values[node] for node in self.outputs)
