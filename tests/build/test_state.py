"""Exported models that write: to buffers, which become a state, and to their inputs."""

import copy
import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import refused, run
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


class Counter(nn.Module):
    def __init__(self, start=0.0, writes=True):
        super().__init__()
        self.writes = writes
        self.register_buffer("h", torch.full([2], start))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        if self.writes:
            self.h += x.amax(0)
            self.calls += 1
        return torch.cat([self.h, self.calls])


def test_threads_that_share_a_state_lose_no_update(tmp_path):
    path = saved(Counter(), tmp_path / "m.pt2", torch.ones(4096, 2))
    build(tmp_path / "dist", [path], name="counter", target="native")
    built, x = ops.load(tmp_path / "dist"), np.ones((4096, 2), "f4")
    state = built.new_state()

    def count(_):
        copied = built.forward(x, state=state.copy())
        assert copied[0] == copied[2]  # no call was half done
        return int(built.forward(x, state=state)[2])

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(count, range(3000))) == list(range(1, 3001))
    source = Path(__file__).parents[1] / "shared_state.c"
    run("cc", source, "-Idist", "dist/libcounter.a", "-lm", "-lpthread", cwd=tmp_path)
    assert run("./a.out", "dist/counter.weights", cwd=tmp_path) == "3000\n"


@pytest.mark.slow
def test_buffers_of_one_name(tmp_path):
    models = {"a": Counter(), "b": Counter(), "reader": Counter(writes=False), "c": Counter(5.0)}
    a, b, reader, c = (saved(m, tmp_path / f"{n}.pt2", torch.ones(1, 2)) for n, m in models.items())

    def made(*paths, **options):
        build(tmp_path / "dist", list(paths), target="native", **options)
        built, x = ops.load(tmp_path / "dist"), np.ones((1, 2), "f4")
        built.a(100 * x, state=(state := built.new_state()))
        return [built[path.stem](x, state=state)[1:].tolist() for path in paths[1:]]

    for message, paths, options in (
        ("a.pt2 and .*b.pt2 both write h, calls.*--share h.*--separate h", (a, b), {}),
        ("both write calls,", (a, b), {"share": ["h"]}),
        ("Did you mean 'calls'", (a, b), {"share": ["cals"]}),
        ("both --share and --separate", (a, b), {"share": ["*"], "separate": ["h*"]}),
        ("differ in .* of h", (a, c), {"share": ["*"]}),
    ):
        refused(ValueError, message, partial(made, *paths, **options))
        assert not (tmp_path / "dist").exists()
    assert made(a, b, reader, share=["*"], separate=["calls"]) == [[101, 1], [101, 0]]
    assert made(a, b, reader, separate=["h"], share=["calls"]) == [[1, 2], [0, 2]]
    assert made(a, c, separate=["calls"]) == [[6, 1]]


class Passed(nn.Module):
    def forward(self, x, fixed, at, past):
        fixed.index_copy_(0, at, x)
        grown = [torch.cat([old, x + k]) for k, old in enumerate(past)]
        return nn.functional.scaled_dot_product_attention(x, grown[0], grown[-1]), *grown


@pytest.mark.slow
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


@pytest.mark.slow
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


def _by_indices(k, v, slot, pos):
    k[slot, :, pos] = v


def _in_a_view(k, v, slot, pos):
    k[1][:, pos] = v.transpose(0, 1)
    k[2:, 1:, ::2][slot % 2, :, pos // 2, 1:] = v[:, 1:, 1:]


def _added(k, v, slot, pos):
    k[slot, :, pos] += v
    k.transpose(1, 2)[..., :2].index_put_((slot, pos), v[..., 2:], accumulate=True)


def _by_methods(k, v, slot, pos):
    k[0].index_copy_(1, pos, v.transpose(0, 1))
    k[3, :, 1:].scatter_(1, pos[None, :, None].expand(3, -1, 4) // 2, v.transpose(0, 1))
    k.view(12, 32)[slot * 3 + 1, 4:8] = v[:, 0]


def _by_nested_slices(k, v, slot, pos):
    k[1:][0].transpose(0, 1)[2:4] = v
    k[3, :, 1::4][:, :, 1:] += v.transpose(0, 1)[:, :, 1:]


class Caches(nn.Module):
    WRITES = _by_indices, _in_a_view, _added, _by_methods, _by_nested_slices

    def __init__(self):
        super().__init__()
        for name in (*(x.__name__ for x in self.WRITES), "whole"):
            self.register_buffer(name, torch.arange(384.0).view(4, 3, 8, 4))

    def forward(self, v, slot, pos):
        for write in self.WRITES:
            write(getattr(self, write.__name__), v, slot, pos)
        self.whole.mul_(0.5)
        return torch.stack(list(self.buffers()))


def test_any_indexed_write_is_in_place_and_the_build_names_what_it_copies(tmp_path, capsys):
    eager, v = Caches(), torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(0))
    path = saved(eager, tmp_path / "m.pt2", v, torch.tensor([0, 1]), torch.tensor([2, 5]))
    build(tmp_path / "dist", [path], target="native")
    assert "each call copies all of whole. " in capsys.readouterr().err
    built = ops.load(tmp_path / "dist")
    state = built.new_state()
    for slot, pos in (([3, 0], [7, 0]), ([1, 1], [2, 6]), ([-1, 2], [4, 1])):
        given = v.numpy(), np.array(slot), np.array(pos)
        before = np.array(state)
        for wrong in ((given[0], given[1] + 4, given[2]), (*given[:2], given[2] + 4)):
            refused(ValueError, "out of bounds", lambda x=wrong: built.forward(*x, state=state))
        assert np.array_equal(state, before)
        wanted = eager(*map(torch.from_numpy, given))
        np.testing.assert_allclose(built.forward(*given, state=state), wanted, rtol=1e-6)


def test_a_value_that_is_copied_to_a_larger_buffer_is_broadcast(tmp_path):
    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(3, 5, 4))

        def forward(self, x):
            before = self.rows + 1
            self.rows.copy_(x * 2)
            return before

    build(tmp_path / "dist", [saved(Rows(), tmp_path / "m.pt2", torch.ones(4))], target="native")
    built, x = ops.load(tmp_path / "dist"), np.arange(4, dtype=np.float32)
    built.forward(x, state=(state := built.new_state()))
    assert np.array_equal(built.forward(x, state=state), np.tile(x * 2 + 1, (3, 5, 1)))
