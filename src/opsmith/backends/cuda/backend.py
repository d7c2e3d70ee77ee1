"""The back end for CUDA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from opsmith.backends.cpu.backend import load_units
from opsmith.backends.cuda import linker, matmul_source, units
from opsmith.backends.cuda.devices import Device
from opsmith.backends.cuda.host_values import host_nodes
from opsmith.backends.cuda.schedules import entry_name
from opsmith.backends.cuda.units import DeviceUnit
from opsmith.backends.cuda.user_code import for_nvcc
from opsmith.backends.protocol import Compiled, Program, StepCode
from opsmith.ir.constants import Constant
from opsmith.ir.graph import Graph, Node
from opsmith.ir.sizes import Symbol
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Kernel
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan

_CHEAP = 40  # instructions, which a GPU runs in the time that it stores a float and loads it again


def _outside_epilogues(graph: Graph, on_host: Sequence[bool]) -> set[Node]:
    """What Triton cannot do, unless the host does it."""
    early = {node for node in host_nodes(graph, on_host) if not node.shape}
    unfit = {node for node in graph.nodes() if not matmul_source.can_write(node)}
    return (unfit | {check.failed for check in graph.checks}) - early


@dataclass(frozen=True)
class Cuda:
    on_host: tuple[bool, ...]  # for each input, whether it is a number that stays there
    tf32: bool = False
    device: Device | None = None  # only `link` needs it

    @property
    def policy(self) -> Policy:
        return Policy(True, _outside_epilogues, _CHEAP, on_host=self.on_host)

    def code(self, plan: Plan) -> list[StepCode]:
        numbers = (x for x, flag in zip(plan.inputs, self.on_host, strict=True) if flag)
        made = self._units(plan, set().union(*map(buffers, numbers)))
        return [StepCode([unit], unit.checks) for unit in made]

    def _units(self, plan: Plan, on_host: set[Symbol]) -> Iterator[DeviceUnit]:
        """`on_host` has the addresses that are in the host's memory."""
        on_host = on_host | plan.held_sizes.keys()
        for step in plan.steps:
            flags = [bool(on_host & buffers(x)) for x in step.reads]
            if step.nested:
                for own in step.nested.plans:
                    yield from self._units(own, set(compress(step.nested.ports, flags)))
            elif not step.is_control:
                yield units.for_step(step, flags, self.tf32)

    def elementwise_code(self, kernel: Kernel) -> StepCode:
        unit = units.for_kernel(kernel, self.on_host)
        return StepCode([unit], unit.checks)

    def source(self, items: Sequence[DeviceUnit], /) -> str:
        """Several kernels each get a namespace. Triton's come as comments."""
        if len(items) == 1 and not items[0].triton:
            return for_nvcc(items[0].source())
        lines = []
        for index, unit in enumerate(items):
            if unit.triton:
                lines += [f"// {line}".rstrip() for line in unit.source().splitlines()]
                continue
            names = dict.fromkeys(("opsmith", *map(entry_name, unit.shipped())))
            lines += [f"#define {name} {name}{index}" for name in names]
            lines += [for_nvcc(unit.source()), *(f"#undef {name}" for name in names)]
        return "\n".join([*lines, ""])

    def link(self, name: str, program: Program) -> Compiled:
        assert self.device
        scalars = [x for x in program.table if isinstance(x, Kernel)]  # which the host runs
        loaded = iter(load_units(scalars))
        addresses = [
            self.device.address_of(x)
            if isinstance(x, Constant)
            else next(loaded)
            if isinstance(x, Kernel)
            else linker.address_of(x)
            for x in program.table
        ]
        return linker.DeviceProgram.of_program(name, program, addresses, program.table)
