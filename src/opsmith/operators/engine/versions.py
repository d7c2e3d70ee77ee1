"""The loop in which a call finds its version."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from opsmith.frontend.capture.locks import holding
from opsmith.frontend.capture.reads import calling_with
from opsmith.frontend.capture.versions import Captures, History

_UNLOCKED = nullcontext()


def in_version(
    history: History, arguments: tuple[Any, ...], run: Callable[[Captures, list[Any]], Any]
) -> Any:
    """`run` gets the version for this moment, and its operands. It gives NotImplemented, having run
    nothing, if the call outgrows that version. A successor, which fetches more, then takes it."""
    while True:
        version, found = history.find(True, arguments)
        with calling_with(arguments), holding(version.locks) if version.locks else _UNLOCKED:
            operands = version.guards.check(arguments) if version.locks else found
            if operands is not None:
                result = run(version, operands)
                if result is not NotImplemented or not version.is_retired:
                    return result
