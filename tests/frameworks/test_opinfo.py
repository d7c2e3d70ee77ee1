"""PyTorch's own samples of its operators, through `framework="torch"`, with their gradients."""

import contextlib
import itertools
import os
import warnings

import numpy as np
import pytest
import torch
from special_points import OPERATORS, call_of, padded
from support import as_array, interpreted, interpreted_gradients

import opsmith as ops
from opsmith.errors import TraceError
from opsmith.operators.engine.backward import Unused

IS_SWEEP = "SWEEP" in os.environ


def assert_agrees(got, wanted, note):
    wanted = as_array(wanted.resolve_conj().resolve_neg().to_dense().clone())
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    if wanted.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, wanted, err_msg=note)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale, err_msg=note)


def agrees(info, sample):
    """False if the sample is refused."""
    if (call := call_of(info, sample)) is None:
        return False
    body, tensors = call.body, call.tensors
    operator, note = ops.compile(body, framework="torch"), str(sample)
    try:
        got = interpreted(operator, *tensors)
    except ops.OpsmithError:
        return False
    wanted = body(*tensors)
    for a, b in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
        assert_agrees(a, torch.as_tensor(b), note)
    if tracked := [k for k, x in enumerate(wanted) if getattr(x, "requires_grad", False)]:
        weights = [torch.testing.make_tensor(x.shape, dtype=x.dtype, device="cpu") for x in wanted]
        results, seeds = ([both[k] for k in tracked] for both in (wanted, weights))
        inputs = [x for x in tensors if x.requires_grad]
        theirs = torch.autograd.grad(results, inputs, seeds, allow_unused=True)
        with contextlib.suppress(TraceError):
            ours = interpreted_gradients(operator, padded(tensors), weights, Unused.MARKED)
            for a, b in zip(ours, theirs, strict=True):
                assert b is not None or not a.any(), f"a gradient of {note}"
                if b is not None:
                    assert_agrees(a, b, f"a gradient of {note}")
    return True


def outcomes(info, most):
    # Small integers tie, and PyTorch leaves open which of them `topk` takes.
    # In float32, PyTorch's gradient of one normalised element is its own rounding error.
    real = torch.float64 if info.name.endswith("layer_norm") else torch.float32
    for dtype in (real, torch.int64)[: 1 if info.name == "topk" else 2]:
        if dtype in info.supported_dtypes("cpu"):
            tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = info.sample_inputs("cpu", dtype, requires_grad=tracked)
            with warnings.catch_warnings(action="ignore"):
                yield from (agrees(info, sample) for sample in itertools.islice(samples, most))


@pytest.mark.parametrize("share", range(16 if IS_SWEEP else 2))
def test_samples(share):
    found = [x for info in OPERATORS[share::16] for x in outcomes(info, 40 if IS_SWEEP else 2)]
    assert sum(found) > len(found) / 5
