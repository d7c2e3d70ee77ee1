"""The built-in operators that are not pointwise, against PyTorch on its own samples."""

import os
import random

import numpy as np
import pytest
import torch
from aten_calls import FUNCTIONAL, POINTWISE, UNCOMPARED, calls_by_name
from support import interpreted
from torch.utils import _pytree as trees

import opsmith as ops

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


@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    calls = calls_by_name(1000 if IS_SWEEP else 12).get(name, [])
    assert calls
    valid = [call for call in calls if call.wanted is not None]
    random.Random(0).shuffle(valid)
    for call in [*valid[: 300 if IS_SWEEP else 8], *(x for x in calls if x.wanted is None)]:
        check(call, in_a_body)
    for call in valid[: 4 if IS_SWEEP else FUNCTIONAL[name].is_view]:
        check(call, directly)
