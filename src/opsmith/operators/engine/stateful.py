"""What compiles a model's function, which may keep arrays in a state and write to its inputs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from opsmith.backends.program import encode
from opsmith.backends.protocol import Backend, Program
from opsmith.frontend.capture.versions import Captures
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import Array
from opsmith.operators.definition import Definition
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.tracer import Traced
from opsmith.passes.lower import lower
from opsmith.passes.memory import ALIGNMENT
from opsmith.passes.plan import Plan, argument_layout
from opsmith.passes.state import keep_state


@dataclass
class StateLayout:
    """One block of bytes, which all of a library's functions share."""

    size: int = 0
    offsets: dict[Hashable, int] = field(default_factory=dict)
    starts: dict[int, Array] = field(default_factory=dict)  # by offset, all that are not zeros

    def add(self, key: Hashable, start: Array) -> None:
        if key not in self.offsets:
            self.offsets[key] = self.size
            if start.reshape(-1).view("u1").any():
                self.starts[self.size] = start
            self.size += max(1, -(-start.nbytes // ALIGNMENT)) * ALIGNMENT


class Effects(NamedTuple):
    """What a trace does besides giving its results."""

    held: dict[Node, int]  # further inputs, each at its offset in the first, which is the state
    writes: dict[Node, Node]  # the new value of an input of either kind


class StatefulEngine(FunctionEngine):
    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures)
        self.effects: dict[Node, Effects] = {}  # each trace leaves its own, under its first input
        self.copied: set[int] = set()  # which of the writes are not in place
        self.lowered: list[tuple[Plan, Program]] = []
        # Changes the whole graph before it is lowered. It also gets the inputs that are held.
        self.rewrite: Callable[[Graph, Traced, dict[Node, int]], Graph] = lambda graph, *_: graph
        self._programs: dict[tuple[Traced, tuple[DType, ...]], Program] = {}

    def like(self, definition: Definition, captures: Captures | None = None) -> Self:
        other = super().like(definition, captures)
        other.effects, other.copied = self.effects, self.copied
        other.lowered, other.rewrite = self.lowered, self.rewrite
        return other

    def whole_graph(self, traced: Traced) -> Graph:
        graph = traced.graph
        held, writes = self.effects[graph.inputs[0]]
        inputs, outputs = (*graph.inputs, *held), (*graph.outputs, *writes.values())
        return replace(graph, inputs=inputs, outputs=outputs)

    def program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program:
        if (key := (traced, outs)) not in self._programs:  # a build asks once for each variant
            self._programs[key] = self._program(*key, backend)
        return self._programs[key]

    def _program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program:
        graph, guards = traced.graph, dict(traced.guards)
        held, writes = self.effects[graph.inputs[0]]
        given = [argument_layout(f"in{k}", node) for k, node in enumerate(graph.inputs)]
        results = [argument_layout(f"out{k}", node) for k, node in enumerate(graph.outputs)]
        arrays, homes = dict(zip(graph.inputs, given, strict=True)), {}
        for name, node, layout in zip(traced.names, graph.inputs, given, strict=True):
            if node in writes or (held and node is graph.inputs[0]):
                guards[layout.gaps] = f"{name} must be in C order"
                arrays[node] = Layout.dense(layout.address, node.shape, node.dtype)
        for node, offset in held.items():
            homes[symbol := Symbol("kept")] = given[0].address + offset
            arrays[node] = Layout.dense(symbol.size, node.shape, node.dtype)
        pairs = [(arrays[x], replace(arrays[x], address=Symbol("new").size)) for x in writes]
        layouts = [*arrays.values(), *results, *(new for _, new in pairs)]
        plan = lower(
            self.rewrite(self.whole_graph(traced), traced, held), outs, backend.policy, layouts
        )
        plan, copied = keep_state(replace(plan, inputs=given, outputs=results), pairs, homes)
        self.copied.update(copied)
        interface = guards, traced.requirements, traced.names
        self.lowered.append((plan, program := encode(plan, backend.code(plan), *interface)))
        return program
