"""The parts of a trace's state, one for each concern."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from opsmith.ir.graph import Node


@dataclass(slots=True)
class PythonState:
    """Where the body's own Python has got to."""

    root: FrameType | None = None  # that runs the outermost body
    managers: list[Any] = field(default_factory=list)  # of the `with` blocks round the code at hand
    raised: dict[Any, Any] = field(default_factory=dict)  # the kinds of check for its errors
    typing: Callable[[str, Any, Any], Any] = lambda name, a, b: (a, b)  # converts for an operator


@dataclass(slots=True)
class Strategy:
    """What a graph's tracer may concede if a trace fails, each with the sign that it could help."""

    fixes_lengths: bool = False  # `len` gives an int, and not a size
    gave_length: bool = False
    creates_values: bool = False  # `np.zeros(3)` is traced, so that a body can write to it
    wants_values: bool = False


class Wide(NamedTuple):
    """What is known of a Python integer whose node may have wrapped. integers.py explains."""

    estimate: Node
    bits: float
    fraction: Node | None = None  # whether a negative power made it a float
    is_exact: bool = False  # as is the float that `floor` cut it from


@dataclass(slots=True)
class PythonNumbers:
    """What is known of the nodes that stand for Python's numbers."""

    choices: set[Node] = field(default_factory=set)  # selects between them
    wide: dict[Node, Wide] = field(default_factory=dict)
    bits: dict[Node, float] = field(default_factory=dict)  # that other integers need at most


@dataclass(slots=True)
class EagerFacts:
    """What eager code would know of a node's array, and the graph does not say."""

    arrays: set[Node] = field(default_factory=set)  # in an elementwise trace, elements of one
    in_c_order: set[Node] = field(default_factory=set)  # whatever their operands' order in memory
    tracked: dict[Node, bool] = field(default_factory=dict)  # which arguments need a gradient


@dataclass(slots=True)
class Labelling:
    """For labels.py, which refuses a call whose result pandas' or xarray's labels would change."""

    spellings: list[tuple[str, tuple[Node, ...]]] = field(default_factory=list)  # the body's calls
    labels: dict[Node, Any] = field(default_factory=dict)  # of captured arrays
