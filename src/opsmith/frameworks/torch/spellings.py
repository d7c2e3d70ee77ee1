"""Keeps in a traced graph what PyTorch's tracer would lose or take apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as trees

from opsmith.errors import TraceError
from opsmith.frameworks.torch import importer
from opsmith.frameworks.torch.rules.table import SPELLED
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frameworks.torch.traced_operators import ATTENTION, later
from opsmith.frontend.autodiff.markers import stop_gradient
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import DType, as_dtype

# They act on autograd's own graph, which a compiled backward pass does not have.
_AUTOGRAD = """register_hook register_post_accumulate_grad_hook retain_grad backward grad grad_fn
    requires_grad_ detach_ is_leaf""".split()


def _meeting(number: Value, tensors: Sequence[torch.Tensor]) -> DType:
    """The dtype in which a 0-d tensor promotes as this Python number would."""
    dtypes = [as_dtype(x.dtype) for x in tensors]
    if number.type.kind == "f":
        dtypes = [x.real for x in dtypes]
    alike = [x for x in dtypes if x.kind.replace("u", "i") == number.type.kind]
    if not alike or (number.type.is_integer and any(x.dim() for x in tensors)):
        return current().promotion.default(number.type)
    widest = max(alike, key=lambda dtype: dtype.size)
    pairs = zip(tensors, dtypes, strict=True)
    return widest.compute if any(x.dim() and own is widest for x, own in pairs) else widest


class Spellings(torch.overrides.TorchFunctionMode):
    tensor_class, stands_for = FakeTensor, torch.Tensor

    def __init__(self, symbols: Mapping[Any, Any], is_pure: bool) -> None:
        self._symbols, self._is_pure = symbols, is_pure
        self.doubtful: list[torch.Tensor] = []  # whether each is its operand depends on strides

    def number(self, symbolic: Any) -> Any:
        return importer.evaluate(symbolic.node.expr, self._symbols)

    def later(self, function: Callable[..., Any], like: Sequence[Any], others: Any = ()) -> Any:
        return later(function, like, trees.tree_map_only(importer.SYMBOLIC, self.number, others))

    def converted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """With a tensor for each traced value."""
        tensors = [x for x in trees.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

        def tensor(x: Value) -> Any:
            node = convert(x, _meeting(x, tensors) if x.weak else x.type)
            like = torch.zeros(x.shape, dtype=DTYPES[node.dtype], device=importer.traced_device())
            return self.later(lambda *_: [Value(node)], [like])[0]

        return trees.tree_map_only(Value, tensor, (args, kwargs))

    def captured(self, x: Value, name: str) -> Any:
        """The tensor that a body gets for one that it captures."""
        with torch.inference_mode(False):  # so that it counts its writes
            trace, tensor = current(), self.converted([x], {})[0][0]
        with torch._C.DisableTorchFunction():
            tensor.requires_grad_(trace.eager.tracked.get(x.node, False))
        trace.effects.keep_unchanged(tensor, lambda own: own._version, name)
        return tensor

    def _detached(self, x: torch.Tensor) -> Any:
        is_float = x.is_floating_point() or x.is_complex()
        return self.later(lambda own, _: [stop_gradient(own[0])], [x])[0] if is_float else x

    def _without_gradient(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call under `no_grad`."""
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name.startswith(("__i", "__set")) or kwargs.get("inplace"):
            if args[0].requires_grad:
                raise TraceError(
                    located(
                        "under no_grad, this updates a tensor that needs a gradient. "
                        "Write `y = y + (new - y).detach()`"
                    )
                )
            others, kwargs = trees.tree_map_only(torch.Tensor, self._detached, (args[1:], kwargs))
            return func(args[0], *others, **kwargs)
        result = func(*args, **kwargs)
        if any(result is x for x in args):  # such as a cast to the dtype that it has
            return result
        return trees.tree_map_only(torch.Tensor, lambda x: x.detach(), result)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = self.converted(args, kwargs or {})
        name = getattr(func, "__name__", "")
        member = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if member in _AUTOGRAD or name == "__set__":
            raise TraceError(located(f"`{member}` cannot be used in an operator; see `defvjp`"))
        if member.startswith("as_strided"):
            raise TraceError(located(f"{member} depends on strides, which a body does not know"))
        if func in SPELLED:
            func = SPELLED[func]
        elif member == "data":
            func = torch.Tensor.detach
        elif func is F.scaled_dot_product_attention:
            func, (args, kwargs) = (
                ATTENTION,
                trees.tree_map_only(torch.Tensor, _narrowed, (args, kwargs)),
            )
        elif func is torch.Tensor.contiguous and self._is_pure:  # the tracer's tensors are already
            func, kwargs = torch.clone, {"memory_format": torch.contiguous_format, **kwargs}
        if current().differentiating and not torch.is_grad_enabled():
            result = self._without_gradient(func, name, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if name == "contiguous":
            self.doubtful.append(result)
        return result


def _narrowed(x: torch.Tensor) -> torch.Tensor:
    """As autocast would have it."""
    is_eligible = x.is_floating_point() and x.dtype is not torch.float64
    is_on = torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on and is_eligible else x
