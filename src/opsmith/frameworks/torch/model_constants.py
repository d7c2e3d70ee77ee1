"""Turns a model's weights into constants, such that its fine-tunes compile to the same code."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import fx

from opsmith.frameworks.torch.program_files import ProgramFile
from opsmith.frontend.registry import ADAPTERS
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.leaves import Captured
from opsmith.ir.structural import Array
from opsmith.passes.pack import cached_on

_SMALL = 1 << 12  # elements


class ModelConstants:
    """Weights that merely happen to be equal stay apart, for a fine-tune's may differ. Those that
    are tied are stored once, and so are those that several files have."""

    def __init__(self, file: ProgramFile, known: Mapping[fx.Node, Any]) -> None:
        self._file, self._known = file, known
        self.learned: set[Constant] = set()  # what its parameters became
        self._twins: dict[Constant, dict[Hashable, int]] = defaultdict(dict)
        self._sources: dict[fx.Node, set[fx.Node]] = {}  # the placeholders that each is made from
        for node in (node for node in file.program.graph.nodes if node in known):
            inner = (self._sources[x] for x in node.all_input_nodes)
            self._sources[node] = {node} if node.op == "placeholder" else set().union(*inner)

    def value(self, node: fx.Node) -> Value:
        tensor, sources = self._known[node], self._sources[node]
        if not isinstance(tensor, torch.Tensor) or not sources & self._file.tuned:
            return lift(tensor)
        addresses = frozenset(self._known[x].data_ptr() for x in sources)
        origin = node if tensor.numel() < _SMALL else addresses
        is_learned = bool(sources & self._file.parameters)
        return self._twin(ADAPTERS["torch"].to_array(tensor), origin, is_learned)

    def folded(self, norm: fx.Node, array: Array) -> Value:
        """Weights or biases that a batch norm has gone into."""
        return self._twin(array, (norm, array.ndim), True)

    def _twin(self, array: Array, origin: Hashable, is_learned: bool) -> Value:
        first = current().constant(array)  # one for each content
        array, twins = first.array, self._twins[first]
        # Another file's may be equal by chance, if they are few or as they were initialised.
        owner = id(self._file) if array.size < _SMALL or (array == array.flat[0]).all() else None
        key = "twin", owner, twins.setdefault(origin, len(twins))
        constant = cached_on(first, key, lambda: Constant(array))
        if is_learned:
            self.learned.add(constant)
        return Value(current().emit(Captured(constant), (), as_dtype(array.dtype)))
