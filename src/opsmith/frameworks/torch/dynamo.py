"""The backend of `torch.compile(model, backend="opsmith")`."""

import operator
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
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
    reasons: dict[str, str] = field(default_factory=dict)  # for each name in `left`
    backward: "Report | None" = None  # if there is a backward pass

    def __repr__(self) -> str:
        def counted(names: list[str]) -> str:
            return ", ".join(
                f"{name} x{n}" if n > 1 else name for name, n in Counter(names).items()
            )

        lines = [f"region {k}: {counted(names)}" for k, names in enumerate(self.fused, 1)]
        lines.append(f"left to PyTorch: {counted(self.left) or 'nothing'}")
        lines += (f"  {name}: {reason}" for name, reason in self.reasons.items())
        if self.backward:
            lines += ["backward pass:", textwrap.indent(repr(self.backward), "  ")]
        return "\n".join(lines)


def _describe(report: Report, partition: Partition) -> None:
    for step in partition.steps():
        if isinstance(step, Region):
            report.fused.append(_names(step.nodes))
        elif names := _names([step]):
            report.left += names
            report.reasons.setdefault(names[0], partition.reasons[step])


class _Compiler:
    """For the two passes of one graph."""

    def __init__(self, report: Report | None) -> None:
        self._report = report

    def split(self, *args: Any, num_fwd_outputs: int, **options: Any) -> Any:
        modules = min_cut_rematerialization_partition(
            *args, num_fwd_outputs=num_fwd_outputs, **options
        )
        forward, backward = (Partition(module.graph) for module in modules)
        results: Any = modules[0].graph.output_node().args[0]
        saved = [x for x in results[num_fwd_outputs:] if x not in results[:num_fwd_outputs]]
        forward.save_channels_last(saved, backward)
        gradients: Any = modules[1].graph.output_node().args[0]
        backward.follow(gradients, modules[0].graph.find_nodes(op="placeholder"))
        if self._report:  # PyTorch compiles this pass only when it first runs
            self._report.backward = self._report.backward or Report()
            _describe(self._report.backward, backward)
        return modules

    def forward(self, module: fx.GraphModule, examples: Any) -> Any:
        partition = Partition(module.graph)
        if self._report:
            _describe(self._report, partition)
        return _compiled(module, partition)

    def backward(self, module: fx.GraphModule, examples: Any) -> Any:
        return _compiled(module, Partition(module.graph))


def _compiled(module: fx.GraphModule, partition: Partition) -> Any:
    graph, copies = fx.Graph(), dict[fx.Node, Any]()

    def copied(node: fx.Node) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for step in partition.steps():
        if isinstance(step, Region):
            call = graph.call_function(
                step.compiled(), tuple(map(copied, (*step.inputs, *step.numbers)))
            )
            for index, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
        else:
            copied(step)
    return make_boxed_func(fx.GraphModule(module, graph).forward)


def compile_module(module: fx.GraphModule, examples: Any, report: Report | None = None) -> Any:
    compiler = _Compiler(report)
    backend: Callable[..., Any] = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        decompositions=decompositions.table(for_backend=True),
        partition_fn=compiler.split,
    )
    with decompositions.in_backend():
        return backend(module, examples)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles and calls `model`, and says what its passes fused."""
    report = Report()
    torch.compile(model, backend=lambda module, examples: compile_module(module, examples, report))(
        *args, **kwargs
    )
    return report
