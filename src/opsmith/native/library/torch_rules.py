"""Fake kernels and gradients for a built library's operators, which PyTorch's C ABI cannot give.

A `--torch` library holds this file's text, and runs it if Python loads the library. So it may
import only PyTorch. build/torch_source.py writes the argument of `register`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_libraries: list[Any] = []  # PyTorch forgets one that nobody holds
_INSTRUCTIONS: dict[int, Callable[[Any, Any], Any]] = {  # as in runtime/tables.h
    1: lambda a, b: a + b,
    2: lambda a, b: a * b,
    3: lambda a, b: a // b if b > 0 else 0,
    4: torch.sym_max,
}


def _operator(space: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _bound(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        *args,
        *(kwargs.get(x.name, x.default_value) for x in op._schema.arguments[len(args) :]),
    ]


def _items(values: Sequence[Any]) -> Iterator[Any]:
    """A list of tensors is its length, and then each of them."""
    for value in values:
        has_tensors = isinstance(value, list) and any(map(torch.is_tensor, value))
        yield from [len(value), *value] if has_tensors else [value]


def _fits(value: Any, dtype: str | None, rank: int | None, fixed: Any) -> bool:
    if dtype is None:
        return bool(fixed == (str(value) if isinstance(value, torch.dtype) else value))
    if not isinstance(value, torch.Tensor):
        return rank is None and value is not None and (dtype != "int64" or value == int(value))
    has_rank = rank == -1 or (value.dim() > 0 if rank == -2 else value.dim() == (rank or 0))
    return has_rank and value.dtype == getattr(torch, dtype)


def _shapes(signature: dict[str, Any], inputs: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Runs the start of a program as runtime/program.h does, but on sizes that may be symbols."""
    registers = [x for shape in inputs for x in (0, *shape, *[0] * len(shape))]
    words = iter(signature["code"][1:])
    for _ in range(next(words)):
        kind, a, b = next(words), next(words), next(words)
        if kind in _INSTRUCTIONS:
            registers.append(_INSTRUCTIONS[kind](registers[a], registers[b]))
        else:
            registers.append(b << 16 | a % 2**16)
    for _ in range(next(words)):
        violation, status = registers[next(words)], next(words)
        if violation != 0 and status < 0:
            return None
        if violation != 0:
            raise RuntimeError(signature["errors"][status - 1])
    next(words)
    shapes = []
    for _ in signature["outputs"]:
        rank, _, _, has_order = (next(words) for _ in range(4))
        for _ in range(rank * has_order):
            next(words)
        shapes.append([registers[next(words)] for _ in range(rank)])
    return shapes


def _fake(op: Any, entry: dict[str, Any]) -> Callable[..., Any]:
    def fake(*args: Any, **kwargs: Any) -> Any:
        values = _bound(op, args, kwargs)
        items = list(_items(values[: entry["inputs"]]))
        for signature in entry["signatures"]:
            pairs = list(zip(items, signature["items"], strict=False))
            if len(items) != len(signature["items"]) or not all(_fits(x, *y[1:]) for x, y in pairs):
                continue
            placed = {own[0]: getattr(x, "shape", ()) for x, own in pairs if own[0] >= 0}
            inputs = [placed[k] for k in sorted(placed)]
            if signature["code"] is None:
                shapes = [torch.broadcast_shapes(*inputs)] * len(signature["outputs"])  # type: ignore[no-untyped-call]
            elif not (shapes := _shapes(signature, inputs) or []):
                continue
            like = next(filter(torch.is_tensor, items))
            results = [
                values[to] if to >= 0 else like.new_empty(shape, dtype=getattr(torch, dtype))
                for to, shape, dtype in zip(entry["to"], shapes, signature["outputs"], strict=True)
                if to < 0 or entry["returns_arguments"]
            ]
            return results[0] if len(results) == 1 else tuple(results) or None
        raise RuntimeError(f"{op}: the library was not built for these dtypes, shapes and values")

    return fake


def _add_gradient(op: Any, backward_op: Any) -> None:
    def save(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.others = [None if torch.is_tensor(x) else x for x in inputs]
        ctx.keywords = keyword_only_inputs or {}
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))

    def backward(ctx: Any, *grads: Any) -> Any:
        if backward_op is None:
            raise RuntimeError(f"{op}: its gradient was not built; select it for training")
        inputs = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
        found = backward_op(*grads, *inputs, **ctx.keywords)
        each = iter(found if isinstance(found, tuple) else [found])
        # Autograd itself sums a gradient that has the broadcast shape.
        own = [next(each) if torch.is_tensor(x) else None for x in inputs]
        return tuple(
            x if need else None for x, need in zip(own, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(op, backward, setup_context=save)


def _refuse_gradient(op: Any, space: str, entry: dict[str, Any]) -> None:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        values = _bound(op, args, kwargs)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in _items(values)):
            raise RuntimeError(f"{op} has no gradient; call a functional variant, which is no view")
        with torch._C._AutoDispatchBelowAutograd():
            result = op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)
        torch.autograd.graph.increment_version([values[to] for to in entry["to"] if to >= 0])
        return result

    _libraries.append(torch.library.Library(space, "FRAGMENT"))  # type: ignore[no-untyped-call]
    _libraries[-1].impl(op, kernel, "Autograd", with_keyset=True)


def register(entries: Sequence[dict[str, Any]]) -> None:
    for entry in entries:
        op = _operator(space := entry["space"], entry["name"])
        if entry["signatures"]:
            torch.library.register_fake(op, _fake(op, entry))
        arguments = op._schema.arguments
        if any(x.alias_info or (x.kwarg_only and "Tensor" in str(x.type)) for x in arguments):
            _refuse_gradient(op, space, entry)
        else:
            _add_gradient(op, entry["backward"] and _operator(space, entry["backward"]))
