"""`framework="torch"`: PyTorch traces the body, and its graph is imported."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.fx import Node
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import _disable_current_modes

from opsmith.errors import TraceError
from opsmith.frameworks.torch import control_flow, decompositions, elements, importer
from opsmith.frameworks.torch.spellings import Spellings
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frontend import frames
from opsmith.frontend.array import writes
from opsmith.frontend.capture import callables
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.body import place_of
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, as_tuple, from_dim, lift, tuple_like
from opsmith.ir.sizes import Dim

_tracing = threading.RLock()  # make_fx patches PyTorch while it runs
_COPY = torch.ops.aten.copy_.default  # ends a functionalized graph, for each input that it writes
# How PyTorch's C++ refuses symbolic sizes.
_NEEDS_SIZES = re.compile("with symbolic sizes|to contain only concrete integers")


class _Fakes:
    """Tensors and numbers for PyTorch to trace with, whose symbols stand for ours."""

    def __init__(self, is_symbolic: bool) -> None:
        self.environment, self._is_symbolic = ShapeEnv(), is_symbolic
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.environment)
        self.sizes: dict[Dim, Any] = {}
        self.symbols: dict[Any, Any] = {}

    def size(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        if dim not in self.sizes:
            # PyTorch takes a symbol to be at least 2.
            if (example := current().shapes.example(dim)) is None:
                example = 2
            elif not self._is_symbolic or from_dim(dim) < 2:
                return from_dim(dim).__index__()
            source = torch._dynamo.source.ConstantSource(f"size{len(self.sizes)}")
            symbol = self.environment.create_symbol(example, source, DimDynamic.DYNAMIC)
            self.sizes[dim] = self.environment.create_symintnode(symbol, hint=example)
            self.symbols[symbol] = from_dim(dim)
        return self.sizes[dim]

    def number(self, value: Value) -> Any:
        """PyTorch can compute with it, and cannot branch on it."""
        own = self.environment
        with own.ignore_fresh_unbacked_symbols():
            is_float = value.type.kind == "f"
            number = own.create_unbacked_symfloat() if is_float else own.create_unbacked_symint()
        self.symbols[number.node.expr] = value
        return number

    def tensor(self, value: Value) -> torch.Tensor:
        trace, dtype = current(), DTYPES[value.type]
        is_element = trace.elementwise and value.has_dims
        shape = [elements.LENGTH] if is_element else list(map(self.size, value.node.shape))
        tracked = value.type.kind in "fc" and trace.eager.tracked.get(value.node, False)
        with self.mode:
            return torch.empty(
                shape, dtype=dtype, device=importer.traced_device(), requires_grad=tracked
            )


@contextmanager
def _unlogged() -> Iterator[None]:
    """PyTorch logs a fake kernel's error before it raises it, and we may have another way."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _mutates(module: torch.fx.GraphModule) -> bool:
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    return any(schema and schema.is_mutable for schema in schemas)


def _refuse_reshaped_inputs(graph: torch.fx.Graph) -> None:
    for node in (user for x in graph.find_nodes(op="placeholder") for user in x.users):
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            problem = "would change a tensor's shape in place. Use the function that returns a view"
            raise TraceError(located(f"{importer.name_of(node.target)} {problem}"))


def _graph(run: Callable[..., Any], examples: list[Any]) -> torch.fx.GraphModule:
    traced = partial(make_fx, tracing_mode="symbolic", _allow_non_fake_inputs=True)
    module = traced(lambda x: run(x, True), decompositions.table())(examples)
    if _mutates(module):  # it now matters which results are views
        _refuse_reshaped_inputs(module.graph)
        module = traced(lambda x: run(x, False))(examples)
        with torch.no_grad(), torch.autocast(importer.traced_device(), enabled=False):
            pure = torch.func.functionalize(module)
            detached = trees.tree_map_only(torch.Tensor, torch.Tensor.detach, examples)
            module = traced(lambda x: pure(x), decompositions.table())(detached)
    module.graph.eliminate_dead_code()
    return module


