"""Runs a built-in view. It needs no kernel: its body says where the result's elements lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.body import prepare
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import DETACHED
from opsmith.frontend.tracing.value import Value, has_values, lift
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Input
from opsmith.library.overloads import SchemaRunner
from opsmith.library.storage import check_storage
from opsmith.operators import observers

_MAY_COPY = ("reshape", "flatten", "contiguous", "ravel", "reshape_as")


@dataclass
class _ByPyTorch:
    schema: Any
    others: list[Any]

    def __call__(self, x: Any) -> Any:
        import torch

        name = self.schema.name
        theirs = getattr(getattr(torch.ops.aten, name.root), name.overload or "default")
        pairs = zip(self.schema.arguments[1:], self.others, strict=True)
        return theirs(x, **{str(a.name): value for a, value in pairs if not isinstance(value, str)})


class ViewRunner(SchemaRunner):
    def run(self, values: list[Any]) -> Any:
        x, name = values[0], self.schema.name
        if self.is_traced(values):
            result = self.traced([x := lift(x), *values[1:]])
            if name.root == "view" and result.place:  # it fails where `reshape` would copy
                return result.through(None, result.node)
            result = handed_over(result, x, when_dense=name.root == "contiguous")
            if name.root == "detach":
                return result.made(How.DETACH, x)
            if not isinstance(result, Value) or result is x or has_values(values[1:]):
                return result
            return result.made(How.CALL, x, by=_ByPyTorch(self.schema, values[1:]))
        if observers.active:
            observers.notify(self.observed(values))
        if framework_of(x) == "torch":  # only PyTorch can tell its autograd of a view
            return _ByPyTorch(self.schema, values[1:])(x)
        if not isinstance(x, np.ndarray):
            raise ArgumentError(
                f"{name}: only NumPy's arrays and PyTorch's tensors have views here"
            )
        check_storage(self.schema, values)
        x = np.asarray(x, order="C") if name.root == "contiguous" else x
        with (trace := prepare(BodyTrace(TORCH, elementwise=False))).active():
            source = Value(trace.emit(Input(0, x.shape), (), as_dtype(x.dtype)))
            result = self.traced([source, *values[1:]])
        if isinstance(result, list | tuple):
            return [self._viewed(x, item.node) for item in result]
        return self._viewed(x, result.node)

    def _viewed(self, x: Any, node: Node) -> Any:
        if not node.args:
            return x[...]
        x = self._viewed(x, node.args[0])
        if node.op is DETACHED:
            return x
        if not node.op.aliases:
            raise InvalidValueError(f"{self.schema.name} gives this view only of PyTorch's tensors")
        layout, gaps = Layout(0, x.shape, x.strides, node.dtype).through(node.op)
        if gaps and x.size:
            if self.schema.name.root not in _MAY_COPY:
                raise InvalidValueError(
                    f"{self.schema.name}: these strides allow no view; use reshape"
                )
            return x.reshape(node.shape)
        strided: Any = np.lib.stride_tricks.as_strided
        # As bytes, since an offset cannot be given, and NumPy's helper lacks bfloat16.
        start = strided(x.view(f"V{x.itemsize}"), (2,), (layout.address,))[1:]
        return strided(start, layout.shape, layout.strides).view(x.dtype)
