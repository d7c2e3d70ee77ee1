"""The back end of a microcontroller. native/runtime/bare_steps.h runs its steps."""

from opsmith.backends.cpu.backend import Cpu, code_of
from opsmith.backends.cpu.one_lane import OneLane
from opsmith.backends.cpu.units import Dot
from opsmith.backends.protocol import StepCode
from opsmith.errors import InvalidValueError
from opsmith.ir.indexed import Sort
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Kernel, Product, Standalone
from opsmith.passes.lines import Chain
from opsmith.passes.plan import Plan, Step


def _code_of(step: Step) -> StepCode:
    kernel = step.kernel
    if isinstance(kernel, Standalone):
        if isinstance(kernel.op, Chain):
            return StepCode([kernel.op])
        if kernel.step_kind not in ("take", "routine") or isinstance(kernel.op, Sort):
            place = "".join(f"{line}: " for line in step.lines[:1])
            raise InvalidValueError(f"{place}{kernel.op.name} is not built for a microcontroller")
        return code_of(step)
    checks = [check for part in kernel.graphs for check in part.checks]
    if isinstance(kernel, Product):
        a, b = (layout.dtype for layout in step.reads[:2])
        return StepCode([OneLane(kernel.epilogue), Dot(a, b, kernel.acc)], checks)
    return StepCode([OneLane(kernel)], checks)


class Bare(Cpu):
    policy = Policy(is_bare=True)

    def code(self, plan: Plan) -> list[StepCode]:
        return list(map(_code_of, plan.kernel_steps()))

    def elementwise_code(self, kernel: Kernel) -> StepCode:
        return StepCode([OneLane(kernel)], kernel.graph.checks)


BARE = Bare()
