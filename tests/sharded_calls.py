"""One rank of a run on DTensors, which compares each call with PyTorch's on whole tensors."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import (
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode

import opsmith as ops

ROWS, COLS, WHOLE, SUM = Shard(0), Shard(1), Replicate(), Partial()


def gated(x, gate):
    return x * torch.sigmoid(gate)


def dense(x, w):
    return F.layer_norm(torch.tanh(x @ w), (4,))


def by_length(x):
    return x * 2 if x.shape[0] > 4 else x * 3


def agrees(operator, body, given, result, is_local=True):
    """`given` has each tensor's shape and placement."""
    whole = [torch.randn(shape, requires_grad=True) for shape, _ in given]
    shards = [distribute_tensor(x, MESH, [own]) for x, (_, own) in zip(whole, given, strict=True)]
    wanted = body(*whole)
    seed = torch.randn_like(wanted)
    sharded_seed = distribute_tensor(seed, MESH, [WHOLE if result == SUM else result])
    with CommDebugMode() as mode:
        got = operator(*shards)
        gradients = torch.autograd.grad(got, shards, sharded_seed)
    assert got.placements == (result,)
    assert (mode.get_total_counts() == 0) == is_local
    found = [x.full_tensor() for x in (got, *gradients)]
    torch.testing.assert_close(found, [wanted, *torch.autograd.grad(wanted, whole, seed)])


def check_calls():
    agrees(ops.ufunc(gated), gated, [((5, 6), ROWS), ((6,), WHOLE)], ROWS)
    agrees(ops.ufunc(gated), gated, [((5, 6), ROWS), ((6,), ROWS)], ROWS, is_local=False)
    agrees(ops.compile(dense), dense, [((5, 6), ROWS), ((6, 4), WHOLE)], ROWS)
    agrees(ops.compile(dense), dense, [((5, 6), COLS), ((6, 4), ROWS)], WHOLE, is_local=False)
    agrees(ops.aten.mm, torch.mm, [((5, 6), COLS), ((6, 4), ROWS)], SUM)
    agrees(ops.compile(by_length), by_length, [((6, 4), ROWS)], WHOLE, is_local=False)
    agrees(ops.jit(gated), gated, [((5, 6), COLS), ((5, 6), COLS)], COLS)


def check_other_ways_in():
    x = distribute_tensor(whole := torch.randn(6, 6), MESH, [ROWS])
    operator, wanted = ops.ufunc(gated, name="sharded::gated"), gated(whole, whole)
    ops.torch.register(operator)
    found = [torch.ops.sharded.gated(x, x), operator.inplace(x.clone(), x), ops.jit(gated)(x, x)]
    found += [torch.compile(torch.ops.sharded.gated, backend="aot_eager", fullgraph=True)(x, x)]
    with torch.inference_mode():
        found += [torch.ops.sharded.gated(x * 1, x * 1)]
    torch.testing.assert_close([own.full_tensor() for own in found], [wanted] * len(found))

    layer = torch.nn.Linear(6, 4)
    (gradient,) = torch.autograd.grad(layer(whole).sum(), layer.weight)
    distribute_module(layer, MESH)
    ops.compile(lambda x: layer(x))(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad.full_tensor(), gradient)
    with pytest.raises(ops.OpsmithError, match="cannot mix DTensors"):
        operator(x, whole)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    MESH = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    check_calls()
    check_other_ways_in()
    dist.destroy_process_group()
