"""A helper is inlined until its copies add up to much code. Later calls share one subroutine, so
the time to compile follows the length of the source, and not the number of ways through it.

A subroutine is traced apart from its caller. Its parameters and its result are phis, and it may
use nothing else of the caller's. Where that fails, the call is inlined after all.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from opsmith.errors import OpsmithError
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging.joins import assign, checkpoint, region
from opsmith.frontend.staging.phis import Phi, parameter_for
from opsmith.frontend.staging.recorder import in_cpp
from opsmith.frontend.tracing.memory import serials
from opsmith.frontend.tracing.value import Value, tuple_like
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.leaves import SizeValue
from opsmith.ir.procedure import (
    Block,
    Draft,
    Loop,
    Subroutine,
    SubroutineCall,
    flattened,
    targets_of,
    walk,
)
from opsmith.ir.verify import free_in

_MOST_INLINED = 1000  # statements of one helper, in all of its copies
_SHORTEST = 50  # statements, below which a call would be as long as a copy
_MOST_VARIANTS = 2  # of one helper with its integers and sizes compiled in


class _Unshareable(Exception):
    pass


@dataclass
class _Passed:
    """Arguments or a result, as phis for what varies, and a key for the rest."""

    fixes_sizes: bool = True
    phis: dict[str, Phi] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    key: list[Hashable] = field(default_factory=list)

    def through(self, x: Any) -> Any:
        """What the other side sees of it."""
        if isinstance(x, tuple):
            self.key.append((type(x), len(x)))
            return tuple_like(x)(list(map(self.through, x)))
        if (fixed := self._fixed(x)) is not None:
            self.key.append(fixed)
            return x
        is_number = type(x) in (int, float) or (type(x) is Value and not x.ndim)
        if not (is_number or isinstance(x, Container) or (type(x) is Value and x.place)):
            raise _Unshareable
        name = str(len(self.phis))
        self.phis[name], kind = parameter_for(x, self.fixes_sizes)
        self.values[name] = x
        self.key.append(kind)
        return self.phis[name].value

    def _fixed(self, x: Any) -> Hashable:
        trace = current()
        if x is None or type(x) in (bool, str) or (type(x) is int and self.fixes_sizes):
            return repr(x)
        if type(x) is Value:
            op = None if x.place else x.node.op
            is_size = isinstance(op, SizeValue) and not trace.staged().shapes.is_running(op.dim)
            return (op, x.weak, x.type) if is_size and self.fixes_sizes else None
        return (id(x),) if type(x) not in (int, float) and trace.reads.path_of(x) else None


@dataclass
class Shared:
    """One trace of a helper."""

    subroutine: Subroutine
    definition: Loop[Node]
    parameters: dict[str, Phi]
    result: Any

    def call(self, arguments: dict[str, Any]) -> Any:
        recorder, subroutine = current().staged(), self.subroutine
        assign(recorder.add([]), self.parameters, arguments)
        recorder.add(SubroutineCall(in_cpp, "call", user_location(), [], [], subroutine=subroutine))
        recorder.written()
        result = (copy := _Passed()).through(self.result)  # the next call overwrites its own
        assign(recorder.add([]), copy.phis, copy.values)
        return result


def _is_closed(block: Block, given: set[Any]) -> bool:
    """Whether it uses only these, and what every part of the procedure may."""
    recorder = current().staged()
    start = walk(flattened(recorder.start))
    given |= {x for item in start for x in (item, *targets_of(item))}
    for other in (x.subroutine for x in recorder.shared.values() if x):
        given |= {other, *other.shared}
    return all(x in given or recorder.is_operand(x) for x in free_in(block))


def _traced(passed: _Passed, run: Callable[[], Any]) -> Shared:
    trace, recorder = current(), current().staged()
    oldest, demoted, result, results = next(serials), len(recorder.demoted), _Passed(), []
    body: Draft = []

    def whole() -> None:
        results.append(result.through(run()))
        assign(recorder.add([]), result.phis, result.values)

    with recorder.attempt(), recorder.apart(), recorder.looping():
        region(body, whole)
    block, parameters = flattened(body), [x for phi in passed.phis.values() for x in phi.targets()]
    is_pure = not trace.stores.contents and all(
        memory.serial > oldest for memory in recorder.demoted[demoted:]
    )
    if not (results and is_pure and _is_closed(block, set(parameters))):
        raise _Unshareable
    outputs = (x for phi in result.phis.values() for x in phi.targets())
    subroutine = Subroutine(None, [*parameters, *outputs])
    loop = Loop(block, user_location(), sizes.Symbol("i", 0, 1), 0, subroutine=subroutine)
    return Shared(subroutine, loop, passed.phis, results[0])


def _may_share(function: FunctionType) -> bool:
    """Threads cannot share its parameters, and nothing that it reads may have changed."""
    trace, recorder = current(), current().staged()
    copies, length = recorder.inlined.get(function.__code__, (0, 0))
    if copies < _MOST_INLINED or length < _SHORTEST or not recorder.lessons:
        return False
    stores = trace.stores
    is_usual = not (stores.contents or stores.twins or stores.settings or trace.python.managers)
    is_apart = trace.records_statements and not (recorder.is_threaded or trace.handlers())
    is_callers = trace.reads.path_of(function) and not recorder.entered.get(function)
    return bool(is_usual and is_apart and is_callers)


def _shared_call(
    function: FunctionType, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    trace, recorder = current(), current().staged()
    variants = sum(key[0] is function for key in recorder.shared)
    with recorder.inside([]):
        passed = _Passed(fixes_sizes=variants < _MOST_VARIANTS)
        own, named = passed.through((tuple(args), tuple(kwargs.values())))
    rules = trace.dialect and trace.dialect.key, trace.strict, trace.promotion
    if (key := (function, rules, tuple(kwargs), *passed.key)) not in recorder.shared:
        recorder.shared[key] = None  # if this fails, no later call tries again
        keywords = dict(zip(kwargs, named, strict=True))
        recorder.shared[key] = _traced(passed, partial(run, *own, **keywords))
    if not (shared := recorder.shared[key]):
        raise _Unshareable
    return shared.call(passed.values)


def call(function: FunctionType, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`run` traces its body."""
    recorder, code = current().staged(), function.__code__
    if _may_share(function):
        rewind = checkpoint()
        try:
            return _shared_call(function, run, args, kwargs)
        except (_Unshareable, OpsmithError):
            rewind()
    before = recorder.count
    result = run(*args, **kwargs)
    length = recorder.count - before
    recorder.inlined[code] = recorder.inlined.get(code, (0, 0))[0] + length, length
    return result


def definitions(block: Block) -> Block:
    """Of the subroutines that it reaches, each after those that it calls."""
    known = (x.definition for x in current().staged().shared.values() if x)
    unseen, found = {x.subroutine: x for x in known}, Block()

    def visit(own: Block) -> None:
        for item in walk(own):
            if isinstance(item, SubroutineCall) and (loop := unseen.pop(item.subroutine, None)):
                visit(loop.body)
                found.append(loop)

    visit(block)
    return found
