"""What a trace keeps about its regions. regions.py uses it."""

from dataclasses import dataclass, field
from enum import IntEnum

from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim, Symbol


class Staging(IntEnum):
    """Which of a body's Python loops become a graph's loops. The others are unrolled."""

    NONE = 0
    RUN_TIME = 1  # those whose trips only the data or a run-time number can count
    LONG = 2  # also those that are long, or as long as an array


@dataclass
class Scopes:
    staging: Staging = Staging.NONE
    # Of the graph, and then of each region that is being traced.
    bindings: list[list[Node]] = field(default_factory=lambda: [[]])
    # Every symbol that gets its value as the graph runs, with its limit.
    running: dict[Symbol, Dim | None] = field(default_factory=dict)
    # Nodes that were first made in a region that has ended. Its requirements may be all that makes
    # them safe, so a later region that needs one computes it for itself.
    hidden: set[Node] = field(default_factory=set)
