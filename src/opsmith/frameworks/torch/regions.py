"""Cuts an FX graph into the regions that we compile, and the nodes that PyTorch runs."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import fx

from opsmith.backends.cuda.units import has_kernel
from opsmith.frameworks.torch import fakes, importer
from opsmith.frameworks.torch.importer import SYMBOLIC
from opsmith.frameworks.torch.rules.table import LEFT_TO_PYTORCH
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.value import Value, as_tuple
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.leaves import Input
from opsmith.operators.definition import MAX_ARGUMENTS, define, with_parameters
from opsmith.operators.engine.function_engine import FunctionEngine

_ORDER = "opsmith.order"  # in a node's `meta`, if it is not the order that the graph expects
_CONVOLUTION = torch.ops.aten.convolution.default


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _device(node: fx.Node) -> torch.device | None:
    """That of its first tensor."""
    values = as_tuple(node.meta.get("val"))
    return next((fake.device for fake in values if isinstance(fake, torch.Tensor)), None)


def _device_name(node: fx.Node) -> str:
    return str(_device(node))


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [
        x
        for x in node.all_input_nodes
        if not isinstance(x.meta.get("val"), (*SYMBOLIC, int, float))
    ]


def _stand_in(fake: Any, trace: BodyTrace) -> Any:
    if isinstance(fake, list | tuple):
        return [_stand_in(item, trace) for item in fake]
    if not isinstance(fake, torch.Tensor):
        return fakes.hint(fake)
    if fake.device.type not in ("cpu", "cuda") or fake.layout is not torch.strided:
        raise TypeError("not a dense tensor on the CPU or on CUDA")
    if any(isinstance(size, torch.SymInt) and size.node.hint is None for size in fake.shape):
        raise TypeError("its size depends on the data")
    shape = tuple(map(fakes.hint, fake.shape))
    return Value(trace.emit(Input(len(trace.nodes()), shape), (), as_dtype(fake.dtype)))


def _obstacle(node: fx.Node) -> str | None:
    """Why we cannot run the node. It is tried by itself, at the example's sizes."""
    if node.target in LEFT_TO_PYTORCH:
        return "PyTorch has a kernel that is made for it"
    if node.op != "call_function" or importer.lowering(node.target) is None:
        if importer.is_random(node.target):
            return "it draws from PyTorch's generator"
        is_mutable = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        return "it writes to its argument" if is_mutable else "opsmith has no such operator"
    trace, symbols = BodyTrace(TORCH, elementwise=False), dict[Any, Any]()
    trace.on_gpu = getattr(_device(node), "type", None) == "cuda"
    try:
        with trace.active():
            values = {x: _stand_in(x.meta["val"], trace) for x in node.all_input_nodes}
            for fake in (x.meta["val"] for x in values if isinstance(x.meta["val"], SYMBOLIC)):
                symbols |= {
                    s: int(s.subs(fake.node.shape_env.backed_var_to_val))
                    for s in fake.node.expr.free_symbols
                }
            importer.run_nodes([node], values, symbols)
            _stand_in(node.meta["val"], trace)
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        return str(error).partition("\n")[0]
    if trace.on_gpu and (lacking := [x for x in trace.nodes() if not has_kernel(x.op)]):
        return f"there is no CUDA kernel for {lacking[0].op.name}"
    if len(values) >= MAX_ARGUMENTS // 2:
        return "it has too many operands"
    return "it gives no tensor" if values.get(node) is None else None


def _order(node: fx.Node) -> list[int]:
    return node.meta.get(_ORDER) or fakes.memory_order(node.meta["val"])


def _channels_last(node: fx.Node) -> list[int]:
    return [0, *range(2, node.meta["val"].dim()), 1]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(d) for d in range(len(order))]


@dataclass
class Region:
    nodes: dict[fx.Node, None] = field(default_factory=dict)  # with copies of the views they read
    inputs: dict[fx.Node, None] = field(default_factory=dict)  # tensors
    numbers: dict[fx.Node, None] = field(default_factory=dict)  # sizes that the inputs do not give
    outputs: list[fx.Node] = field(default_factory=list)

    def compiled(self) -> Any:
        """Takes the inputs and then the numbers. Each output gets the strides that the graph
        expects, as a later `view` may rely on them."""
        names = [f"x{k}" for k in range(len(self.inputs))]
        keywords = [f"n{k}" for k in range(len(self.numbers))]
        orders = list(map(_order, self.outputs))

        def body(*tensors: Any, **numbers: Any) -> tuple[Value, ...]:
            values, symbols = dict(zip(self.inputs, tensors, strict=True)), dict[Any, Any]()
            for node, value in (*values.items(), *zip(self.numbers, numbers.values(), strict=True)):
                importer.bind_sizes(node.meta["val"], value, symbols)
            importer.run_nodes(self.nodes, values, symbols)
            return tuple(
                values[x].transpose(order) for x, order in zip(self.outputs, orders, strict=True)
            )

        fixed = {
            names[k]: Tensor(list(fake.shape), fake.dtype)
            for k, fake in enumerate(node.meta["val"] for node in self.inputs)
            if all(isinstance(size, int) for size in fake.shape)
        }
        definition = define(with_parameters(body, names, keywords), "region", static=keywords)
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        function = FunctionEngine(
            definition.unrecorded(
                promotion=TORCH, annotations=fixed, result_order="C", allow_tf32=tf32
            )
        )
        count = len(names)
        undo = [(k, _inverse(order)) for k, order in enumerate(orders) if order != sorted(order)]

        def region(*args: Any) -> Any:
            result = function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
            results = list(result) if isinstance(result, tuple) else [result]
            for index, back in undo:
                results[index] = results[index].permute(back)
            return results

        return region


