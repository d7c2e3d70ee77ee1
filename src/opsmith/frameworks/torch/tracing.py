"""`framework="torch"`: PyTorch traces the body, and its graph is imported."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from opsmith.errors import TraceError
from opsmith.frameworks.torch import decompositions, importer
from opsmith.frameworks.torch.spellings import Spellings
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frontend import frames
from opsmith.frontend.capture import callables
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.body import place_of
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.value import Value, as_tuple, from_dim, lift, tuple_like
from opsmith.ir.sizes import Dim

_tracing = threading.RLock()  # make_fx patches PyTorch while it runs


class _Fakes:
    """Tensors for PyTorch to trace with, whose symbolic sizes stand for ours."""

    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.environment)
        self.sizes: dict[Dim, Any] = {}

    def size(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        if dim not in self.sizes:
            # PyTorch takes a symbol to be at least 2.
            if (example := current().shapes.example(dim)) is None:
                example = 2
            elif from_dim(dim) < 2:
                return from_dim(dim).__index__()
            source = torch._dynamo.source.ConstantSource(f"size{len(self.sizes)}")
            symbol = self.environment.create_symbol(example, source, DimDynamic.DYNAMIC)
            self.sizes[dim] = self.environment.create_symintnode(symbol, hint=example)
        return self.sizes[dim]

    def tensor(self, value: Value) -> torch.Tensor:
        shape = list(map(self.size, value.node.shape))
        trace, dtype = current(), DTYPES[value.type]
        tracked = value.type.kind in "fc" and trace.eager.tracked.get(value.node, False)
        with self.mode:
            return torch.empty(
                shape, dtype=dtype, device=importer.traced_device(), requires_grad=tracked
            )


def _mutates(module: torch.fx.GraphModule) -> bool:
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    return any(schema and schema.is_mutable for schema in schemas)


def _graph(run: Callable[..., Any], examples: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    traced = partial(make_fx, tracing_mode="symbolic", _allow_non_fake_inputs=True)
    module = traced(lambda *x: run(x, True), decompositions.table())(*examples)
    if _mutates(module):  # it now matters which results are views
        module = traced(lambda *x: run(x, False))(*examples)
        with torch.no_grad(), torch.autocast(importer.traced_device(), enabled=False):
            pure = torch.func.functionalize(lambda *x, module=module: module(*x))
            module = traced(pure, decompositions.table())(*(x.detach() for x in examples))
    module.graph.eliminate_dead_code()
    return module


def trace_body(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run-time numbers stay traced values, with Python's arithmetic, until they meet a tensor."""
    trace, values = current(), [*args, *kwargs.values()]
    stored, makers = dict(trace.stores.contents), list[Any]()
    places = [k for k, x in enumerate(values) if isinstance(x, Value) and not x.weak]

    def run(tensors: Sequence[torch.Tensor], is_pure: bool) -> Any:
        whole = list((dict(enumerate(values)) | dict(zip(places, tensors, strict=True))).values())
        named = dict(zip(kwargs, whole[len(args) :], strict=True))
        before, trace.foreign = trace.foreign, Spellings(symbols, is_pure)
        trace.stores.contents = dict(stored)  # PyTorch may run it twice
        trace.reads.forget()
        for k in places:
            trace.reads.name_like(whole[k], values[k])
        try:
            # The body's guards must be on PyTorch's modules as calls will find them.
            with trace.foreign, _maybe_revert_all_patches():
                result = callables.outermost(function, *whole[: len(args)], **named)
            trace.effects.refuse_changed_copies()
            makers.append(tuple_like(result) if isinstance(result, tuple | list) else None)
            return [trace.foreign.converted([x], {})[0][0] for x in as_tuple(result)]
        finally:
            trace.foreign = before
            trace.reads.forget()

    with _tracing, _disable_current_modes():
        made = _Fakes()
        examples = [made.tensor(values[k]) for k in places]
        symbols = {size.node.expr: from_dim(dim) for dim, size in made.sizes.items()}
        try:
            module = _graph(run, examples)
        except GuardOnDataDependentSymNode as error:
            raise TraceError(
                f"{frames.place_of_error(error) or place_of(function)}PyTorch cannot trace a "
                "branch on a tensor's data. Use torch.where, or leave out framework="
            ) from error
    nodes = list(module.graph.nodes)
    if lacking := importer.unsupported(nodes):
        names = ", ".join(dict.fromkeys(str(node.target) for node in lacking))
        hint = "; return the new value, and use mutates=" * ("copy_" in names)
        name = getattr(function, "__name__", "the body")
        raise TraceError(f"{place_of(function)}{name} uses what is not supported: {names}{hint}")
    for guard in made.environment.guards:
        holds = lift(importer.evaluate(guard.expr, symbols))  # testing it makes it ours
        insist(holds, f"{place_of(function)}PyTorch traced this only for sizes where {guard.expr}")
    known = dict(zip(nodes, (values[k] for k in places), strict=False))
    known |= {x: lift(getattr(module, str(x.target))) for x in nodes if x.op == "get_attr"}
    importer.run_nodes((node for node in nodes if node.op == "call_function"), known, symbols)
    result = partial(importer.value_of, values=known, symbols=symbols)
    results = as_tuple(torch.fx.node.map_arg(nodes[-1].args[0], result))
    return makers[-1](results) if makers[-1] else results[0]
