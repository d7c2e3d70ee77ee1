"""Works out ahead of time what depends on an exported model's constants alone."""

from typing import Any

import torch
from torch import fx

from opsmith.frontend.tracing.value import as_tuple

_SMALL = 1 << 16  # elements; a folded constant may grow to this, whatever it came from
_TINY = 1 << 10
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
        and known[x].numel() == fake.numel() > _TINY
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
        if fixed and (is_view(node) or max(counts, default=0) <= max(held, _SMALL)):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)


def fold_batch_norms(graph: fx.Graph, known: dict[fx.Node, Any]) -> None:
    """Scales the weights of a convolution that only a constant batch norm reads."""
    target = _aten._native_batch_norm_legit_no_training.default
    for norm in graph.find_nodes(op="call_function", target=target):
        conv, *vectors, _, eps = norm.args
        if conv.target is not _aten.convolution.default or len(conv.users) > 1 or conv.args[6]:
            continue
        given = (*conv.args[1:3], *vectors)
        is_constant = all(x is None or x in known for x in given)
        if not is_constant or any(user.args[1] != 0 for user in norm.users):
            continue
        weight, bias, scale, shift, mean, variance = (
            torch.tensor(default) if x is None else known[x].double()
            for x, default in zip(given, (1, 0, 1, 0, 0, 1), strict=True)
        )
        scale = scale / (variance + eps).sqrt()
        folded = weight * scale.view(-1, *[1] * (weight.dim() - 1)), (bias - mean) * scale + shift
        # A half type would be rounded again, and a product that is not finite may be otherwise.
        dtype = known[conv.args[1]].dtype
        if dtype.itemsize < 4 or not all(x.to(dtype).isfinite().all() for x in folded):
            continue
        for index, value in enumerate(folded, 1):
            with graph.inserting_before(conv):
                conv.update_arg(index, node := graph.placeholder(f"{conv.name}_{index}"))
            known[node] = value.to(dtype)
        for user in norm.users:
            user.replace_all_uses_with(conv)
