"""Numba's count of threads. `OPSMITH_NUM_THREADS` sets the real one, on which no result depends."""

import threading

from opsmith import settings
from opsmith.errors import InvalidValueError
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.trace import is_tracing

_thread = threading.local()


def _count(_: None) -> int:
    return getattr(_thread, "count", None) or settings.num_threads()


def get_num_threads() -> int:
    """The count that code may split its work by."""
    if not is_tracing():
        return _count(None)
    return current().reads.fixed(Path.root(None, "the count of threads").apply(_count))  # type: ignore[no-any-return]


def set_num_threads(count: int) -> None:
    """Sets what `get_num_threads` gives."""
    if not 1 <= count <= settings.num_threads():
        raise InvalidValueError(f"the count of threads must be from 1 to {settings.num_threads()}")
    _thread.count = count
