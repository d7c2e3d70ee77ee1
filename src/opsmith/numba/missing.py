"""The parts of Numba that are not here. A package may import and apply them, and is refused only
where it would run one."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from opsmith.frontend.capture import table
from opsmith.frontend.tracing.trace import Frozen, refusal

_overloaded: "weakref.WeakSet[Any]" = weakref.WeakSet()
FINDERS: list[Callable[[Any], bool]] = [_overloaded.__contains__]  # of overloaded functions
_REMEDIES = {
    "intrinsic": "write it as an njit function",
    "jitclass": "keep the fields in a named tuple, and pass that to njit functions",
    "objmode": "call NumPy and SciPy directly, and other code outside",
    "stencil": "write the loop, or slices",
}


class Missing(Frozen):
    """Stands for one of Numba's objects, or for what that would have made."""

    def __init__(self, name: str, made: str = "") -> None:
        self._name, self._made = name, made

    def __repr__(self) -> str:
        return f"<missing {self._name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.lstrip("_")[:1].isupper():
            raise AttributeError(name)
        return Missing(self._name if self._made else f"{self._name}.{name}", self._made)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return ()

    def refuse(self, *_: Any) -> NoReturn:
        remedy = _REMEDIES.get(self._name.rpartition(".")[2], "run this code under Numba itself")
        what = f"{self._made} needs {self._name}" if self._made else f"this calls {self._name}"
        raise refusal(f"{what}, which opsmith.numba does not have; {remedy}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """It may be a decorator, or make one."""
        name = self._name.rpartition(".")[2]
        if self._made or not name.startswith(_DECORATORS):
            self.refuse()
        is_applied = len(args) == 1 and hasattr(args[0], "__qualname__")
        return Missing(self._name, args[0].__qualname__) if is_applied else self


_DECORATORS = (
    *("intrinsic", "jitclass", "stencil", "cfunc", "lower_", "overload_", "register"),
    *("type_callable", "box", "unbox", "make_attribute_wrapper"),
)
table.instances(Missing.refuse, Missing)


def overload(function: Any, *_: Any, **__: Any) -> Callable[[Any], Any]:
    """Compiled code is then refused where it calls the function."""
    if hasattr(function, "__code__"):
        _overloaded.add(function)
    return lambda implementation: implementation


def register_jitable(function: Any = None, **_: Any) -> Any:
    """Compiled code may call any Python function here."""
    return function or register_jitable


def literal_unroll(items: Any) -> Any:
    """A loop over any tuple is unrolled here."""
    return items


table.traced_as_written(literal_unroll)


def refuse_overloaded(function: Any) -> None:
    if any(finder(function) for finder in FINDERS):
        raise refusal(
            f"{function.__name__} is compiled by `@overload`, which opsmith.numba does not have; "
            "write it as an njit function, which may test its arguments with `isinstance`"
        )
