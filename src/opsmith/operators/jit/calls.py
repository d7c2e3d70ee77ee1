"""One way to call a `jit` function, as its tracers see it."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.capture.guards import ARGUMENTS
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.value import Value
from opsmith.operators.declared_types import Signature
from opsmith.operators.definition import Definition
from opsmith.operators.engine.tracer import check_inlined


@dataclass
class JitCall:
    definition: Definition
    count: int  # of its arguments
    keywords: tuple[str, ...]  # the names of the last arguments
    names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        count = self.count - len(self.keywords)
        signature = inspect.signature(self.definition.function)
        with own_errors(self.name):
            signature.bind(*range(count), **dict.fromkeys(self.keywords))
        plain = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        self.names = [*plain, *(f"argument {k}" for k in range(len(plain), count))][:count]
        self.names += self.keywords

    @property
    def name(self) -> str:
        return self.definition.name

    def seen(self) -> tuple[list[Any], dict[str, Any]]:
        """What the body gets, once that is held to the annotations."""
        definition, count = self.definition, len(self.names) - len(self.keywords)
        reads, paths = current().reads, [ARGUMENTS.item(*x) for x in enumerate(self.names)]
        reads.static = {path for path in paths if path.name in definition.static}
        seen = {path.name: (definition.sees or reads.see)(path) for path in paths}
        arrays = {name: x for name, x in seen.items() if isinstance(x, Value) and not x.weak}
        for name, x in arrays.items():
            if definition.dtypes and x.place and x.type not in definition.dtypes:
                allowed = ", ".join(map(str, definition.dtypes))
                raise ArgumentError(f"{self.name}: {name} is {x.type}; allowed dtypes: {allowed}")
        check_inlined(Signature(self.name, list(arrays), definition.annotations), arrays)
        return list(seen.values())[:count], {name: seen[name] for name in self.keywords}
