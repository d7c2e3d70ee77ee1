"""How eager code would have made a tensor from others whose memory it may share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.trace import current


class How(Enum):
    STEP = auto()  # by a step of a place
    CALL = auto()  # by a function of PyTorch's tensor alone
    DETACH = (
        auto()
    )  # without what makes its base more than memory; if `by` is given, where that holds
    DENSE = auto()  # it is its base if that is contiguous, and else a copy
    SAME = auto()  # it is its base, in a memory of its own while the strides are not known
    INDEX = auto()  # by pairs of an axis and a traced integer
    CHOICE = auto()  # by a condition, of two bases
    RULE = auto()  # its base's elements, with the gradient of an `autograd.Function`


@dataclass(eq=False)
class Lineage:
    how: How
    bases: Sequence[Any]  # traced values
    by: Any = None
    has_gradient: bool = field(default_factory=records_gradients)
    contents: dict[Any, Any] = field(default_factory=dict)  # of the memories that it links
    choices: int = field(init=False)  # on all the ways back from it

    def __post_init__(self) -> None:
        earlier = (x.place.lineage.choices for x in self.bases if x.place and x.place.lineage)
        self.choices = sum(earlier) + (self.how is How.CHOICE)

    @property
    def changes_gradient(self) -> bool:
        return self.how in (How.DETACH, How.RULE) or not self.has_gradient

    def linking(self, memory: Any) -> "Lineage":
        memories = {memory, *(x.place.memory for x in self.bases if x.place)}
        if len(memories) > 1 or self.how in (How.DETACH, How.RULE, How.CHOICE):
            self.contents = {x: current().path.contents.get(x, x.first) for x in memories}
        return self

    def holds(self) -> bool:
        """False once a write may have parted the tensor from its bases, or their gradients."""
        now = current().path.contents
        return all(now.get(x, x.first) is content for x, content in self.contents.items())


def lineage_of(x: Any) -> Lineage | None:
    lineage: Lineage | None = x.place and x.place.lineage
    return lineage if lineage and lineage.holds() else None


def _within_memory(x: Any) -> Iterator[Lineage]:
    pending = [x]
    while pending:
        if lineage := lineage_of(pending.pop()):
            yield lineage
            pending += (y for y in lineage.bases if y.place and y.place.memory is x.place.memory)


def is_cut_off(x: Any) -> bool:
    """Whether it views its memory with another gradient than that memory's first tensor has."""
    return any(lineage.changes_gradient for lineage in _within_memory(x))


def is_detached(x: Any) -> Any:
    """In a procedure: a bool, or a traced one if the path decides."""
    found = [own.by for own in _within_memory(x) if own.how is How.DETACH]
    return any(by is None for by in found) or (found[0] if found else False)
