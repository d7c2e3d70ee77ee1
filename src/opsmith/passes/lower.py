"""From a traced Graph to the steps that a back end writes code for."""

from collections.abc import Callable, Sequence
from functools import partial

from opsmith import settings
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Marker, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.orders import Order, is_c_order, picked
from opsmith.ir.verify import verify
from opsmith.passes.chains import chain_layers
from opsmith.passes.coalesce import coalesce
from opsmith.passes.contract import contract
from opsmith.passes.control import plan_control, with_fixed_memory
from opsmith.passes.for_gpu import delay_concats, relax_erfs, round_factors
from opsmith.passes.fuse import Policy, fuse
from opsmith.passes.group import group_products
from opsmith.passes.kernels import Access, Kernel
from opsmith.passes.narrow import narrow_weights
from opsmith.passes.pack import fix_weights, pack_constants
from opsmith.passes.pairs import pair_products
from opsmith.passes.plan import Plan, argument_layouts, make_plan
from opsmith.passes.precision import narrow_products
from opsmith.passes.ranges import use_ranges
from opsmith.passes.regions import control_nodes, eliminate_dead_code, round_operands
from opsmith.passes.results import cast_results
from opsmith.passes.sink import sink_views, slice_products, slice_sorts
from opsmith.passes.transposes import sink_transposes

always_verifies = False  # the tests set this


def lower(
    graph: Graph,
    outs: Sequence[DType],
    policy: Policy,
    arrays: Sequence[Layout] | None = None,
    orders: Sequence[Order] = (),
) -> Plan:
    """`outs` are the dtypes that the first results are stored in. `arrays` are the layouts of the
    inputs and then of the outputs, and `orders` those that they lie in, if these are known."""
    if controls := control_nodes(graph):
        controls = control_nodes(graph := _after(eliminate_dead_code, graph))
    if not controls:
        return _lowered(graph, arrays, policy, outs, orders)
    plan, _ = coalesce(_lowered(graph, arrays, policy, outs, orders))
    return with_fixed_memory(plan) if policy.is_bare else plan


def _lowered(
    graph: Graph,
    arrays: Sequence[Layout] | None,
    policy: Policy,
    outs: Sequence[DType] = (),
    orders: Sequence[Order] = (),
) -> Plan:
    """The planner comes back here for each region."""
    graph = _simplified(graph, outs)
    if not (policy.is_for_gpu or policy.is_bare):
        graph = _after(group_products, graph)
    if policy.pairs:
        graph = _after(pair_products, graph)
    arrays, count = list(arrays or argument_layouts(graph)), len(graph.inputs)
    outputs = arrays[count:]
    # A GPU's launcher orders its loops by the strides.
    sinks = not (policy.is_for_gpu or policy.keeps_kernels)
    of_inputs, of_outputs = (orders[:count], orders[count:]) if sinks else ((), ())
    graph = _after(slice_sorts, graph)
    sunk = partial(sink_transposes, inputs=of_inputs, outputs=of_outputs)
    graph = _after(sunk, _after(fix_weights, graph))
    for k, (layout, order) in enumerate(zip(outputs, of_outputs, strict=False), count):
        arrays[k] = layout.picked(order, picked(layout.shape, order)) if order else layout
    graph = _after(sink_views, _after(slice_products, graph))
    if policy.is_for_gpu:
        graph = _after(delay_concats, graph)
        graph = _after(sink_views, graph)
        graph = _after(round_factors, _after(relax_erfs, graph))
    else:
        graph = _after(narrow_products, graph)
    if policy.is_bare:
        graph = _after(narrow_weights, _after(chain_layers, graph))
    graph = _after(round_operands, graph)
    for_region = partial(_lowered, policy=policy._replace(on_host=()))
    control = partial(plan_control, for_region, policy.is_bare)
    plan = make_plan(graph, fuse(graph, policy), control, arrays, of_inputs)
    plan.outputs = outputs
    plan.orders = {
        k: order
        for k, order in enumerate(orders[count:])
        if not is_c_order(order) and (of_outputs or k not in plan.contiguous)
    }
    for step in plan.steps if verifies() else ():
        for part in step.kernel.graphs:
            verify(part, "make_plan")
    return plan if policy.is_for_gpu or policy.is_bare else pack_constants(plan)


def lower_elementwise(graph: Graph, outs: Sequence[DType], access: tuple[Access, ...]) -> Kernel:
    """A graph of scalars is one kernel as it stands."""
    return Kernel(_simplified(graph, outs), access)


def _simplified(graph: Graph, outs: Sequence[DType]) -> Graph:
    graph = verify(graph) if verifies() else graph
    graph = _after(_without_markers, graph)
    graph = _after(partial(cast_results, dtypes=outs), graph)
    graph = _after(use_ranges, graph)
    return _after(contract, graph)


def _without_markers(graph: Graph) -> Graph:
    """They only concern gradients, and would make a kernel copy an operand that lies in memory."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        is_marker = isinstance(node.op, Marker) and args[0].shape == node.shape
        return args[0] if is_marker else node.with_args(args)

    return graph.rewrite(rule)


def verifies() -> bool:
    return always_verifies or settings.debug()


def _after(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    graph = rewrite(graph)
    return verify(graph, getattr(rewrite, "func", rewrite).__name__) if verifies() else graph
