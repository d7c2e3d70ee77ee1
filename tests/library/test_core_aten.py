"""The built-in operators that are not pointwise, against PyTorch on its own samples."""

import os
import random
import re

import numpy as np
import pytest
import torch
from aten_calls import FUNCTIONAL, POINTWISE, UNCOMPARED, calls_by_name
from support import interpreted, refused
from torch.utils import _pytree as trees

import opsmith as ops
from opsmith.cli.build import build

IS_SWEEP = "SWEEP" in os.environ
NAMES = [n for n in FUNCTIONAL if n not in POINTWISE and not n[6:].startswith(UNCOMPARED)]
LEFT_OUT = ("_fft_c2r", "_fft_r2c", "resize_", "sym_")


def assert_agrees(call, got):
    got = trees.tree_leaves(got)
    assert len(got) == len(call.wanted), str(call)
    if (
        call.name.startswith(("aten::sort", "aten::topk"))
        and len(np.unique(call.args[0])) < call.args[0].size
    ):
        got = got[:1]  # PyTorch may give equal elements in any order
    for k, (own, wanted) in enumerate(zip(got, call.wanted, strict=False)):
        if wanted is None:
            continue
        own, wanted, note = np.asarray(own), np.asarray(wanted), f"result {k} of {call}"
        assert own.shape == wanted.shape, note
        assert own.dtype == wanted.dtype or "scalar_dense" in call.name, note
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if own.dtype.kind in "fc" else 0
        np.testing.assert_allclose(own * 1, wanted * 1, rtol=0, atol=2e-5 * scale, err_msg=note)


def in_a_body(call):
    """Through the interpreter, which takes no time to compile."""
    leaves, structure = trees.tree_flatten(call[1:3])
    places = [k for k, x in enumerate(leaves) if isinstance(x, np.ndarray)][:8]

    def body(a, b=None, c=None, d=None, e=None, f=None, g=None, h=None):
        given = dict(enumerate(leaves)) | dict(zip(places, (a, b, c, d, e, f, g, h), strict=False))
        args, kwargs = trees.tree_unflatten(given.values(), structure)
        return tuple(trees.tree_leaves(call.overload()(*args, **kwargs)))

    try:
        return interpreted(ops.compile(body), *[leaves[k] for k in places] or [np.zeros(())])
    except ops.OpsmithError as error:
        if "depends on the data" not in str(error) and "must return a value" not in str(error):
            raise
        return directly(call)


def directly(call):
    return call.overload()(*call.args, **call.kwargs)


def check(call, run):
    if call.wanted is not None:
        return assert_agrees(call, run(call))
    with pytest.raises(ops.OpsmithError):
        run(call)
        pytest.fail(f"PyTorch refuses {call}")


def test_it_has_every_core_operator():
    names = {
        name.partition(".")[0][6:]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    packets = (getattr(torch.ops.aten, name) for name in names if not name.startswith(LEFT_OUT))
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    core = [x._schema for x in overloads if torch.Tag.core in x.tags]
    assert len(core) == 193 - 8
    assert [x for x in core if f"{x.name}.{x.overload_name}".rstrip(".") not in set(ops.aten)] == []


def is_refused(call):
    """What docs/schemas.md says that we do not do."""
    given = dict(zip((a.name for a in FUNCTIONAL[call.name].arguments), call.args, strict=False))
    if call.name == "aten::batch_norm":
        return given["input"].ndim < 2 or (given["training"] and given["running_mean"] is not None)
    return "channels_last" in str(call.kwargs) or given.get("dropout_p")


def comparable(calls):
    """Over one element, PyTorch's gradient is its own rounding error, much enlarged."""
    noisy = "aten::native_layer_norm_backward"
    return [x for x in calls if not is_refused(x) and (x.name != noisy or np.prod(x.args[2]) > 1)]


def test_samples():
    """One test, as it takes a while to collect them."""
    for name in NAMES:
        calls = comparable(calls_by_name(1000 if IS_SWEEP else 12)[name])
        valid = [call for call in calls if call.wanted is not None]
        assert valid, name
        random.Random(0).shuffle(valid)
        for call in [*valid[: 300 if IS_SWEEP else 2], *(x for x in calls if x.wanted is None)]:
            check(call, in_a_body)
        for call in valid[: 4 if IS_SWEEP else FUNCTIONAL[name].is_view]:
            check(call, directly)


@pytest.mark.skipif(not IS_SWEEP, reason="it builds every operator")
def test_samples_in_a_library_of_bare_names(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    build(tmp_path / "dist", select=[tmp_path / "names.txt"], target="native")
    built = ops.load(tmp_path / "dist")
    for name in NAMES:
        calls, answered = comparable(calls_by_name(1000)[name]), 0
        for call in (call for call in calls if call.wanted is not None):
            try:
                got = call.overload(built)(*call.args, **call.kwargs)
            except ops.OpsmithError as error:
                assert re.search("not built for|do not fit", str(error)), str(call)
                continue
            assert_agrees(call, got)
            answered += 1
        assert answered, name


def test_views_share_memory():
    x = np.arange(24.0).reshape(2, 3, 4)
    ops.aten.diagonal(ops.aten.transpose(x, 0, 2), 1)[...] = -1
    wanted = torch.arange(24.0).double().reshape(2, 3, 4)
    wanted.transpose(0, 2).diagonal(1)[...] = -1
    np.testing.assert_array_equal(x, wanted)
    assert not np.shares_memory(ops.aten.reshape(x.T, [-1]), x)
    refused(ValueError, "no view", lambda: ops.aten.view(x.T, [-1]))


def test_numbers_that_are_passed_as_it_runs():
    x = np.random.default_rng(0).standard_normal((4, 3))
    for bounds in ((5,), (0,), (2, 9, 3), (1.5, -1, -0.75)):
        np.testing.assert_array_equal(ops.aten.arange(*bounds), torch.arange(*bounds), strict=True)
    refused(ValueError, "towards its end", lambda: ops.aten.arange(3, 1))
    for p in (2.0, 0.0, 1.5, np.inf):
        wanted = torch.cdist(torch.tensor(x), torch.tensor(x[:2]), p)
        np.testing.assert_allclose(ops.aten._cdist_forward(x, x[:2], p, None), wanted)
    for rows in (x, x[:1], x[:0]):
        np.testing.assert_array_equal(ops.aten.nonzero(rows > 0), np.argwhere(rows > 0))


def test_random_numbers_are_philox_of_the_seed():
    # The first two words that its authors give for a counter and a key of zeros.
    first = ops.aten.rand([1], dtype=np.float64, seed=0)[0]
    assert first == (0x6627E8D5_E169C58D >> 11) / 2**53
    normal = ops.aten.randn([200, 500], seed=7)
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01
    np.testing.assert_array_equal(normal.ravel()[:9], ops.aten.randn([9], seed=7))
    assert abs(np.corrcoef(normal.ravel(), ops.aten.randn([10**5], seed=8))[0, 1]) < 0.01
    assert sorted(ops.aten.randperm(50, seed=1)) == list(range(50))
    result, kept = ops.aten.native_dropout(normal, 0.25, True, seed=3)
    assert abs(kept.mean() - 0.75) < 0.01
    np.testing.assert_allclose(result, normal * kept / 0.75, rtol=1e-6)
