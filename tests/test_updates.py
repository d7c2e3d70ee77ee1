"""Augmented assignment in a body of whole tensors: NumPy's result, or a refusal."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same

import opsmith as ops

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def centre(y):
    y -= y.max(-1, keepdims=True)
    return y


def body(text):
    lines = ["def f(a):", "y = a * 2", *text.split("; ")]
    scope = {"np": np, "ops": ops, "centre": centre, "F": F}
    exec("\n ".join(lines), scope)
    return scope["f"]


@pytest.mark.parametrize(
    "text",
    [
        "y += a; y *= y; y /= 2; y -= y[:1]; return y",
        "z = y.copy(); z += 1; return y - z",
        "z = a * 2; z += 1; return y - z",
        "z = y.flatten(); z += 1; return y",
        "z = +y; y += 1; return z",
        "z = y[[0, 1]]; z += 1; return y",
        "z = ops.concat([y]); z += 1; return y",
        "s = y[0, 1]; y -= s; return y + s",
        "s = t = y.sum(); s += y; return s + t",
        "z = y; y += 1; return y.reshape(z.shape)",
        "q, k = np.split(y, 2, axis=1); q *= 3; return q + k",
        "q, k = y[:, ::2], y[:, 1::2]; q *= 3; k += q; return q + k",
        "q, k, *_ = y; q *= 3; return q + k",
        "return centre(y)",
        "z = y.astype('float32'); z += 1; return y",
        "m = np.zeros(6, 'float32'); for i in range(3): m[i] = 1;y = y + a * m\n return y",
        "y += a.astype('float64'); return y",
        "y = y.astype('int8'); y += a.astype('int64') * 5; return y",
        "if a.sum() > 0: y += 1\n else: y -= 1\n return y",
    ],
)
def test_an_update_gives_numpys_result(text):
    assert_same(ops.compile(body(text))(X), body(text)(X))


@pytest.mark.parametrize(
    "text",
    [
        "z = y; z += 1; return y",
        "z = y[0]; z += 1; return y",
        "z = y.T; y *= 2; return z + 1",
        "z = np.reshape(y, -1)[2:]; z += 1; return y.sum()",
        "z = ops.flip(y); z += 1; return y",
        "for row in y: row /= row.sum()\n return y",
        "q, k = y[1:], y[:-1]; q += 1; return k",
        "q, k = y[0], y[:, 0]; q += 1; return k",
        "centre(y); return y",
        "z = y.astype('float32', copy=False); z += 1; return y",
        "z = a; z += 1; return a",
        "z = y; if a.sum() > 0: y += 1\n return z",
    ],
)
def test_an_outdated_tensor_is_refused(text):
    with pytest.raises(ops.OpsmithError, match=r":\d+: this updates a tensor in place"):
        ops.compile(body(text))(X)


def test_branches_that_are_merged_where_they_end():
    def fine(a):
        y = a * 2
        for limit in (0, 1000):
            if a.sum() > limit:
                y += 1
        return y

    def outdated(a):
        y = z = a * 2
        if a.sum() > 0:
            z = y
            y += 1
        return z

    assert_same(ops.compile(fine)(X), fine(X))
    with pytest.raises(ops.OpsmithError, match="in place"):
        ops.compile(outdated)(X)


def test_an_operator_leaves_its_arguments_alone():
    inner, x = ops.compile(centre), X.copy()
    assert_same(ops.compile(lambda a: inner(a) + a)(x), centre(X.copy()) + X)
    assert_same(x, X)


def test_torchs_inplace_flag():
    x = torch.from_numpy(X - 9)
    fine = body("z = y.T.contiguous(); z += 1; return F.relu(y, inplace=True) + z.T")
    assert torch.equal(ops.compile(fine)(x), fine(x))
    aliases = (
        f"z = y.{view}; z += 1; return y" for view in ("view(-1)", "contiguous()", "float()")
    )
    for text in ("F.relu(y, inplace=True); return y", *aliases):
        with pytest.raises(ops.OpsmithError, match="in place"):
            ops.compile(body(text))(x)
