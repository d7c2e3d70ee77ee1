"""Traces and compiles an elementwise operator for the arguments of a call."""

import sys
from dataclasses import dataclass, replace
from typing import NoReturn

from opsmith import settings
from opsmith.codegen.loop import Access, Kernel, kernel_source
from opsmith.errors import ArgumentError, TraceError, error_like
from opsmith.frontend.body import as_output, run_body
from opsmith.frontend.conversion import astype
from opsmith.frontend.promotion import KIND_ORDER
from opsmith.frontend.trace import Trace
from opsmith.frontend.value import Value
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Check, Graph, Node
from opsmith.operators.arguments import Argument, Operand, Static, encode
from opsmith.operators.definition import MAX_OPERANDS, Definition
from opsmith.passes.contract import contract
from opsmith.runtime.loader import load


@dataclass(frozen=True)
class Compiled:
    """Loaded code, as the native core reads it."""

    name: str
    address: int
    output_codes: bytes
    checks: tuple[Check, ...]

    def fail(self, status: int) -> NoReturn:
        check = self.checks[status - 1]
        raise error_like(check.kind, f"{self.name}: {check.message}")


def can_store(result: DType, out: DType) -> bool:
    """NumPy's `same_kind` rule."""
    signed_into_unsigned = (result.kind, out.kind) == ("i", "u")
    return KIND_ORDER[result.kind] <= KIND_ORDER[out.kind] and not signed_into_unsigned


def stored_as(definition: Definition, node: Node, out: DType) -> Node:
    """A result as it goes into an array of the caller's."""
    if not can_store(node.dtype, out):
        raise ArgumentError(
            f"{definition.name}: cannot cast a {node.dtype} result to {out} with casting rule "
            "'same_kind'"
        )
    return node if node.dtype is out else astype(astype(Value(node), node.dtype), out).node


class Specialiser:
    """One operator's graphs and kernels, each made once."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._graphs: dict[tuple[Argument, ...], Graph] = {}
        self._compiled: dict[tuple[object, ...], Compiled] = {}

    def graph(self, arguments: tuple[Argument, ...]) -> Graph:
        key = tuple(replace(a, scalar=False) if isinstance(a, Operand) else a for a in arguments)
        if key not in self._graphs:
            self._graphs[key] = self._trace(arguments)
        return self._graphs[key]

    def _trace(self, arguments: tuple[Argument, ...]) -> Graph:
        definition, trace = self.definition, Trace()
        count = len(definition.tensors)
        inputs: list[Node] = []
        values = []
        with trace.active():
            for argument in arguments:
                if isinstance(argument, Static):
                    values.append(argument.value)
                else:
                    inputs.append(trace.emit("input", (), argument.dtype, len(inputs)))
                    values.append(Value(inputs[-1], argument.weak))
            keywords = dict(zip(definition.keywords, values[count:], strict=True))
            result = self.inline(values[:count], keywords)
            outputs = tuple(map(as_output, result if isinstance(result, tuple) else (result,)))
            if len(arguments) + len(outputs) > MAX_OPERANDS:
                raise TraceError(
                    f"{definition.name}: more than {MAX_OPERANDS} arguments and results"
                )
            return Graph(tuple(inputs), outputs, trace.checks())

    def inline(
        self, tensors: list[Value], keywords: dict[str, object]
    ) -> Value | tuple[Value, ...]:
        """Adds one call to the current trace."""
        definition = self.definition
        only_numbers = all(tensor.weak for tensor in tensors)
        for name, tensor in zip(definition.tensors, tensors, strict=True):
            if not tensor.weak or only_numbers:
                definition.check_dtype(name, tensor.type)
        result = run_body(definition.function, tensors, keywords, definition.strict)
        if len(result if isinstance(result, tuple) else (result,)) < len(definition.mutates):
            raise TraceError(
                f"{definition.name}: the body must return a new value for each of "
                f"{', '.join(definition.mutates)}, in that order"
            )
        return result

    def kernel(
        self, arguments: tuple[Argument, ...], outs: tuple[DType, ...] = (), serial: bool = False
    ) -> Kernel:
        """`outs` are the dtypes of the first outputs. A serial kernel does one element a row."""
        graph = self.graph(arguments)
        with Trace().active():
            given = zip(graph.outputs, outs, strict=False)
            stored = [stored_as(self.definition, node, out) for node, out in given]
        graph = contract(replace(graph, outputs=(*stored, *graph.outputs[len(outs) :])))
        varying = Access.ROW if serial else Access.ELEMENT
        access = [
            Access.SCALAR if a.scalar else varying for a in arguments if isinstance(a, Operand)
        ]
        return Kernel(graph, (*access, *[varying] * len(graph.outputs)))

    def compiled(
        self, arguments: tuple[Argument, ...], outs: tuple[DType, ...] = (), serial: bool = False
    ) -> Compiled:
        key = (arguments, outs, serial)
        if key not in self._compiled:
            kernel = self.kernel(arguments, outs, serial)
            source = kernel_source(kernel)
            if settings.debug():
                own_part = source[source.rindex("namespace opsmith {") :]
                print(
                    self.definition.qualified_name,
                    kernel.graph,
                    own_part,
                    sep="\n",
                    file=sys.stderr,
                )
            codes = encode(tuple(node.dtype for node in kernel.graph.outputs))
            self._compiled[key] = Compiled(
                self.definition.name, load(source), codes, kernel.graph.checks
            )
        return self._compiled[key]
