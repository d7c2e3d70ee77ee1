"""Says where in an exported model an operator is, in the user's own names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import fx

from opsmith.errors import listing
from opsmith.models.model import ModuleLocation


def module_of(meta: Mapping[str, Any]) -> str:
    names = [name for name, _ in meta.get("nn_module_stack", {}).values()]
    return names[-1] if names and names[-1] else "the model"


def line_of(meta: Mapping[str, Any]) -> str | None:
    """The innermost line of the user's code, if the export kept that."""
    frames = re.findall(r'File "(.*)", line (\d+)', meta.get("stack_trace") or "")
    own = [f"{Path(file).name}:{line}" for file, line in frames if "/torch/" not in file]
    return own[-1] if own else None


def places_in(graph: fx.Graph, inputs: Mapping[fx.Node, str]) -> dict[fx.Node, ModuleLocation]:
    """Each node's module and operator, and the inputs that its operands come from."""
    sources: dict[fx.Node, set[fx.Node]] = {}
    places = {}
    for index, node in enumerate(graph.nodes):
        sources[node] = ({node} & inputs.keys()).union(*(sources[x] for x in node.all_input_nodes))
        names = listing(name for x, name in inputs.items() if x in sources[node])
        text = f"{module_of(node.meta)} ({node.target}{names and ', from '}{names})"
        places[node] = ModuleLocation(text, index)
    return places