class Partition:
    """Views and factories belong to no region. Each that needs one makes its own, so that none
    is ever copied to be handed over."""

    def __init__(self, graph: fx.Graph) -> None:
        self.free: set[fx.Node] = set()
        self.ours: set[fx.Node] = set()
        self.reasons: dict[fx.Node, str] = {}  # for the rest
        self.phase: dict[fx.Node, int] = {}  # PyTorch's are even, and ours odd
        latest = 0
        for node in graph.nodes:
            self._classify(node)
            ready = max((self.phase[x] for x in node.all_input_nodes), default=0)
            if node in self.ours:
                self.phase[node] = ready | 1
            elif node in self.free or isinstance(node.meta.get("val"), SYMBOLIC):
                self.phase[node] = ready
            else:  # PyTorch's own keep their order, as random ones must
                self.phase[node] = latest = max(latest, ready + ready % 2)

    def _classify(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            for kind in (self.free, self.ours):
                kind.update([node] * (node.args[0] in kind))
        elif obstacle := _obstacle(node):
            self.reasons[node] = obstacle
        elif importer.computes_nothing(node.target):
            self.free.add(node)
        elif self._stays_on_its_device(node):
            self.ours.add(node)
        else:
            self.reasons[node] = "it reads no tensor on its own device, or one on another"

    def _only_we_read(self, node: fx.Node) -> bool:
        return all(
            user in self.ours or (user in self.free and self._only_we_read(user))
            for user in node.users
        )

    def save_channels_last(self, saved: Iterable[fx.Node], backward: "Partition") -> None:
        """An image that goes from our forward regions to our backward ones is never transposed."""
        readers = {x.name: x for x in backward.phase if x.op == "placeholder"}
        images: set[fx.Node] = set()
        for node in self.phase:
            if node.target is _CONVOLUTION or not images.isdisjoint(node.all_input_nodes):
                images.update(
                    [node]
                    * all(
                        x.dim() > 3
                        for x in as_tuple(node.meta.get("val"))[:1]
                        if isinstance(x, torch.Tensor)
                    )
                )
        for node in saved:
            reader = readers.get(node.name)
            if node in images and node in self.ours and reader and backward._only_we_read(reader):
                users = [x for x in node.users if x.op != "output"]
                if all(x in self.ours or (x in self.free and self._only_we_read(x)) for x in users):
                    node.meta[_ORDER] = reader.meta[_ORDER] = _channels_last(node)

    def follow(self, gradients: Iterable[Any], primals: Iterable[fx.Node]) -> None:
        """A gradient may have any strides, and autograd keeps it in the order of its tensor."""
        for node, primal in zip(gradients, primals, strict=False):
            is_last = node in self.ours and len(node.users) == 1 and _is_tensor(primal)
            if is_last and len(order := _order(primal)) == node.meta["val"].dim():
                node.meta[_ORDER] = order

    def _stays_on_its_device(self, node: fx.Node) -> bool:
        """A region runs where its inputs are. A 0-d tensor on the CPU may go to a GPU's."""
        own = [x for x in _tensor_inputs(node) if _device(x) == _device(node)]
        others = [x.meta["val"] for x in _tensor_inputs(node) if x not in own]
        return any(map(self._reads_data, own)) and all(x.is_cpu and not x.dim() for x in others)

    def _reads_data(self, node: fx.Node) -> bool:
        return node not in self.free or any(map(self._reads_data, _tensor_inputs(node)))

    def _add(self, region: Region, node: fx.Node) -> None:
        for source in _tensor_inputs(node):
            if source in self.free and source not in region.nodes:
                self._add(region, source)
            elif source not in region.nodes:
                region.inputs[source] = None
        region.nodes[node] = None

    def _is_needed_outside(self, node: fx.Node, members: set[fx.Node]) -> bool:
        return any(
            user not in members
            and (user not in self.free or self._is_needed_outside(user, members))
            for user in node.users
        )

    def _region(self, members: Sequence[fx.Node]) -> Region:
        region, own = Region(), set(members)
        for node in members:
            self._add(region, node)
        region.outputs = [x for x in members if _is_tensor(x) and self._is_needed_outside(x, own)]
        given = {
            n.node.expr
            for x in region.inputs
            for n in x.meta["val"].shape
            if isinstance(n, SYMBOLIC)
        }
        for size in (x for node in region.nodes for x in node.all_input_nodes):
            if (
                isinstance(fake := size.meta.get("val"), SYMBOLIC)
                and not fake.node.expr.free_symbols <= given
            ):
                region.numbers[size] = None
        return region

    def _regions(self, members: list[fx.Node]) -> Iterator[Region]:
        region = self._region(members)
        if len(region.inputs) + len(region.numbers) + len(region.outputs) < MAX_ARGUMENTS:
            yield from [region] * bool(region.outputs)
            return
        # An item of a tuple stays with the node that makes it.
        makers = [node for node in members if node.target is not operator.getitem]
        early = set(makers[: len(makers) // 2])
        early |= {
            node for node in members if node.target is operator.getitem and node.args[0] in early
        }
        yield from self._regions([node for node in members if node in early])
        yield from self._regions([node for node in members if node not in early])

    def steps(self) -> Iterator[Region | fx.Node]:
        """All that must run, in order. Free nodes and sizes are left to their users."""
        needed = (
            x
            for x in self.phase
            if x not in self.free
            and (x.op == "placeholder" or not isinstance(x.meta.get("val"), SYMBOLIC))
        )
        for phase, group in groupby(
            sorted(needed, key=self.phase.__getitem__), self.phase.__getitem__
        ):
            members = list(group)
            if phase % 2 == 0:
                yield from members
                continue
            # The CPU's come first, as only they can feed another device's.
            for _, own in groupby(sorted(members, key=_device_name), _device_name):
                yield from self._regions(list(own))
