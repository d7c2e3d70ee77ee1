"""Direct calls on Paddle's tensors, and their gradients."""

from collections.abc import Sequence
from typing import Any

import paddle
from numpy.typing import NDArray

from opsmith.errors import error_like
from opsmith.frameworks.adapter import Adapter, array_over, only_tensors, run_backward
from opsmith.frameworks.paddle.gpu import PaddleGpu
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.ambient import Ambient
from opsmith.frontend.tracing.promotion import Promotion, torch_rules
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir.dtypes import BFLOAT16, as_dtype
from opsmith.operators.engine.graph_engine import GraphEngine


class _Call(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, engine: GraphEngine, keywords: dict[str, Any], *tensors: Any) -> Any:
        ctx.engine, ctx.keywords = engine, keywords
        ctx.others = [... if framework_of(x) else x for x in tensors]
        ctx.needed = [bool(framework_of(x)) and not x.stop_gradient for x in tensors]
        ctx.save_for_backward(*only_tensors(tensors))
        ctx.versions = [x.inplace_version for x in only_tensors(tensors)]
        result = adapter.run_plain(engine, tensors, keywords, {})
        if whole := [x for x in as_tuple(result) if as_dtype(x.dtype).kind not in "fc"]:
            ctx.mark_non_differentiable(*whole)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # Paddle checks this for its own operators only.
        if [x.inplace_version for x in ctx.saved_tensor()] != ctx.versions:
            name = ctx.engine.definition.name
            raise error_like(
                RuntimeError, f"{name}: an input was modified in place, but its gradient needs it"
            )
        saved = iter(ctx.saved_tensor())
        tensors = [next(saved) if x is ... else x for x in ctx.others]
        found = run_backward(ctx.engine, tensors, ctx.keywords, ctx.needed, grads)
        return tuple(grad for grad, x in zip(found, ctx.others, strict=True) if x is ...)


class PaddleAdapter(Adapter):
    name, gpu = "paddle", PaddleGpu()

    def check(self, tensor: Any) -> str | None:
        if not tensor.is_dense():
            return "only dense tensors are supported; try .to_dense()"
        known = tensor.place.is_cpu_place() or self.is_on_gpu(tensor)
        return None if known else f"a tensor is on {tensor.place}, but kernels run on CPUs and CUDA"

    def is_on_gpu(self, tensor: Any) -> bool:
        return bool(tensor.place.is_gpu_place())

    def rules_for(self, tensors: Sequence[Any]) -> Promotion:
        default = as_dtype(paddle.get_default_dtype())
        return torch_rules(Ambient("paddle", default, paddle.is_grad_enabled()))

    def needs_gradient(self, tensor: Any) -> bool:
        return not tensor.stop_gradient and paddle.is_grad_enabled()

    def is_plain(self, tensors: Sequence[Any]) -> bool:
        return True

    def apply(self, engine: GraphEngine, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        return _Call.apply(engine, keywords, *tensors)  # type: ignore[no-untyped-call]

    def to_array(self, tensor: Any) -> NDArray[Any]:
        tensor = tensor.cpu() if self.is_on_gpu(tensor) else tensor
        return array_over(tensor, tensor.strides)

    def from_array(self, array: NDArray[Any]) -> Any:
        if array.dtype == BFLOAT16.numpy:
            return paddle.from_dlpack(array.view("int16")).view("bfloat16")
        return paddle.from_dlpack(array)

    def view_of(self, owner: Any, part: NDArray[Any]) -> Any:
        start = part.ctypes.data - owner.data_ptr() + owner._offset()  # in bytes
        return owner.as_strided(part.shape, [n // part.itemsize for n in part.strides], start)

    def assign(self, out: Any, value: Any) -> None:
        out[...] = value.astype(out.dtype)

    def note_written(self, out: Any) -> None:
        out._bump_inplace_version()


adapter = PaddleAdapter()
