"""The backward pass of a variant that is used for training, as a variant of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from opsmith.build.declared import Split, Variant
from opsmith.build.requests import Request, Slot
from opsmith.build.signatures import specialised
from opsmith.errors import OpsmithError
from opsmith.ir import sizes
from opsmith.operators.engine.backward import backward_of
from opsmith.schema.model import TENSOR, Argument, Kind, Name, Schema


class Backward(Variant):
    """`f_backward` takes a cotangent for each result of `f`, and then the inputs of `f`. It gives
    a gradient for each tensor. An elementwise operator's have the broadcast shape."""

    def __init__(self, forward: Variant) -> None:
        self.forward = forward
        own = next((s for s in forward.siblings if s.kind is Kind.FUNCTIONAL), forward.schema).name
        inputs = [replace(argument, alias=None) for argument in forward.schema.inputs]
        self._count = count = len(forward.results)
        stem = "grad" + "_" * max(len(a.name or "") for a in inputs) * any(
            (a.name or "").startswith("grad") for a in inputs
        )
        grads = [Argument(f"{stem}{k}" if count > 1 else stem, TENSOR) for k in range(count)]
        returns = tuple(Argument(None, TENSOR) for a in inputs if a.type.has_tensors)
        name = Name(own.namespace, f"{own.root}_backward", own.overload)
        self.schema = Schema(name, (*grads, *inputs), returns)
        self.siblings = [self.schema]

    @cached_property
    def destinations(self) -> list[Argument | None]:
        return [None] * len(self.schema.returns)

    def split(self, values: Sequence[Any]) -> Split:
        engine, tensors, keywords = self.forward.split(values[self._count :])
        wanted = tuple(range(len(tensors)))
        backward = backward_of(engine, wanted, self._count, engine.definition.elementwise)
        return backward, [*tensors, *values[: self._count]], keywords

    def requests(self, forward_requests: Iterable[Request]) -> Iterator[Request]:
        """For the calls whose tensors are all there, and which have a gradient."""
        arguments = self.forward.schema.inputs
        for request in forward_requests:
            tensors = [
                v for a, v in zip(arguments, request.values, strict=True) if a.type.has_tensors
            ]
            if not all(isinstance(x, Slot) and not x.is_number for x in tensors):
                continue
            try:
                found = specialised(self.forward, request)
            except OpsmithError:
                continue
            outputs = found.trace.graph.outputs
            kinds = ({x.dtype.kind for x in side} & {"f", "c"} for side in (tensors, outputs))
            if not all(kinds) or len(outputs) != self._count:
                continue
            grads, shapes = [Slot(node.dtype) for node in outputs], None
            if found.trace.examples:
                known, examples = (
                    found.trace.domain.values(found.trace.examples),
                    list(found.trace.examples),
                )
                for grad, node in zip(grads, outputs, strict=True):
                    grad.shape = tuple(sizes.substitute(dim, known) for dim in node.shape)  # type: ignore[misc]
                shapes = [
                    *examples[: len(tensors)],
                    *(g.shape or () for g in grads),
                    *examples[len(tensors) :],
                ]
            yield Request([*grads, *request.values], {}, request.promotion, shapes)
