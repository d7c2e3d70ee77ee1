"""Works out ahead of time what depends on an exported model's constants alone. PyTorch does
that, so it may use operators that have no body here."""

from typing import Any

import torch
from torch import fx

from opsmith.frontend.tracing.value import as_tuple
from opsmith.models.folding import SMALL, TINY

_aten = torch.ops.aten
_NARROW = torch.int8, torch.uint8, torch.float16, torch.bfloat16
_TURNS = _aten.t.default, _aten.permute.default, _aten.transpose.int, _aten.expand.default
# Each with the place of its right operand.
PRODUCTS = {
    _aten.linear.default: 1,
    _aten.matmul.default: 1,
    _aten.mm.default: 1,
    _aten.addmm.default: 2,
}


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_read_narrow(node: fx.Node, may_scale: bool = True) -> bool:
    """Whether only products read it, as their right operand, and with at most a scale for each
    row or column. Their kernels widen it as they read."""

    def suits(user: fx.Node) -> bool:
        if user.target in PRODUCTS:
            return [x is node for x in user.args].index(True) == PRODUCTS[user.target]
        if user.target is _aten.mul.Tensor and may_scale:
            return _has_one_scale(user, node) and _is_read_narrow(user, False)
        return user.target in _TURNS and _is_read_narrow(user, may_scale)

    checks = _aten._assert_tensor_metadata.default
    return all(suits(user) for user in node.users if user.target is not checks)


def _has_one_scale(product: fx.Node, weights: fx.Node) -> bool:
    scale = product.args[product.args[0] is weights]
    return not isinstance(scale, fx.Node) or sum(n != 1 for n in scale.meta["val"].shape) <= 1


def _stays_narrow(node: fx.Node, known: dict[fx.Node, Any]) -> bool:
    if node.target not in (_aten._to_copy.default, _aten.mul.Tensor):
        return False
    fake, is_scaled = node.meta["val"], node.target is _aten.mul.Tensor
    return fake.is_floating_point() and any(
        known[x].dtype in _NARROW[: 2 if is_scaled else 4]
        and known[x].itemsize < fake.itemsize
        and known[x].numel() == fake.numel() > TINY
        and (not is_scaled or _has_one_scale(node, x))
        and _is_read_narrow(node, not is_scaled)
        for x in node.all_input_nodes
    )


def fold_constants(graph: fx.Graph, known: dict[fx.Node, Any]) -> None:
    """Adds the value of each node that depends on constants alone, unless it is far larger."""
    for node in graph.nodes:
        fakes, sources = as_tuple(node.meta.get("val")), node.all_input_nodes
        if node.op != "call_function" or not all(isinstance(x, torch.Tensor) for x in fakes):
            continue
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if random or not all(source in known for source in sources):
            continue
        if _stays_narrow(node, known):
            continue
        given = (x for source in sources for x in as_tuple(known[source]))
        held = sum(x.untyped_storage().nbytes() // x.itemsize for x in given)
        counts = [fake.numel() for fake in fakes]
        fixed = all(isinstance(count, int) for count in counts)
        if fixed and (is_view(node) or max(counts, default=0) <= max(held, SMALL)):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)


def normalises_alone(node: fx.Node) -> bool:
    """Whether it is a batch norm outside training, and all that reads a convolution."""
    if node.target is not _aten._native_batch_norm_legit_no_training.default:
        return False
    conv: Any = node.args[0]
    is_alone = len(conv.users) == 1 and all(user.args[1] == 0 for user in node.users)
    return is_alone and conv.target is _aten.convolution.default
