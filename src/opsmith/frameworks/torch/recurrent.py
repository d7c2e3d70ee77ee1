"""PyTorch's recurrent layers in an exported model. Each stays a loop, and so takes any length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from opsmith.errors import TraceError
from opsmith.frameworks.torch.traced_operators import defined, library
from opsmith.frontend.array import recurrent, views
from opsmith.frontend.array.indexing import getitem
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value

_aten = torch.ops.aten
_CELLS = {
    _aten.lstm.input: recurrent.lstm_cell,
    _aten.gru.input: recurrent.gru_cell,
    _aten.rnn_tanh.input: recurrent.tanh_cell,
    _aten.rnn_relu.input: recurrent.relu_cell,
}


def _lowered(
    cell: recurrent.Cell,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    if train and dropout and num_layers > 1:
        raise TraceError("its dropout is on; call model.eval() before you export")
    starts, directions = [hx] if isinstance(hx, Value) else hx, 1 + bidirectional
    for start in starts:
        batch = start.node.shape[1], x.node.shape[not batch_first]
        current().match(*batch, "the state has a batch of {}, and the input of {}", *batch)
    count, lasts = len(params) // (num_layers * directions), list[list[Value]]()
    for _ in range(num_layers):
        outputs = []
        for direction in range(directions):
            own: list[Any] = list(params[len(lasts) * count :][:count])
            own[2:2] = [] if has_biases else [None, None]
            state = [getitem(start, len(lasts)) for start in starts]
            output, last = recurrent.layer(
                cell, x, state, recurrent.Weights(*own), int(batch_first), bool(direction)
            )
            outputs.append(output)
            lasts.append(last)
        x = views.concat(outputs, 2) if bidirectional else outputs[0]
    return x, *(views.stack(own) for own in zip(*lasts, strict=True))


def _fake(x: Any, hx: Any, *options: Any) -> tuple[Any, ...]:
    *_, bidirectional, batch_first = options
    starts, steps = hx if isinstance(hx, list) else [hx], x.transpose(0, int(batch_first))
    output = x.new_empty((*steps.shape[:2], starts[0].shape[2] * (1 + bidirectional)))
    return output.transpose(0, int(batch_first)), *(own.new_empty(own.shape) for own in starts)


def _twin(target: Any) -> Any:
    """An operator with the same schema, which PyTorch cannot decompose."""
    twin = defined(str(target._schema).removeprefix("aten::").replace(".input", "", 1))
    torch.library.register_fake(twin, _fake, lib=library)
    return twin


LOWERINGS: dict[Any, Callable[..., Any]] = {x: partial(_lowered, own) for x, own in _CELLS.items()}
_TWINS = {target: _twin(target) for target in _CELLS}


def _retarget(program: Any, targets: dict[Any, Any]) -> None:
    modules = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    for module in modules:
        if nodes := [x for x in module.graph.nodes if x.target in targets]:
            for node in nodes:
                node.target = targets[node.target]
            module.recompile()


@contextmanager
def kept_whole(program: Any) -> Iterator[list[Any]]:
    """To find even the shapes of a layer's results, PyTorch unrolls it, which fixes its length. So
    twins stand in while the block decomposes the program. It adds the new program to the list."""
    _retarget(program, _TWINS)
    programs = [program]
    try:
        yield programs
    finally:
        for own in programs:
            _retarget(own, {twin: target for target, twin in _TWINS.items()})
