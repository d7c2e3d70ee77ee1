"""Code that was written for another compiler, and keeps that one's rules for numbers.

In a dialect every number has a dtype: Python's count as int64, float64 and complex128. Integers
wrap, a cast never fails, and where paths meet a number takes the dtype that holds them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class Dialect(ABC):
    """For one function. `Trace.dialect` is None in plain Python."""

    key: Hashable  # equal for two that trace a function alike
    is_parallel = False  # a `prange` may use threads
    reorders_sums = False  # of a loop

    @abstractmethod
    def constants(self, name: str, *operands: Any) -> Sequence[Any]:
        """The operands of one of Python's operators. They are traced if Python would compute
        something else with them."""

    @abstractmethod
    def operated(self, name: str, operands: Sequence[Any]) -> Any:
        """One of Python's operators, on traced values."""

    @abstractmethod
    def written(self, name: str, out: Any, operands: Sequence[Any]) -> Any:
        """A ufunc with an `out`, as `+=` is. NotImplemented leaves it to NumPy's rules."""

    @abstractmethod
    def called(self, name: str, args: Sequence[Any], run: Callable[[Sequence[Any]], Any]) -> Any:
        """NumPy's function or method of this name, which `run` calls."""

    @abstractmethod
    def drawn(self, generator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A method of a generator of random numbers. NotImplemented leaves it to that."""

    @abstractmethod
    def enter(self, function: Any) -> None:
        """Before a Python function is traced. It may refuse that."""

    @abstractmethod
    def assigned(self, function: str, name: str, value: Any) -> Any:
        """What a variable of this function gets."""
