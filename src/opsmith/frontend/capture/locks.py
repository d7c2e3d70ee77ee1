"""Locks. A graph reads all that it captures as a call starts, and its arrays as the kernels run.
So a call holds, from start to end, each lock that its body takes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from opsmith.frontend.capture.state import BodyTrace, current
from opsmith.frontend.tracing.trace import refusal

_thread = threading.local()


@contextmanager
def holding(locks: Sequence[Any]) -> Iterator[None]:
    """It never waits for one while it has another, since the body may not have nested them."""
    held = vars(_thread).setdefault("held", set())
    wanted = [x for x in locks if x not in held]
    with ExitStack() as stack:
        count = 0
        while count < len(wanted):
            if (lock := wanted[count]).acquire(blocking=not count):
                stack.callback(lock.release)
                count += 1
            else:
                stack.close()
                wanted.insert(0, wanted.pop(count))
                count = 0
        held.update(wanted)
        stack.callback(held.difference_update, wanted)
        yield


class Locks:
    """Those that one path through a body has taken."""

    def __init__(self, trace: BodyTrace) -> None:
        self._trace = trace
        self._taken: list[tuple[Any, ExitStack]] = []
        self.were_taken = False  # on any path

    def acquire(self, lock: Any) -> None:
        trace, captures = self._trace, self._trace.captures
        self._taken.append((lock, stack := ExitStack()))
        self.were_taken = True
        if trace.differentiating or not trace.reads.path_of(lock):
            return
        if captures.operands is None:  # all that it reads is copied now, and compiled in
            stack.enter_context(holding([lock]))
        elif lock not in captures.locks:
            trace.reads.outgrow("a lock")
            captures.locks.append(lock)

    def release(self, lock: Any) -> None:
        if not (own := [x for x in self._taken if x[0] is lock]):
            raise refusal("a body can only release a lock that it has taken")
        self._taken.remove(own[-1])
        own[-1][1].close()

    def refuse_held(self) -> None:
        if self._taken:
            raise refusal("the body takes a lock, and must release it")

    def release_all(self) -> None:
        while self._taken:
            self._taken.pop()[1].close()


def method(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    trace, name, (lock, *rest) = current(), function.__name__, args
    if trace.captures.policy.fetches_arguments:
        raise refusal(
            "a jit function reads numbers once, as it starts. Take the lock round its call"
        )
    trace.effects.touch(lock)
    if name == "__exit__" or (name == "release" and not (rest or kwargs)):
        return trace.stores.locks.release(lock)
    if name not in ("acquire", "__enter__") or rest or kwargs:
        raise refusal("a body runs once, so it can only wait for a lock, and release it")
    trace.stores.locks.acquire(lock)
    return True
