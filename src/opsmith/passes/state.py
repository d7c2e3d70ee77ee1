"""Lets a plan's results replace the arrays that it keeps from call to call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.indexed import Scatter, ScatterAlong
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.coalesce import moved
from opsmith.passes.kernels import Standalone
from opsmith.passes.memory import buffers
from opsmith.passes.plan import Plan, Step, copy_step


def _touched(layouts: Sequence[Layout], symbols: set[Symbol]) -> set[Symbol]:
    return set().union(*map(buffers, layouts)) & symbols


def _may_fail(step: Step) -> bool:
    if isinstance(step.kernel, Standalone):
        return step.kernel.op.failure is not None
    return any(graph.checks for graph in step.kernel.graphs)


def _needless_copies(
    plan: Plan, steps: Sequence[Step], first: int, old: Layout, new: Layout
) -> dict[Symbol, Step]:
    """The buffers on the way from `old` to `new`, each with the step that starts it as a copy of
    the one before. There are none unless each such step is from `first` on, and is the last to use
    its source."""
    (goal,), (to,) = buffers(old), buffers(new)
    found: dict[Symbol, Step] = {}
    while to is not goal:
        index = next((k for k, step in enumerate(steps) if _touched(step.writes, {to})), -1)
        if index < first or (copy := steps[index]).label != "start":
            return {}
        read, source = copy.reads[0], sizes.lone_atom(copy.reads[0].address)
        if not isinstance(source, Symbol) or not (source is goal or source in plan.temporaries):
            return {}
        is_whole = read == replace(copy.writes[0], address=read.address) and read.bytes == old.bytes
        if not is_whole or any(_touched(x.reads + x.writes, {source}) for x in steps[index + 1 :]):
            return {}
        found[to], to = copy, source
    return found


def _rehearsal(step: Step, nowhere: Dim) -> Step:
    """A scatter that fails just when `step` would, and only copies each index to one place."""
    assert isinstance(step.kernel, Standalone)
    op, indices = step.kernel.op, step.reads[0]
    assert isinstance(op, Scatter | ScatterAlong)
    shape = tuple(1 if s == 0 else n for n, s in zip(step.shape, indices.strides, strict=True))
    indices = replace(indices, shape=shape)
    return replace(
        step,
        label="check",
        kernel=Standalone(replace(op, axis=0, combine=None), (indices.dtype,) * 3),
        shape=shape,
        reads=(indices, indices),
        writes=(Layout(nowhere, shape, (0,) * len(shape), indices.dtype),),
        parameters=(step.parameters[0], 0),
    )


def _failures_first(plan: Plan, steps: list[Step], kept: set[Symbol]) -> list[Step]:
    """Each step that may fail comes before the first write to `kept`, unless it needs one."""
    plan.temporaries[nowhere := Symbol("nowhere")] = 8
    memory = kept.union(plan.temporaries, *map(buffers, plan.outputs))
    rehearsed, all_steps = set(), []
    for step in steps:
        if _may_fail(step) and _touched(step.writes, kept):
            trial = _rehearsal(step, nowhere.size)
            all_steps += [trial] * ((key := (trial.reads, trial.parameters)) not in rehearsed)
            rehearsed.add(key)
        all_steps.append(step)
    # A bit for each step: those that must come before it, and itself.
    users, writers = dict.fromkeys(memory, 0), dict.fromkeys(memory, 0)
    changes = early = 0
    for index, step in enumerate(all_steps):
        read, written = _touched(step.reads, memory), _touched(step.writes, memory)
        needs = 1 << index
        for earlier in (*map(writers.__getitem__, read), *map(users.__getitem__, written)):
            needs |= earlier
        for symbol in read | written:
            users[symbol] |= needs
        writers.update(dict.fromkeys(written, needs))
        changes |= bool(written & kept) << index
        if _may_fail(step) and not needs & changes:
            early |= needs
    return [all_steps[k] for k in sorted(range(len(all_steps)), key=lambda k: not early >> k & 1)]


def keep_state(
    plan: Plan, writes: Sequence[tuple[Layout, Layout]], homes: Mapping[Symbol, Dim]
) -> tuple[Plan, list[int]]:
    """Each of `writes` is a kept array, and where the steps put its new value. Both are in C order,
    with a symbol for an address. `homes` says what the symbols of kept arrays stand for.

    An update of a part happens in place. Any other value is copied when all else has run, and
    this also says which those are.
    """
    plan = replace(plan, temporaries=dict(plan.temporaries))
    # Any branch or loop may fail, and no step moves past one, so nothing is kept before the last.
    start = max((k + 1 for k, step in enumerate(plan.steps) if step.is_control), default=0)
    steps, commits, known, kept = plan.steps, dict[int, Step](), dict(homes), set[Symbol]()
    for k, (old, new) in enumerate(writes):
        (symbol,) = buffers(new)
        if copies := _needless_copies(plan, steps, start, old, new):
            dropped = set(map(id, copies.values()))
            # Under one name, so that the order of the steps that use it is seen.
            steps = [step for step in steps if id(step) not in dropped]
            steps = moved(steps, dict.fromkeys(copies, symbol.size)) if len(copies) > 1 else steps
            known[symbol] = sizes.substitute(old.address, homes)
            kept.add(symbol)
            for own in copies:
                plan.temporaries.pop(own, None)
        else:
            plan.temporaries[symbol] = new.bytes
            commits[k] = copy_step("keep", new, old)
    steps = [*steps[:start], *_failures_first(plan, steps[start:], kept), *commits.values()]
    return replace(plan, steps=moved(steps, known)), list(commits)
