"""Numba's random numbers. Each thread has generators of its own, apart from NumPy's and Python's,
which only a `seed` in compiled code sets. Most of `np.random` gives a `RandomState`'s numbers."""

import random
import threading
from typing import Any

import numpy as np

from opsmith.frontend.capture import draws, outside, sampling, streams, table
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.trials import Trial
from opsmith.frontend.tracing.trace import refusal
from opsmith.numba import distributions

_thread = threading.local()
_UNLIKE = frozenset("vonmises noncentral_chisquare noncentral_f dirichlet".split())
_OF_PYTHON = frozenset(("seed", "random", "uniform"))


def _generator(library: str) -> Any:
    if library not in vars(_thread):
        setattr(_thread, library, np.random.RandomState())
    return getattr(_thread, library)


def _own(library: str) -> Any:
    def made() -> Any:
        trial = Trial(np.random.RandomState(0), False, False)
        return draws.noted(outside.later(_generator, (library,), {}, trial))

    return streams.once(library, made)


def drawn(generator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """NotImplemented for a generator that was passed in, which gives its own numbers."""
    is_pythons = generator is random.random.__self__  # type: ignore[attr-defined]
    if not (is_pythons or generator is np.random.random.__self__):  # type: ignore[attr-defined]
        return NotImplemented
    problem = f"opsmith.numba does not have Numba's numbers for this call of `{name}`"
    if (
        not current().records_statements
        or (is_pythons and name not in _OF_PYTHON)
        or name in _UNLIKE
    ):
        raise refusal(f"{problem}; pass a `np.random.Generator` in, and draw from that")
    own = _own("random" if is_pythons else "numpy")
    if not hasattr(distributions.Gammas, name):
        return draws.method(getattr(np.random.RandomState, name), (own, *args), kwargs)
    if (
        found := sampling.drawn_by(distributions.Gammas, own, name, args, kwargs)
    ) is NotImplemented:
        raise refusal(f"{problem}; give it numbers, outside any `try`")
    return found


table.all_traced_as_written(distributions)
