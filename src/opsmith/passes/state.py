"""Lets a plan's results replace the arrays that it keeps from call to call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.indexed import Scatter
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


def _needless_copy(steps: Sequence[Step], old: Layout, new: Layout) -> Step | None:
    """The step that starts `new` as a copy of `old`, if nothing reads `old` after it."""
    (source,), (to,) = buffers(old), buffers(new)
    first = next(k for k, step in enumerate(steps) if _touched(step.writes, {to}))
    copy, read = steps[first], steps[first].reads
    is_whole = copy.label == "start" and read[0] == replace(copy.writes[0], address=old.address)
    return (
        copy
        if is_whole and not any(_touched(s.reads, {source}) for s in steps[first + 1 :])
        else None
    )


def _rehearsal(step: Step, nowhere: Dim) -> Step:
    """A scatter that fails just when `step` would, and only copies each index to one place."""
    assert isinstance(step.kernel, Standalone)
    indices = step.reads[0]
    shape = tuple(1 if s == 0 else n for n, s in zip(step.shape, indices.strides, strict=True))
    indices = replace(indices, shape=shape)
    return replace(
        step,
        label="check",
        kernel=Standalone(Scatter(0), (indices.dtype,) * 3),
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
) -> Plan:
    """Each of `writes` is a kept array, and where the steps put its new value. Both are in C order,
    with a symbol for an address. `homes` says what the symbols of kept arrays stand for.

    An update of a part happens in place. Any other value is copied when all else has run.
    """
    plan = replace(plan, temporaries=dict(plan.temporaries))
    # Any branch or loop may fail, and no step moves past one, so nothing is kept before the last.
    start = max((k + 1 for k, step in enumerate(plan.steps) if step.is_control), default=0)
    head, steps = plan.steps[:start], plan.steps[start:]
    commits, known, kept = [], dict(homes), set[Symbol]()
    for old, new in writes:
        (symbol,) = buffers(new)
        is_started = any(_touched(step.writes, {symbol}) for step in head)
        if not is_started and (copy := _needless_copy(steps, old, new)):
            steps = [step for step in steps if step is not copy]
            known[symbol] = sizes.substitute(old.address, homes)
            kept.add(symbol)
        else:
            plan.temporaries[symbol] = new.bytes
            commits.append(copy_step("keep", new, old))

    return replace(plan, steps=moved([*head, *_failures_first(plan, steps, kept), *commits], known))
