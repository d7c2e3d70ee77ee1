"""The backend of `torch.compile(model, backend="opsmith")`."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from opsmith.frameworks.torch import decompositions
from opsmith.frameworks.torch.regions import Partition, Region


def _names(nodes: Any) -> list[str]:
    return [str(node.target) for node in nodes if hasattr(node.target, "_schema")]


@dataclass(repr=False)
class Report:
    """Which operators were compiled, and which were left to PyTorch."""

    fused: list[list[str]] = field(default_factory=list)  # one list for each region
    left: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        def counted(names: list[str]) -> str:
            return ", ".join(
                f"{name} x{n}" if n > 1 else name for name, n in Counter(names).items()
            )

        lines = [f"region {k}: {counted(names)}" for k, names in enumerate(self.fused, 1)]
        return "\n".join([*lines, f"left to PyTorch: {counted(self.left) or 'nothing'}"])


def _compile_graph(report: Report, module: fx.GraphModule, examples: Any) -> Any:
    graph, copies = fx.Graph(), dict[fx.Node, Any]()

    def copied(node: fx.Node) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for step in Partition(module.graph).steps(module.graph.nodes):
        if isinstance(step, Region):
            report.fused.append(_names(step.nodes))
            call = graph.call_function(
                step.compiled(), tuple(map(copied, (*step.inputs, *step.numbers)))
            )
            for index, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
        else:
            report.left += _names([step])
            copied(step)
    return make_boxed_func(fx.GraphModule(module, graph).forward)


def compile_module(module: fx.GraphModule, examples: Any, report: Report | None = None) -> Any:
    compiler = partial(_compile_graph, report or Report())
    backend: Callable[..., Any] = aot_autograd(
        fw_compiler=compiler,
        decompositions=decompositions.table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return backend(module, examples)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles and calls `model`, and says what its forward pass fused."""
    report = Report()
    torch.compile(model, backend=lambda module, examples: compile_module(module, examples, report))(
        *args, **kwargs
    )
    return report
