"""Turns a program that `torch.export.save` wrote into a compiled function."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx

from opsmith.errors import OpsmithError, TraceError
from opsmith.frameworks.torch import control_flow, folding, guards, importer, narrowing, recurrent
from opsmith.frameworks.torch.archives import brief, operators_text
from opsmith.frameworks.torch.declared_sizes import Shapes
from opsmith.frameworks.torch.model_constants import ModelConstants
from opsmith.frameworks.torch.places import line_of, module_of, places_in
from opsmith.frameworks.torch.program_files import ProgramFile, array_of, tensor_of
from opsmith.frameworks.torch.reference import compare
from opsmith.frontend.annotations import DimVar, Tensor
from opsmith.frontend.array import views
from opsmith.frontend.array.whole_writes import WholeWrites
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim, as_tuple, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import UINT8, as_dtype
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Input
from opsmith.ir.structural import Array
from opsmith.models.folding import Folder
from opsmith.models.model import Difference, Example, Model, NoExample, Rounding
from opsmith.operators.definition import RESERVED
from opsmith.operators.engine.stateful import Effects, StatefulEngine, StateLayout
from opsmith.operators.engine.tracer import Traced

STATE = "state"
_SMALL_STATE = 16  # elements, such as a counter's, whose copy is not worth a warning
_ASSERTION = re.compile(r"Runtime assertion failed for expression (.*) on node .*")
_LOWERINGS = control_flow.LOWERINGS | recurrent.LOWERINGS  # of what only a model may have


def _fitted(new: Value, old: Node) -> Node:
    """For `old.copy_(new)`, PyTorch gives `new` as it is."""
    return convert(views.broadcast_to(new, old.shape), old.dtype)


class ExportedModel(Model):
    def __init__(
        self, file: ProgramFile, state: StateLayout, offsets: Mapping[str, int], strict: bool
    ) -> None:
        """`offsets` says which of its buffers are in the state, and where."""
        super().__init__(file.path, strict)
        self.file, self.program, self.state = file, file.program, state
        self.inputs = file.inputs
        narrowing.check_decomposition(file)
        held = {file.targets[name]: offset for name, offset in offsets.items()}
        self.held = {x: offset for x, offset in held.items() if x.users or x in file.writes}
        self.known = {node: tensor for node, tensor in file.stored.items() if node not in held}
        folding.fold_constants(self.program.graph, self.known)
        outputs = [x for x in self.program.graph.output_node().args[0] if x is not None]
        self.writes = dict(zip(file.writes, outputs, strict=False))
        self.outputs = outputs[len(self.writes) :]
        self.nodes = self._needed()
        self._every_node = list(control_flow.with_subgraphs(self.nodes))
        self.constants = ModelConstants(file, self.known)
        self._places = places_in(self.program.graph, {x: self._name(x) for x in self.inputs})
        for graph in filter(None, map(control_flow.subgraph_of, self._every_node)):
            self._places |= places_in(graph, {})
        self.learned, self.has_state = self.constants.learned, bool(self.held)
        written = (self._name(x) for x in self.inputs if x in self.writes)
        self.written_names = [*[STATE] * self.has_state, *written]
        schemas = (x.target._schema for x in self._every_node if hasattr(x.target, "_schema"))
        self.operator_names = sorted({f"{s.name}.{s.overload_name}".rstrip(".") for s in schemas})
        self._tracing: fx.Node | None = None
        self._check_supported()

    def _is_stored(self, node: fx.Node) -> bool:
        """A view of a constant shares its memory."""
        return node in self.known and not (folding.is_view(node) and importer.lowering(node.target))

    def _needed(self) -> list[fx.Node]:
        needed = {*self.outputs, *self.writes.values()}
        needed.update(
            x
            for x in self.program.graph.nodes
            if importer.name_of(x.target) in importer.CHECKS or x.target in control_flow.ITEMS
        )
        for node in reversed(self.program.graph.nodes):
            if node in needed and not self._is_stored(node):
                needed.update(node.all_input_nodes)
        needed -= {*self.inputs, *self.held}
        return [node for node in self.program.graph.nodes if node in needed]

    def _check_supported(self) -> None:
        nodes = importer.unsupported(
            x for x in self._every_node if not (self._is_stored(x) or x.target in _LOWERINGS)
        )
        lacking = defaultdict(list)
        for node in nodes:
            lacking[str(node.target)].append(module_of(node.meta))
        if lacking:
            is_random = any(importer.is_random(node.target) for node in nodes)
            raise TraceError(
                f"{self.file.path} uses what is not supported:{operators_text(lacking)}"
                + " To turn dropout off, call model.eval() before you export." * is_random
            )

    def _dimension(self, size: Any) -> DimVar:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return DimVar(int(size))
        bounds = self.program.range_constraints.get(size.node.expr)
        low, high = (float(bounds.lower), float(bounds.upper)) if bounds else (1, math.inf)
        # PyTorch traces with sizes of at least 2, and then lets 1 through.
        least = low if low > 2 else 0 if self._is_only_joined(size) else 1
        name = self.file.sizes.labels.get(size.node.expr, str(size))
        return DimVar(name, int(least), int(high) if high < 2**62 else None)

    def _is_only_joined(self, size: Any) -> bool:
        """Whether inputs of this size are only concatenated, as a cache is. They may be empty."""
        owners = (x for x in self.inputs if str(size) in map(str, x.meta["val"].shape))
        users = {importer.name_of(user.target) for x in owners for user in x.users}
        return users - {"sym_size", "_assert_tensor_metadata"} == {"cat"}

    def _name(self, node: fx.Node) -> str:
        return node.name + "_" * (node.name in RESERVED or (node.name == STATE and bool(self.held)))

    def function(self, operator: str, captures: Captures) -> StatefulEngine:
        """Traced at the sizes of its example, for all that its export declares."""
        types = {STATE: Tensor([self.state.size], UINT8)} if self.held else {}
        for node in self.inputs:
            fake = node.meta["val"]
            types[self._name(node)] = Tensor(map(self._dimension, fake.shape), fake.dtype)
        shapes = self._all_shapes(self.file.sizes.shapes(self.file.sizes.example))
        traced = self._traced(operator, captures, types, shapes)
        narrowing.check_served(self.file, partial(self._obstacle, traced))
        return self._engine

    def example_shapes(self) -> list[tuple[int, ...]]:
        return self._all_shapes(self.file.sizes.shapes(self.file.sizes.example))[self.has_state :]

    def example_inputs(self) -> dict[str, Array]:
        shapes = self.file.sizes.shapes(self.file.sizes.example)
        try:
            return {name: array_of(x) for name, x in self.file.source.example(shapes).items()}
        except Exception as error:
            raise NoExample(f"its example cannot be read: {brief(error)}") from None

    def example(self, inputs: Mapping[str, Array]) -> Example:
        source, given = self.file.source, {name: tensor_of(x) for name, x in inputs.items()}
        try:
            wanted = source.run(given)
        except Exception as error:
            raise NoExample(f"PyTorch fails on its example: {brief(error)}") from None

        def compared(found: Mapping[str, Array], how: Rounding, most: float | None) -> Difference:
            tensors = {name: tensor_of(x) for name, x in found.items()}
            return compare(tensors, wanted, source, given, how, most)

        return Example("PyTorch", compared)

    def written_buffers(self, state: Array) -> dict[str, Array]:
        starts = {name: self.file.start_of(name) for name in self.file.written_buffers}
        return {
            name: np.ndarray(x.shape, x.dtype, state, self.held[self.file.targets[name]])
            for name, x in starts.items()
        }

    def warnings(self) -> list[str]:
        names = {node: name for name, node in self.file.targets.items()}
        copied = (x for k, x in enumerate(self.writes) if k in self._engine.copied)
        listed = [
            names.get(x, x.name)
            for x in copied
            if not isinstance(size := x.meta["val"].numel(), int) or size > _SMALL_STATE
        ]
        return [
            f"{self.file.path}: each call copies all of {', '.join(listed)}. Only a write to a "
            "part is in place, after the last read of the old contents and the last branch or loop"
        ] * bool(listed)

    def _explained(self, error: OpsmithError) -> str:
        if (node := self._tracing) is None:
            return str(error)
        cause = self._labelled(str(error).removeprefix(f"{self._places[node]}: "))
        return (
            f"{self._places[node]}: {textwrap.shorten(cause, 300)}. Replace that operator in the "
            "model, or export it for other inputs"
        )

    def _all_shapes(self, shapes: Shapes) -> list[tuple[int, ...]]:
        return [(self.state.size,)] * bool(self.held) + [shapes[x.name] for x in self.inputs]

    def _obstacle(self, traced: Traced, shapes: Shapes) -> tuple[str | None, bool] | None:
        if not traced.domain.has(given := self._all_shapes(shapes)):
            return None, False
        values = traced.domain.values(given)
        broken = (x.violation for x in traced.requirements if sizes.substitute(x.violation, values))
        return next((self._causes.get(x, (None, True)) for x in broken), None)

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
            form = str(expression).replace(str(symbol), "n")
            insist(from_dim(difference) == 0, f"{as_dim(size)} must be of the form {form}")
        return symbols | plain

    def _trace_node(
        self, node: fx.Node, values: dict[fx.Node, Any], symbols: dict[Any, Any]
    ) -> None:
        if self._is_stored(node):
            values[node] = self.constants.value(node)
            return
        if importer.name_of(node.target) == "_assert_scalar":
            text = _ASSERTION.sub(r"it needs \1", str(node.args[1]))
            node.update_arg(1, self._labelled(text))
        if graph := control_flow.subgraph_of(node):
            values[node] = partial(self._trace_subgraph, graph, symbols)
        elif node.target in _LOWERINGS:
            args = fx.node.map_arg(node.args, lambda x: importer.value_of(x, values, symbols))
            values[node] = _LOWERINGS[node.target](*args)
        elif node.target in control_flow.ITEMS:
            control_flow.note_item(node.meta["val"], values[node.all_input_nodes[0]], symbols)
        elif (folded := self._folded_norm(node, values)) is not None:
            values[node] = (folded,)
        else:
            importer.run_nodes([node], values, symbols)
        if type(x := values.get(node)) is Value and node.graph is self.program.graph:
            values[node] = Value(self._whole_writes.rewritten(x.node), x.weak)
        control_flow.note_sizes(node.meta.get("val"), values.get(node), symbols)
        # A scaled size has no formula in integers, so later nodes take it from the tensor.
        if isinstance(fake := node.meta.get("val"), torch.Tensor) and "Float" in str(fake.shape):
            importer.bind_sizes(fake, values[node], symbols)

    def _folded_norm(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Value | None:
        if self.strict or not folding.normalises_alone(node):
            return None
        given: Any = fx.node.map_arg(node.args, values.__getitem__)
        x, *vectors, _, eps = given
        return Folder(partial(self.constants.folded, node)).batch_norm(x, vectors, eps)

    def _trace_nodes(
        self, nodes: Iterable[fx.Node], values: dict[fx.Node, Any], symbols: dict[Any, Any]
    ) -> None:
        outer = self._tracing
        for node in nodes:
            self._tracing = node
            with current().at(place := self._places[node]):
                self._trace_node(node, values, symbols)
            self._note_requirements(place)
        self._tracing = outer

    def _trace_subgraph(self, graph: fx.Graph, outer: dict[Any, Any], *operands: Any) -> list[Any]:
        values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        symbols = dict(outer)
        for node, value in values.items():
            control_flow.note_sizes(node.meta.get("val"), value, symbols)
        nodes = (x for x in graph.nodes if x.op in ("call_function", "get_attr"))
        self._trace_nodes(nodes, values, symbols)
        results = as_tuple(graph.output_node().args[0])
        return [
            importer.value_of(x, values, symbols) if isinstance(x, fx.Node) else x for x in results
        ]

    def _no_room(self, k: int, _: int) -> NoReturn:
        node = self.outputs[k]
        raise TraceError(
            f"{line_of(node.meta) or self._places[node]}: result {k} has a size that depends on "
            "the data, with no upper bound. Give it one, as torch._check(n <= 100) does"
        )

    def _labelled(self, text: str) -> str:
        """With the names of the sizes in place of PyTorch's symbols, such as s53."""
        names = {str(size): name for size, name in self.file.sizes.labels.items()}
        return re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), text)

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
        self._whole_writes = WholeWrites(before[x] for x in self.writes)
        self._causes = dict.fromkeys(current().shapes.requirements, ("a guard of the export", True))
        self._tracing, current().data_sizes.counter = None, regions.count_of
        self._trace_nodes(self.nodes, values, symbols)
        self._engine.effects[arguments[0].node] = Effects(
            {before[node]: offset for node, offset in self.held.items()},
            {before[x]: _fitted(values[new], before[x]) for x, new in self.writes.items()},
        )
        places = [self._places[x] for x in self.outputs]
        return self._results([values[x] for x in self.outputs], places, self._no_room)
