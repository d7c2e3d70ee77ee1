"""Traces and compiles an elementwise operator for the arguments of a call."""

import sys
from dataclasses import replace
from functools import partial

from opsmith import settings
from opsmith.backends.cpu.backend import load_units
from opsmith.backends.protocol import Compiled
from opsmith.frontend.body import as_output
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.promotion import Promotion
from opsmith.frontend.trace import Trace
from opsmith.frontend.value import as_tuple
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph
from opsmith.operators.arguments import Argument, Operand
from opsmith.operators.definition import Definition
from opsmith.operators.inlining import followed_inputs, inline, trace_inputs
from opsmith.operators.outputs import check_storable
from opsmith.operators.retracing import traced_graph
from opsmith.operators.tracer import Traced
from opsmith.passes.kernels import Access, Kernel
from opsmith.passes.lower import lower_elementwise


class Specialiser:
    """One operator's graphs and kernels, each made once."""

    def __init__(self, definition: Definition, promotion: Promotion, captures: Captures) -> None:
        self.definition, self.promotion, self._captures = definition, promotion, captures
        self._known: dict[tuple[Argument, ...], Traced] = {}
        self._compiled: dict[tuple[object, ...], Compiled] = {}

    def graph(self, arguments: tuple[Argument, ...]) -> Graph:
        return self.traced(arguments).graph

    def traced(self, arguments: tuple[Argument, ...]) -> Traced:
        key = tuple(replace(a, column=False) if isinstance(a, Operand) else a for a in arguments)
        if key not in self._known:
            run = partial(self._run, key)
            trace, graph = traced_graph(self.definition, self.promotion, self._captures, run)
            eager, outputs = trace.eager, graph.outputs
            is_c = eager.in_c_order and eager.arrays.isdisjoint(followed_inputs(trace, outputs))
            self._known[key] = Traced(graph, key, (0 if is_c else ~0,) * len(outputs))
        return self._known[key]

    def _run(self, arguments: tuple[Argument, ...], trace: Trace) -> Graph:
        inputs, tensors, keywords = trace_inputs(self.definition, arguments)
        outputs = tuple(map(as_output, as_tuple(inline(self.definition, tensors, keywords))))
        return Graph(inputs, outputs, trace.checks(), frozenset(trace.reached))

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
            in_c_order = not any(self.traced(arguments).follows)
            self._compiled[key] = Compiled(
                self.definition.name, address, dtypes, errors, None, in_c_order
            )
        return self._compiled[key]
