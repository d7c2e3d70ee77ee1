"""A Python integer that a loop carries is checked against 2**62 at each change, which keeps the
loop from using vectors. One that only counts cannot get from there to 2**63, so one check after the
loop will do.
"""

from opsmith.errors import WidthError
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Block, Fail, If, Jump, Loop, Move, Return, Statement, walk

_LONGEST_STEP = 256  # a loop has at most 2**48 trips


def _counted(item: Statement, carried: set[Node]) -> Node | None:
    """The variable, if this checks `abs(variable + step)`."""
    match item:
        case Fail(Node(args=(_, Node(args=(Node(op, (count, step)),)))), WidthError()):
            is_small = step.number is not None and abs(step.number) <= _LONGEST_STEP
            return (
                count if op.name in ("add", "subtract") and is_small and count in carried else None
            )
    return None


def with_counts_checked_after(loop: Loop[Node]) -> Block:
    """The loop, which must be an innermost one, and then those checks."""
    items, after = set(walk(loop.body)), Block()
    if any(isinstance(x, Return) or (isinstance(x, Jump) and x.label not in items) for x in items):
        return [loop]
    carried = {to for x in loop.body[-1:] if isinstance(x, Move) for to, _ in x.scalars}

    def without(block: Block) -> Block:
        kept = Block()
        for item in block:
            if isinstance(item, If):
                kept.append(If(item.condition, without(item.yes), without(item.no)))
            elif count := _counted(item, carried):
                assert isinstance(item, Fail) and isinstance(item.condition, Node)
                test = item.condition
                size = test.args[1].with_args((count,))
                after.extend((size, failed := test.with_args((test.args[0], size))))
                after.append(Fail(failed, item.error))
            else:
                kept.append(item)
        return kept

    body = without(loop.body)
    return [loop.around(body), *after] if after else [loop]
