"""What other frameworks add. frameworks/__init__.py fills these, and each entry loads when it is
first needed, so that no framework does before one of its tensors arrives."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, Generic, Protocol, TypeVar

from opsmith.errors import error_like

T = TypeVar("T")
TENSOR_FRAMEWORKS = ("torch", "paddle")
_ARRAY_TYPES = {
    **{("torch", "Tensor"): "torch", ("paddle", "Tensor"): "paddle", ("cupy", "ndarray"): "cupy"},
    **{("jaxlib", "ArrayImpl"): "jax", ("jax", "Tracer"): "jax"},
}


@contextmanager
def importing(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise error_like(ImportError, f"this needs {name}: install opsmith[{name}]") from None


class Registry(Generic[T]):
    """An entry for each framework, by its name."""

    def __init__(self) -> None:
        self._loaders: dict[str, Callable[[], T]] = {}

    def loads(self, name: str) -> Callable[[Callable[[], T]], None]:
        def add(loader: Callable[[], T]) -> None:
            self._loaders[name] = cache(importing(name)(loader))

        return add

    def __getitem__(self, name: str) -> T:
        return self._loaders[name]()


class Arrays(Protocol):
    """How operators run on a framework's arrays."""

    def run(
        self,
        engine: Any,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        """If it `may_decline`, it gives NotImplemented for a call that outgrows the engine."""

    def rules_for(self, tensors: Sequence[Any]) -> Any:
        """The promotion of a call that is made now."""

    def to_array(self, tensor: Any) -> Any: ...


class Methods(Protocol):
    """A framework's functions and methods, on traced values."""

    def call(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Any = None
    ) -> Any: ...

    def member(self, x: Any, name: str) -> Any:
        """None for one that it lacks."""


class Snapshots(Protocol):
    """How a framework's tensor is compiled in."""

    def copy(self, tensor: Any) -> Any: ...

    def elements(self, tensor: Any) -> Any:
        """As NumPy's array."""

    def description(self, tensor: Any) -> Any:
        """What counts besides those."""

    def version(self, tensor: Any) -> Any:
        """It changes with each write."""

    def is_watched(self, things: Sequence[Any]) -> bool:
        """Whether the framework is tracing a call, and so could not mix a real tensor in."""


class PlainSnapshots:
    """For arrays that have nothing but their elements."""

    def __init__(self, name: str, copy: Callable[[Any], Any]) -> None:
        self._name, self._copy = name, copy

    def copy(self, tensor: Any) -> Any:
        return self._copy(tensor)

    def elements(self, tensor: Any) -> Any:
        return ADAPTERS[self._name].to_array(tensor)

    def description(self, tensor: Any) -> Any:
        return None

    version = description

    def is_watched(self, things: Sequence[Any]) -> bool:
        return False


ADAPTERS = Registry[Arrays]()
METHODS = Registry[Methods]()
AUTOCASTS = Registry[Callable[[str, Sequence[Any]], Sequence[Any]]]()  # of a function's operands
TRACERS = Registry[Callable[..., Any]]()  # of a body that is written in the framework
SINGLE_CALLS = Registry[Callable[..., Any]]()  # of its functions, which it traces for any body
BORROWED = Registry[Callable[[str], dict[str, Any]]]()  # the overloads of its operator of a name
REPLAYS = Registry[Any]()  # as tracing/replay.py says
SNAPSHOTS = Registry[Snapshots]()
WATCHERS = Registry[Callable[[Any], AbstractContextManager[Any]]]()  # of its own operators
LAZY_CALLS = Registry[Callable[..., Any]]()
# By a tensor's class, what runs a call as one step of autograd, or gives NotImplemented.
TRACKERS: dict[type, Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]] = {}


@cache
def _framework_of(kind: Any) -> str | None:
    homes = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return next((name for home, name in _ARRAY_TYPES.items() if home in homes), None)


def framework_of(thing: Any) -> str | None:
    """The framework whose tensor it is, if that is not NumPy."""
    return _framework_of(type(thing))  # type: ignore[arg-type]


def is_on_gpu(array: Any) -> bool:
    name = framework_of(array)
    adapter: Any = name in TENSOR_FRAMEWORKS and ADAPTERS[name]
    return bool(adapter.is_on_gpu(array)) if adapter else name == "cupy"


def is_installed(name: str) -> bool:
    return find_spec(name) is not None


def is_loaded(name: str) -> bool:
    """One that another thread is still importing is not."""
    return name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)


def is_lazy(thing: Any) -> bool:
    return type(thing).__module__.startswith("dask.array")
