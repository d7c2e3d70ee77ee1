"""A model's weights file: damage to it, its replacement, and fine-tunes that share a library."""

import copy
import ctypes
import hashlib
import shutil

import numpy as np
import pytest
import torch
from support import refused
from test_build import needs_x86
from test_released import FIRST, SECOND, unpacked
from test_state import saved
from torch import nn

import opsmith as ops
from opsmith.cli.build import build

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*tar archives")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Its weights are large enough for threads to share their checksum."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("weights")
    path = saved(nn.Linear(300, 3600), folder / "m.pt2", torch.ones(2, 300))
    build(folder / "dist", [path], target="native")
    return folder / "dist"


def damaged(content):
    """What a download leaves if it stops, skips a part, resumes wrongly or flips bits."""
    size, rng = len(content), np.random.default_rng(0)
    half, part = size // 128 * 64, min(4096, size // 256 * 64)
    yield content[:half] + bytes(size - half)
    yield content[:64] + bytes(size - 64)
    yield content[: half - 32] + bytes(part) + content[half - 32 + part :]
    yield content[:half] + b"\xff" * (size - half)
    yield content[:half] + content[: size - half]
    yield content[:64] + content[half:-64] + content[64:half] + content[-64:]
    yield content[:half]
    yield content + content[half:]
    flips = [[bit] for bit in rng.integers(512, 8 * size, 16)]
    for bits in (*flips, [8 * size - 1], [575, 575 + 256]):  # the last are two floats' signs
        flipped = bytearray(content)
        for bit in bits:
            flipped[bit // 8] ^= 1 << bit % 8
        yield bytes(flipped)


def test_damage_is_refused(dist, tmp_path):
    shutil.copytree(dist, own := tmp_path / "dist")
    path, library = own / "ops.weights", ctypes.CDLL(own / "libops.so")
    content, opened = path.read_bytes(), ctypes.c_void_p()
    assert content[24:56] == hashlib.sha256(content[64:]).digest()
    memory = np.empty(2 * len(content) + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :]

    def statuses(given):
        path.unlink()
        path.write_bytes(given)
        memory[: len(given)] = np.frombuffer(given, np.uint8)
        return [
            library.ops_load_weights(bytes(path)),
            library.ops_open_weights(bytes(path), ctypes.byref(opened)),
            library.ops_use_weights(
                ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(given))
            ),
        ]

    for wrong in damaged(content):
        assert statuses(wrong) == [7, 7, 7]
        for load in (lambda: ops.load(own), lambda: ops.load(dist, weights=path)):
            refused(ValueError, "ops.weights: is (damaged|truncated)", load)
    assert statuses(content) == [0, 0, 0]


@needs_x86
@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda folder: folder.name)
def test_damage_to_a_released_build_is_refused(release, tmp_path):
    path = min(unpacked(release, tmp_path).glob("*.weights"))
    for wrong in damaged(path.read_bytes()):
        path.write_bytes(wrong)
        refused(ValueError, "damaged or truncated", lambda: ops.load(tmp_path))


def test_a_rebuild_leaves_mapped_weights_alone(dist, tmp_path):
    shutil.copytree(dist, own := tmp_path / "dist")
    assert not (own / "ops.weights").stat().st_mode & 0o222
    x, earlier = np.ones((2, 300), "f4"), ops.load(own)
    wanted = earlier.forward(x)
    path = saved(nn.Linear(300, 3600), tmp_path / "m.pt2", torch.ones(2, 300))
    build(own, [path], target="native")
    assert np.array_equal(earlier.forward(x), wanted)
    assert not np.array_equal(ops.load(own).forward(x), wanted)


class Layers(nn.Module):
    """As initialised, its layers are copies of each other, and its vectors are zeros and ones."""

    def __init__(self):
        super().__init__()
        first = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
        self.layers = nn.Sequential(
            *(first, copy.deepcopy(first), nn.Linear(64, 4096), nn.BatchNorm1d(4096)),
            *(nn.Unflatten(1, (4, 1024)), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
        )
        self.register_buffer("gain", torch.tensor(1.0))

    def forward(self, x):
        return self.layers(x) * self.gain


@pytest.mark.slow
@torch.no_grad()
def test_a_fine_tune_of_weights_that_were_equal(tmp_path):
    torch.manual_seed(0)
    base, x = Layers().eval(), torch.randn(3, 64)
    tuned = copy.deepcopy(base).train()
    tuned(torch.randn(8, 64))  # moves the batch norms' statistics
    for tensor in (*tuned.parameters(), tuned.gain):
        tensor += 0.1 * torch.randn_like(tensor)
    for name, model in (("base", base), ("tuned", tuned.eval())):
        build(tmp_path / name, [saved(model, tmp_path / "m.pt2", x)], target="native")
    built = ops.load(tmp_path / "base", weights=tmp_path / "tuned/ops.weights")
    np.testing.assert_allclose(built.forward(x.numpy()), tuned(x), atol=1e-5)
