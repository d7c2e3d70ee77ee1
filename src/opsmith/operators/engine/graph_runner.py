"""Compiles a traced Graph as it stands, for a tool that wants values from inside a function."""

from typing import Any

from opsmith import _core
from opsmith.backends.cpu.backend import CPU
from opsmith.backends.program import encode
from opsmith.backends.protocol import Compiled
from opsmith.errors import Unfinished
from opsmith.ir.graph import Graph
from opsmith.operators.engine.tracer import Traced
from opsmith.passes.lower import lower


class GraphRunner(_core.Dispatcher):
    """Call it with a NumPy array for each input, of just that dtype and rank."""

    def __init__(self, name: str, graph: Graph, traced: Traced) -> None:
        """The graph is made from `traced`'s, and may have further inputs."""
        names = [*traced.names, *["the state"] * (len(graph.inputs) - len(traced.names))]
        self.plan = lower(graph, (), CPU.policy)
        code = encode(self.plan, CPU.code(self.plan), traced.guards, traced.requirements, names)
        self._compiled = CPU.link(name, code)
        self.configure(len(names), (), {}, (), (), True, _core.Guards(), {}, None, Unfinished)

    def specialise(self, *_: Any) -> Compiled:
        return self._compiled