class TracedBody:
    """PyTorch's graph of a function of traced values.

    A run-time number stays a traced value, with Python's arithmetic, until it meets a tensor. With
    `passes_numbers`, the function gets a symbol for it instead, as PyTorch's own functions need.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        passes_numbers: bool = False,
    ) -> None:
        self._function, self._values, self._keywords = function, [*args, *kwargs.values()], kwargs
        self._places = [
            k
            for k, x in enumerate(self._values)
            if isinstance(x, Value) and (passes_numbers or not x.weak)
        ]
        self.inputs: list[Value] = [self._values[k] for k in self._places]
        self.returned: list[Value | None] = []  # for each result, the input that it is
        self.maker: Any = None  # of the tuple that the function returns
        self._stored = dict(current().stores.contents)
        with _tracing, _disable_current_modes(), _unlogged():
            try:
                self._trace(is_symbolic=True)
            except RuntimeError as error:
                if not _NEEDS_SIZES.search(str(error)):
                    raise
                self._trace(is_symbolic=False)
        self.graph = self._module.graph
        self.known: dict[Node, Any] = dict(zip(self.graph.nodes, self.inputs, strict=False))

    def _run(self, fakes: Sequence[Any], is_pure: bool) -> Any:
        trace, count = current(), len(self._values) - len(self._keywords)
        given = dict(enumerate(self._values)) | dict(zip(self._places, fakes, strict=True))
        whole = list(given.values())
        named = dict(zip(self._keywords, whole[count:], strict=True))
        before, trace.foreign = trace.foreign, Spellings(self.symbols, is_pure)
        trace.stores.contents = dict(self._stored)  # PyTorch may run it again
        trace.reads.forget()
        for fake, value in zip(fakes, self.inputs, strict=True):
            trace.reads.name_like(fake, value)
        try:
            # The body's guards must be on PyTorch's modules as calls will find them.
            with trace.foreign, _maybe_revert_all_patches():
                result = callables.outermost(self._function, *whole[:count], **named)
            trace.effects.refuse_changed_copies()
            self.maker = tuple_like(result) if isinstance(result, tuple | list) else None
            sources = dict(zip(map(id, fakes), self.inputs, strict=True))
            self.returned = [sources.get(id(x)) for x in as_tuple(result)]
            return [trace.foreign.converted([x], {})[0][0] for x in as_tuple(result)]
        finally:
            trace.foreign = before
            trace.reads.forget()

    def _trace(self, is_symbolic: bool) -> None:
        made = _Fakes(is_symbolic)
        examples = [made.number(x) if x.weak else made.tensor(x) for x in self.inputs]
        self.symbols, self._environment = made.symbols, made.environment
        try:
            self._module = _graph(self._run, examples)
        except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
            raise TraceError(
                f"{frames.place_of_error(error) or place_of(self._function)}PyTorch cannot trace "
                "a branch on a tensor's data. Use torch.where, or leave out framework="
            ) from error
        except (DynamicOutputShapeException, UnsupportedOperatorException) as error:
            raise self.refusal([error.func]) from None

    def refusal(self, targets: Iterable[Any]) -> TraceError:
        names, name = dict.fromkeys(map(str, targets)), getattr(self._function, "__name__", "it")
        place = located("") if frames.is_ours(self._function) else place_of(self._function)
        return TraceError(f"{place}{name} uses what is not supported: {', '.join(names)}")

    def _insist_on(self, condition: Any) -> None:
        holds = lift(importer.evaluate(condition, self.symbols))  # testing it makes it ours
        insist(holds, f"{place_of(self._function)}PyTorch traced this only where {condition}")

    def imported(self) -> list[Any]:
        """Its results. What it writes to an input is written to that traced value."""
        nodes, known, symbols = list(self.graph.nodes), self.known, self.symbols
        copies = [x for x in nodes if x.target is _COPY and x.args[0] in known]
        steps = [x for x in nodes if x.op == "call_function" and x not in copies]
        if lacking := importer.unsupported(steps):
            raise self.refusal(node.target for node in lacking)
        if current().elementwise and not elements.make_elementwise(steps):
            raise elements.refusal(self._function.__name__)
        for guard in self._environment.guards:
            self._insist_on(guard.expr)
        constants = self.graph.find_nodes(op="get_attr")
        known |= {x: lift(getattr(self._module, str(x.target))) for x in constants}
        for node in steps:
            if node.target in control_flow.ITEMS:
                control_flow.note_item(node.meta["val"], known[node.args[0]], symbols, False)
            else:
                importer.run_nodes([node], known, symbols)
                control_flow.note_sizes(node.meta.get("val"), known.get(node), symbols)
        for checks in self._environment.deferred_runtime_asserts.values():
            for check in checks:
                if check.expr.free_symbols <= symbols.keys():  # the others' nodes are unused
                    self._insist_on(check.expr)
        value = partial(importer.value_of, values=known, symbols=symbols)
        for node in copies:
            writes.overwrite(*torch.fx.node.map_arg(node.args[:2], value))
        return list(torch.fx.node.map_arg(nodes[-1].args[0], value))


def trace_body(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    traced = TracedBody(function, args, kwargs)
    results = traced.imported()
    return traced.maker(results) if traced.maker else results[0]
