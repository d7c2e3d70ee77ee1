"""Exported models that write: to buffers, which become a state, and to their inputs."""

import copy
import ctypes
import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import refused
from torch import nn

import opsmith as ops
from opsmith.cli.build import build

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def saved(module, path, *example, **options):
    torch.export.save(torch.export.export(copy.deepcopy(module), example, **options), path)
    return path


class Memory(nn.Module):
    """Its writes are of each sort: whole, of a part, swapped, and read again in their old form."""

    def __init__(self, reads_only=False):
        super().__init__()
        self.reads_only = reads_only
        for name in ("a", "b", "rows", "log", "window"):
            self.register_buffer(name, torch.arange(20.0).view(5, 4) + len(name) + ord(name[0]))
        self.register_buffer("count", torch.tensor(3))

    def forward(self, x, at, pick):
        if self.reads_only:
            return self.rows * self.count
        a, log = self.a.clone(), self.log.clone()
        self.a.copy_(self.b)
        self.b.copy_(a.flip(0))
        self.count += 1
        self.window[1:3] = x
        self.rows.index_copy_(0, at, x)
        self.log.index_add_(0, at, x)
        return (log - self.log + self.rows + self.window + self.a)[pick], self.b.sum(0)[pick]


def test_buffers(tmp_path):
    eager, random = Memory(), np.random.default_rng(0)
    example = torch.ones(2, 4), torch.tensor([0, 1]), torch.tensor([2, 1, 0])
    paths = [saved(Memory(k), tmp_path / f"{n}.pt2", *example) for k, n in enumerate(["go", "see"])]
    build(tmp_path / "dist", paths, target="native")
    built = ops.load(tmp_path / "dist")
    state = built.new_state()
    for _ in range(4):
        given = random.random((2, 4), np.float32), random.permutation(5)[:2], np.arange(3)
        before = np.array(state)
        for wrong in ((given[0], given[1] + 4, given[2]), (*given[:2], given[2] + 2)):
            refused(ValueError, "out of bounds", lambda x=wrong: built.go(*x, state=state))
        assert np.array_equal(state, before)
        wanted = eager(*map(torch.from_numpy, given))
        for got, expected in zip(built.go(*given, state=state), wanted, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4)
        assert np.array_equal(built.see(*given, state=state), eager.rows * eager.count)
    state.reset()
    assert np.array_equal(built.see(*given, state=copy.deepcopy(state)), Memory().rows * 3)
    (tmp_path / "a-b.pt2").touch()
    for more in (paths[0], tmp_path / "a-b.pt2"):
        with pytest.raises(ValueError, match="named after its file"):
            build(tmp_path / "other", [*paths, more])


class Passed(nn.Module):
    def forward(self, x, fixed, at, past):
        fixed.index_copy_(0, at, x)
        grown = [torch.cat([old, x + k]) for k, old in enumerate(past)]
        return nn.functional.scaled_dot_product_attention(x, grown[0], grown[-1]), *grown


def test_a_cache_passed_as_arguments(tmp_path):
    x, at, length = torch.randn(1, 4), torch.tensor([2]), torch.export.Dim("length")
    past, dims = [torch.randn(3, 4) for _ in range(60)], [None] * 3 + [[{0: length}] * 60]
    path = saved(Passed(), tmp_path / "m.pt2", x, torch.ones(5, 4), at, past, dynamic_shapes=dims)
    build(tmp_path / "dist", [path], target="native")
    forward, fixed, ours = (
        ops.load(tmp_path / "dist").forward,
        torch.ones(5, 4),
        np.ones((5, 4), "f"),
    )
    past = [torch.empty(0, 4)] * 60
    for at in map(torch.tensor, ([4], [0], [1])):
        x = torch.randn(1, 4)
        got = forward(x.numpy(), ours, at.numpy(), *(old.numpy() for old in past))
        first, *past = Passed()(x, fixed, at, past)
        for found, wanted in zip((ours, *got), (fixed, first, *past), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    rest = at.numpy(), *(old.numpy() for old in past)
    refused(ValueError, "overlaps", lambda: forward(ours[:1], ours, *rest))
    refused(ValueError, "fixed must be in C order", lambda: forward(x.numpy(), ours[::-1], *rest))


@torch.no_grad()
def test_fine_tunes_and_unloading(tmp_path):
    torch.manual_seed(0)
    base = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16))
    tuned, x = copy.deepcopy(base), torch.randn(3, 16)
    for parameter in tuned.parameters():
        parameter += torch.randn_like(parameter)
    models = {"base": base, "tuned": tuned, "other": nn.Sequential(*tuned, nn.ReLU())}
    for name, model in models.items():
        build(tmp_path / name, [saved(model, tmp_path / "m.pt2", x)], target="native")
    own, other, wrong = (tmp_path / name / "ops.weights" for name in models)
    both = ops.load(tmp_path / "base"), ops.load(tmp_path / "base", weights=other)
    for built, model in zip(
        (*both, pickle.loads(pickle.dumps(both[1]))), (base, tuned, tuned), strict=True
    ):
        np.testing.assert_allclose(built.forward(x.numpy()), model(x), atol=1e-5)
    refused(ops.OpsmithError, "another model", lambda: ops.load(tmp_path / "base", weights=wrong))

    def mapped():
        return [str(path) in Path("/proc/self/maps").read_text() for path in (own, other)]

    # A server may reload more often than a process has thread-local keys.
    for _ in range(1100):
        ops.load(tmp_path / "base", weights=other).forward(x.numpy())
    np.testing.assert_allclose(both[0].forward(x.numpy()), base(x), atol=1e-5)
    assert mapped() == [True, True]
    del both, built
    gc.collect()
    assert mapped() == [False, False]
    library = ctypes.CDLL(tmp_path / "base/libops.so")
    assert library.ops_load_weights(bytes(other)) == 7
    for _ in range(2):
        assert library.ops_load_weights(bytes(own)) == 0 and mapped() == [True, False]
        library.ops_unload_weights()
        assert mapped() == [False, False]
