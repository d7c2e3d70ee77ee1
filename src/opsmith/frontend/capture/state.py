"""A trace as capture and staging see it. Operations on arrays need only its base class."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from opsmith.frontend.tracing import trace

if TYPE_CHECKING:
    from opsmith.frontend.capture.calls import Budget
    from opsmith.frontend.capture.effects import Effects
    from opsmith.frontend.capture.reads import Reads
    from opsmith.frontend.capture.stores import Stores
    from opsmith.frontend.staging.recorder import Recorder


class BodyTrace(trace.Trace):
    """One that can run the user's code, once `body.prepare` has set the first four of these."""

    reads: "Reads"
    effects: "Effects"
    stores: "Stores"
    budget: "Budget"
    recorder: "Recorder | None"

    if TYPE_CHECKING:

        @property
        def procedure(self) -> Recorder | None: ...
        def staged(self) -> Recorder: ...


current = cast(Callable[[], BodyTrace], trace.current)  # every active trace is one
