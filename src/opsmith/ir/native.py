"""Bodies that a user wrote in C++."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from opsmith.ir.primitives import Elementwise


@dataclass(frozen=True)
class Header:
    text: str = field(repr=False)

    @cached_property
    def suffix(self) -> str:
        """Ends the name that its `ufunc` gets, so that two headers can meet in one kernel."""
        return f"_ufunc_{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class NativeCall(Elementwise):
    label: str
    tensors: tuple[int, ...] = field(repr=False)  # which of its operands the schema calls so
    on_cpu: tuple[Header, str, bool] | None = field(
        default=None, repr=False
    )  # the last: vectorised
    on_gpu: tuple[tuple[str, tuple[Header, str]], ...] = field(default=(), repr=False)  # by loop

    name = "native"
    arity = None
    cost = 20
    header = "lanes.h"
