"""Random bodies, with and without opsmith: they agree, or opsmith refuses."""

import collections
import contextlib
import copy
import importlib.util
import warnings

import numpy as np
import pytest
import torch
from drawn_bodies import draw
from support import as_array, in_doubles, interpreted, interpreted_gradients, seeds

import opsmith as ops

SHAPES = [(3, 2), (2, 2), (1, 3), (0, 2), (3, 1), (4, 3)]
DTYPES = ["float32", "float32", "float64", "float64", "int64", "int32"]
BODIES = 20  # for each seed. The first is compiled, and the interpreter runs the others.


def arguments(rng, shape, framework):
    """Halves, on which most arithmetic is exact, and which fall on zeros, ties and knees."""
    shapes = shape, (1, shape[1]) if rng.random() < 0.2 else shape
    tensors = [(rng.integers(-6, 7, x) / 2).astype(rng.choice(DTYPES)) for x in shapes]
    if framework == "torch":
        tensors = [torch.from_numpy(x) for x in tensors]
        tensors = [x.requires_grad_(x.is_floating_point() and rng.random() < 0.7) for x in tensors]
    return tensors, {"k": [0, 1, 3, -2, 0.5, 0.0][rng.integers(6)], "flag": rng.random() < 0.5}


def assert_agrees(got, wanted, note):
    got, wanted = as_array(got), as_array(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * scale, err_msg=note)


def compare(body, operator, tensors, keywords, is_compiled, note):
    """What became of one call."""
    try:
        with warnings.catch_warnings(action="ignore"):
            wanted = body(*(copies := copy.deepcopy(tensors)), **keywords)
    except Exception as error:
        wanted = error
    try:
        run = operator if is_compiled else lambda *x, **k: interpreted(operator, *x, **k)
        got = run(*tensors, **keywords)
    except Exception as error:
        assert isinstance(error, ops.OpsmithError) or isinstance(wanted, Exception), note
        return "both fail" if isinstance(wanted, Exception) else "refused"
    if isinstance(wanted, Exception):  # such as a dtype for which PyTorch has no kernel
        assert isinstance(wanted, TypeError | RuntimeError), f"{wanted!r} was lost: {note}"
        return "allowed"
    assert_agrees(got, wanted, note)
    if getattr(wanted, "requires_grad", False):
        tracked, own = ([x for x in both if x.requires_grad] for both in (tensors, copies))
        weights = torch.arange(wanted.numel(), dtype=wanted.dtype).reshape(wanted.shape) + 1
        try:
            theirs = torch.autograd.grad(wanted, own, weights, materialize_grads=True)
        except RuntimeError:  # PyTorch has no such derivative
            return "agreed"
        if is_compiled:
            ours = torch.autograd.grad(got, tracked, weights, materialize_grads=True)
        else:
            ours = interpreted_gradients(operator, tensors, [weights], **keywords)
        for a, b in zip(ours, theirs, strict=True):
            assert_agrees(a, b, f"a gradient of {note}")
    return "agreed"


def outcomes(seed, spelling, framework, folder, is_compiled=False):
    (path := folder / f"drawn{seed}.py").write_text(source := draw(seed, spelling))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    operator, rng = ops.compile(module.body, framework=framework), np.random.default_rng(seed)
    modes = [contextlib.nullcontext] * 4 + [torch.no_grad, in_doubles] * (spelling == "torch")
    for shape in rng.permutation(SHAPES)[: 2 if is_compiled or framework else None]:
        tensors, keywords = arguments(rng, tuple(shape), spelling)
        mode = modes[rng.integers(len(modes))]
        note = f"{source[source.index('def body') :]}{tensors} {keywords} {mode.__name__}"
        with mode():
            yield compare(module.body, operator, tensors, keywords, is_compiled, note)


@pytest.mark.slow(every=8)
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize(
    ("spelling", "framework"), [("numpy", None), ("torch", None), ("torch", "torch")]
)
def test_drawn_bodies(spelling, framework, seed, tmp_path):
    found = collections.Counter()
    for k in range(BODIES):
        found.update(outcomes(seed * BODIES + k, spelling, framework, tmp_path, k == 0))
    assert found["agreed"] > found["refused"], found
