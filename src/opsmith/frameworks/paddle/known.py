"""Paddle's entries in the table of what a body may use, and how its tensors are compiled in."""

from collections.abc import Sequence
from typing import Any

import paddle

from opsmith.frameworks.paddle.tensors import adapter
from opsmith.frontend.capture import natives
from opsmith.frontend.capture.table import Kind, classes, functions, members

classes(Kind.ARRAY, paddle.Tensor, subclasses=True)
classes(Kind.CONSTANT, type(paddle.float32))
classes(Kind.MODE, *members(paddle, "no_grad enable_grad set_grad_enabled"))
functions(natives.pure, *members(paddle, "is_grad_enabled get_default_dtype is_tensor to_tensor"))

elements = adapter.to_array


def copy(tensor: Any) -> Any:
    own = tensor.detach().clone()
    own.stop_gradient = tensor.stop_gradient
    return own


def description(tensor: Any) -> Any:
    return tensor.stop_gradient, str(tensor.place)


def version(tensor: Any) -> Any:
    return tensor.inplace_version


def is_watched(things: Sequence[Any]) -> bool:
    return False
