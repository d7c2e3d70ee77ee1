"""One way to call a `jit` function, as its tracers see it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.capture.guards import ARGUMENTS, Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import DType
from opsmith.operators.declared_types import Signature
from opsmith.operators.engine.tracer import check_inlined


@dataclass(frozen=True)
class Options:
    function: Callable[..., Any]
    name: str
    dtypes: tuple[DType, ...] | None
    static: tuple[str, ...]
    strict: bool
    annotations: Mapping[str, Tensor]
    allow_tf32: bool
    namespace: str
    # Gives what the body sees of an argument, if that is not what it sees of any other object.
    sees: Callable[[Path], Any] | None = None

    @property
    def qualified_name(self) -> str:
        return f"{self.namespace}::{self.name}"


@dataclass
class JitCall:
    options: Options
    count: int  # of its arguments
    keywords: tuple[str, ...]  # the names of the last arguments
    names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        count = self.count - len(self.keywords)
        signature = inspect.signature(self.options.function)
        with own_errors(self.name):
            signature.bind(*range(count), **dict.fromkeys(self.keywords))
        plain = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        self.names = [*plain, *(f"argument {k}" for k in range(len(plain), count))][:count]
        self.names += self.keywords

    @property
    def name(self) -> str:
        return self.options.name

    def seen(self) -> tuple[list[Any], dict[str, Any]]:
        """What the body gets, once that is held to the annotations."""
        options, count = self.options, len(self.names) - len(self.keywords)
        reads, paths = current().reads, [ARGUMENTS.item(*x) for x in enumerate(self.names)]
        reads.static = {path for path in paths if path.name in options.static}
        seen = {path.name: (options.sees or reads.see)(path) for path in paths}
        arrays = {name: x for name, x in seen.items() if isinstance(x, Value) and not x.weak}
        for name, x in arrays.items():
            if options.dtypes and x.place and x.type not in options.dtypes:
                allowed = ", ".join(map(str, options.dtypes))
                raise ArgumentError(f"{self.name}: {name} is {x.type}; allowed dtypes: {allowed}")
        check_inlined(Signature(self.name, list(arrays), options.annotations), arrays)
        return list(seen.values())[:count], {name: seen[name] for name in self.keywords}
