"""Compiles an elementwise operator for the arguments of a call."""

import sys

from opsmith import settings
from opsmith.backends.cpu.backend import load_units
from opsmith.backends.protocol import Compiled
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph
from opsmith.operators.engine.arguments import Argument, Operand
from opsmith.operators.engine.outputs import check_storable
from opsmith.operators.engine.tracer import Tracer
from opsmith.passes.kernels import Access, Kernel
from opsmith.passes.lower import lower_elementwise


class Specialiser:
    """One operator's kernels, each made once."""

    def __init__(self, tracer: Tracer) -> None:
        self.definition, self.promotion, self._tracer = tracer.definition, tracer.promotion, tracer
        self._compiled: dict[tuple[object, ...], Compiled] = {}

    def graph(self, arguments: tuple[Argument, ...]) -> Graph:
        return self._tracer.traced(arguments).graph

    def kernel(
        self, arguments: tuple[Argument, ...], outs: tuple[DType, ...] = (), serial: bool = False
    ) -> Kernel:
        """`outs` are the dtypes of the first outputs. A serial kernel does one element a row."""
        graph = self.graph(arguments)
        check_storable(self.definition.name, self.promotion, graph.outputs, outs)
        varying = Access.ROW if serial else Access.ELEMENT
        operands = (argument for argument in arguments if isinstance(argument, Operand))
        access = [
            Access.SCALAR if x.scalar else Access.ROW if x.column else varying for x in operands
        ]
        return lower_elementwise(graph, outs, (*access, *[varying] * len(graph.outputs)))

    def compiled(
        self, arguments: tuple[Argument, ...], outs: tuple[DType, ...] = (), serial: bool = False
    ) -> Compiled:
        key = (arguments, outs, serial)
        if key not in self._compiled:
            kernel = self.kernel(arguments, outs, serial)
            if settings.debug():
                print(self.definition.qualified_name, kernel, sep="\n", file=sys.stderr)
            (address,) = load_units([kernel])
            dtypes = [node.dtype for node in kernel.graph.outputs]
            errors = [(check.kind, check.message) for check in kernel.graph.checks]
            in_c_order = self._tracer.traced(arguments).eager is None
            self._compiled[key] = Compiled(
                self.definition.name, address, dtypes, errors, None, in_c_order
            )
        return self._compiled[key]
