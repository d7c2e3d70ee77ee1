"""Counts the samples of PyTorch's OpInfo that opsmith refuses, and checks the others.

Each sample is traced and run in the interpreter, with its gradient, so nothing is compiled.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter

import numpy as np
import torch
from programs import interpreted_jit
from special_points import call_of
from support import as_array, interpreted, interpreted_gradients
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode
from torch_samples import op_db

import opsmith as ops
from opsmith.operators.engine.backward import Unused

# Decompositions of matrices, and what PyTorch computes from one, such as an inverse.
MATRICES = re.compile(
    r"svd|cholesky|qr|eig|lu_|linalg_lu|ldl|solve|lstsq|inv_ex|pinv|linalg_(slog)?det|householder"
)
# Their elements are not a function of their arguments.
UNSET = ("empty", "new_empty", "resize")
# PyTorch leaves open which of equal elements these take.
UNSTABLE = ("topk", "kthvalue", "median", "nanmedian", "mode")
# In float32, PyTorch's own gradients of some samples are mostly rounding error.
NOISY = ("layer_norm", "logcumsumexp")
WAYS = {
    "torch": ops.compile(framework="torch"),
    "compile": ops.compile,
    "jit": ops.jit,
}


class Scope(TorchDispatchMode):
    """Notes whether a call decomposes a matrix, makes a sparse tensor or draws random numbers."""

    is_left_out = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        state, result = torch.get_rng_state(), func(*args, **(kwargs or {}))
        self.is_left_out |= (
            bool(MATRICES.search(re.sub(r"sqr|[eg]lu_|ilu_|weig|resolve", "", func.name())))
            or not torch.equal(state, torch.get_rng_state())
            or any(getattr(x, "is_sparse", False) for x in trees.tree_leaves(result))
        )
        return result


def in_scope(call):
    try:
        with Scope() as scope:
            call.body(*copies(call))
    except AssertionError:  # it needs a GPU
        return False
    return not scope.is_left_out


def copies(call):
    """Some samples write to their tensors."""
    return [x.detach().requires_grad_() if x.requires_grad else x.clone() for x in call.tensors]


def assert_agrees(got, wanted, note):
    got = as_array(got)
    wanted = as_array(wanted.resolve_conj().resolve_neg().to_dense().clone())
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    if note.startswith(UNSET):
        return None
    if wanted.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, wanted, err_msg=note)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale, err_msg=note)


def check(call, way):
    """Raises an OpsmithError if it is refused, and an AssertionError if it differs from PyTorch."""
    operator, ours, theirs = WAYS[way](call.body), copies(call), copies(call)
    if way == "jit":
        ours = [x.detach() for x in ours]
    got = interpreted_jit(operator)(*ours) if way == "jit" else interpreted(operator, *ours)
    wanted = call.body(*theirs)
    for a, b in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
        if isinstance(b, torch.Tensor):
            assert_agrees(a, b, call.name)
        else:
            assert a == b, call.name
    for a, b in zip(ours, theirs, strict=True):
        assert_agrees(a, b, f"an argument of {call.name}")
    tracked = [k for k, x in enumerate(wanted) if getattr(x, "requires_grad", False)]
    if not tracked or way == "jit":
        return
    weights = [torch.testing.make_tensor(x.shape, dtype=x.dtype, device="cpu") for x in wanted]
    results, seeds = ([both[k] for k in tracked] for both in (wanted, weights))
    inputs = [x for x in theirs if x.requires_grad]
    gradients = torch.autograd.grad(results, inputs, seeds, allow_unused=True)
    found = interpreted_gradients(operator, ours, weights, Unused.MARKED)
    for a, b in zip(found, gradients, strict=True):
        # PyTorch rewrites a matrix's power of 0 as a constant, before we see it.
        if b is None or ("matrix_power" in call.name and not b.any()):
            assert not a.any(), f"a gradient of {call.name}"
        else:
            assert_agrees(a, b, f"a gradient of {call.name}")


def samples(info, integers=False):
    real = torch.float64 if info.name.endswith(NOISY) else torch.float32
    dtypes = (torch.int64,) if integers else (real, torch.int64, torch.complex64)
    dtype = next((x for x in dtypes if x in info.supported_dtypes("cpu")), None)
    if dtype is None or (integers and info.name in UNSTABLE):
        return
    tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    yield from info.sample_inputs("cpu", dtype, requires_grad=tracked)


def outcome(call, way):
    try:
        check(call, way)
    except ops.OpsmithError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the operators' names")
    parser.add_argument("--most", type=int, help="draw so many of each operator's samples")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--integers", action="store_true", help="take the samples in int64")
    options, total, counts = parser.parse_args(), 0, Counter()
    warnings.simplefilter("ignore")
    for info in (x for x in op_db if re.search(options.pattern, x.full_name)):
        calls = [call_of(info, sample) for sample in samples(info, options.integers)]
        calls = [call for call in calls if call and in_scope(call)]
        total += len(calls)
        rng = random.Random(f"{options.seed}{info.full_name}")
        drawn = rng.sample(calls, min(len(calls), options.most or len(calls)))
        for way in options.ways:
            found = [outcome(call, way) for call in drawn]
            for kind, count in Counter(kind for kind, _ in found).items():
                counts[way, kind] += (share := count * len(calls) / len(drawn))
                if kind != "right":
                    why = " ".join(next(x for own, x in found if own == kind).split())[-300:]
                    print(f"{kind} {way} {info.full_name} {share:.0f}/{len(calls)}: {why}")
        sys.stdout.flush()
    for way in options.ways:
        refused, wrong = counts[way, "refused"], counts[way, "wrong"]
        print(f"{way}: of {total} samples, {refused / total:.1%} refused and {wrong:.0f} wrong")
    return any(counts[way, "wrong"] for way in options.ways)


if __name__ == "__main__":
    sys.exit(main())
