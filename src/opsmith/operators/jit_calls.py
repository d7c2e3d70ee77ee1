"""A call of a `jit` function, as its tracers see it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.staging.reads import Getter, Key, Reads
from opsmith.frontend.value import Value
from opsmith.ir.dtypes import DType
from opsmith.operators.declared_types import Signature
from opsmith.operators.tracer import check_inlined

_ARGUMENT = "argument"


@dataclass(frozen=True)
class _Argument:
    place: int

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        return arguments[self.place]


@dataclass(frozen=True)
class Options:
    function: Callable[..., Any]
    name: str
    dtypes: tuple[DType, ...] | None
    static: tuple[str, ...]
    strict: bool
    annotations: Mapping[str, Tensor]
    allow_tf32: bool


@dataclass
class JitCall:
    options: Options
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last arguments
    varying: frozenset[Key] = frozenset()  # captured numbers that have changed before
    names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        count = len(self.arguments) - len(self.keywords)
        signature = inspect.signature(self.options.function)
        with own_errors(self.name):
            signature.bind(*range(count), **dict.fromkeys(self.keywords))
        plain = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        self.names = [*plain, *(f"argument {k}" for k in range(len(plain), count))][:count]
        self.names += self.keywords

    @property
    def name(self) -> str:
        return self.options.name

    def name_of(self, key: Key) -> str:
        return ".".join(map(str, key[1:]))

    def fetch(self, key: Key, get: Getter) -> Any:
        return get(self.arguments)

    def varies(self, key: Key, number: Any) -> bool:
        return key in self.varying or (key[0] is _ARGUMENT and key[1] not in self.options.static)

    def seen(self, reads: Reads) -> tuple[list[Any], dict[str, Any]]:
        """What the body gets, once that is held to the annotations."""
        options, count = self.options, len(self.names) - len(self.keywords)
        seen = {x: reads.see((_ARGUMENT, x), _Argument(k)) for k, x in enumerate(self.names)}
        arrays = {name: x for name, x in seen.items() if isinstance(x, Value) and not x.weak}
        for name, x in arrays.items():
            if options.dtypes and x.place and x.type not in options.dtypes:
                allowed = ", ".join(map(str, options.dtypes))
                raise ArgumentError(f"{self.name}: {name} is {x.type}; allowed dtypes: {allowed}")
        check_inlined(Signature(self.name, list(arrays), options.annotations), arrays)
        return list(seen.values())[:count], {name: seen[name] for name in self.keywords}
