"""From a traced Graph to the steps that a back end writes code for."""

from collections.abc import Callable, Sequence
from functools import partial

from opsmith import settings
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph
from opsmith.ir.layouts import Layout
from opsmith.ir.verify import verify
from opsmith.passes.channels import keep_channels_last
from opsmith.passes.coalesce import coalesce
from opsmith.passes.contract import contract
from opsmith.passes.control import plan_control, with_fixed_memory
from opsmith.passes.for_gpu import delay_concats, relax_erfs, round_factors
from opsmith.passes.fuse import Policy, fuse
from opsmith.passes.group import group_products
from opsmith.passes.kernels import Access, Kernel
from opsmith.passes.narrow import narrow_weights
from opsmith.passes.pack import fix_weights, pack_constants
from opsmith.passes.plan import Plan, make_plan
from opsmith.passes.ranges import use_ranges
from opsmith.passes.regions import control_nodes, eliminate_dead_code, round_operands
from opsmith.passes.results import cast_results
from opsmith.passes.sink import sink_views, slice_products

always_verifies = False  # the tests set this


def lower(
    graph: Graph, outs: Sequence[DType], policy: Policy, arrays: Sequence[Layout] | None = None
) -> Plan:
    """`outs` are the dtypes that the first results are stored in. `make_plan` takes `arrays`."""
    if controls := control_nodes(graph):
        controls = control_nodes(graph := _after(eliminate_dead_code, graph))
    if not controls:
        return _lowered(graph, arrays, policy, outs)
    plan, _ = coalesce(_lowered(graph, arrays, policy, outs))
    return with_fixed_memory(plan) if policy.is_bare else plan


def _lowered(
    graph: Graph, arrays: Sequence[Layout] | None, policy: Policy, outs: Sequence[DType] = ()
) -> Plan:
    """The planner comes back here for each region."""
    graph = _simplified(graph, outs)
    if not (policy.is_for_gpu or policy.is_bare):
        graph = _after(group_products, graph)
    graph = _after(keep_channels_last, _after(fix_weights, graph))
    graph = _after(sink_views, _after(slice_products, graph))
    if policy.is_for_gpu:
        graph = _after(delay_concats, graph)
        graph = _after(sink_views, graph)
        graph = _after(round_factors, _after(relax_erfs, graph))
    if policy.is_bare:
        graph = _after(narrow_weights, graph)
    graph = _after(round_operands, graph)
    for_region = partial(_lowered, policy=policy._replace(on_host=()))
    control = partial(plan_control, for_region, policy.is_bare)
    plan = make_plan(graph, fuse(graph, policy), control, arrays)
    for step in plan.steps if verifies() else ():
        for part in step.kernel.graphs:
            verify(part, "make_plan")
    return plan if policy.is_for_gpu or policy.is_bare else pack_constants(plan)


def lower_elementwise(graph: Graph, outs: Sequence[DType], access: tuple[Access, ...]) -> Kernel:
    """A graph of scalars is one kernel as it stands."""
    return Kernel(_simplified(graph, outs), access)


def _simplified(graph: Graph, outs: Sequence[DType]) -> Graph:
    graph = verify(graph) if verifies() else graph
    graph = _after(partial(cast_results, dtypes=outs), graph)
    graph = _after(use_ranges, graph)
    return _after(contract, graph)


def verifies() -> bool:
    return always_verifies or settings.debug()


def _after(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    graph = rewrite(graph)
    return verify(graph, getattr(rewrite, "func", rewrite).__name__) if verifies() else graph
