"""Bodies that a user wrote in C++."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Header:
    text: str = field(repr=False)

    @cached_property
    def suffix(self) -> str:
        """Ends the name that its `ufunc` gets, so that two headers can meet in one kernel."""
        return f"_ufunc_{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class NativeCall:
    """The `attr` of a "native" node."""

    header: Header = field(repr=False)
    function: str
    vectorised: bool
