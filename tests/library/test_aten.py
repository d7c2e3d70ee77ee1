"""`ops.aten` against PyTorch eager, on NumPy arrays."""

import itertools
import zlib

import numpy as np
import pytest
import torch
from support import assert_same, kind, random_array, refused, run_python, scrambled, seeds, specials

import opsmith as ops

DTYPES = ["float32", "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64"]
DTYPES += ["complex64"]
# Each operator meets float32 and a few others. `make sweep` tries every dtype.
SAMPLES = len(seeds(2))
FUNCTIONAL = [schema for schema in ops.aten.schemas if schema.kind == "functional"]
GROUPS = {group.label: group for group in ops.aten._catalog.groups}
POINTWISE = [s for s in FUNCTIONAL if GROUPS[str(s.name)].has_tag("pointwise")]
COMPLEX = "abs add sub rsub mul div neg eq ne exp log sqrt where clone reciprocal masked_fill"


def to_torch(x):
    if not isinstance(x, np.ndarray):
        return getattr(torch, x.name) if isinstance(x, np.dtype) else x
    # A conversion would change the sign of a NaN.
    bits = x.view("int16") if x.dtype == "bfloat16" else x
    return torch.from_numpy(bits.copy()).view(getattr(torch, x.dtype.name))


def to_numpy(t):
    name = str(t.dtype).removeprefix("torch.")
    return (t.float() if name == "bfloat16" else t).numpy().astype(name)


def overload(namespace, name):
    return getattr(getattr(namespace, name.operator), name.overload or "default")


def eager(name, args, kwargs, wide=False):
    def convert(x):
        t = to_torch(x)
        return t.double() if wide and isinstance(t, torch.Tensor) and t.dtype != torch.bool else t

    result = overload(torch.ops.aten, name)(
        *map(convert, args), **{k: convert(v) for k, v in kwargs.items()}
    )
    return [to_numpy(t) for t in (result if isinstance(result, tuple) else [result])]


def compare(name, args, kwargs=None, scale=0):
    """Returns False if PyTorch refuses the call."""
    kwargs = kwargs or {}
    try:
        wanted = eager(name, args, kwargs)
    except (RuntimeError, TypeError, IndexError):
        return False
    got = overload(ops.aten, name)(*args, **kwargs)
    note = f"{name} of {[getattr(a, 'dtype', a) for a in args]} {kwargs}"
    # PyTorch rounds some steps early, so a result may also be near its float64 one.
    exact = eager(name, args, kwargs, wide=True) if kind(wanted[0].dtype) == "f" else wanted
    for ours, theirs, best in zip(
        got if isinstance(got, tuple) else [got], wanted, exact, strict=True
    ):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), note
        if kind(ours.dtype) in "biu":
            assert_same(ours, theirs, note=note)
            continue
        info = torch.finfo(to_torch(ours.dtype))
        limits = {"rtol": 6 * info.eps, "atol": info.tiny + scale * info.eps, "equal_nan": True}
        with np.errstate(all="ignore"):
            ours, theirs, best = (
                np.asarray(x).astype(ours.dtype).astype(np.promote_types(ours.dtype, "f8"))
                for x in (ours, theirs, best)
            )
            close = np.isclose(ours, theirs, **limits) | np.isclose(ours, best, **limits)
        inputs = [
            np.broadcast_to(a, close.shape)[~close] for a in args if np.shape(a) == close.shape
        ]
        assert close.all(), f"{note}: {ours[~close]} is not {theirs[~close]} at {inputs}"
    return True


def dtypes_for(schema):
    rng = np.random.default_rng(zlib.crc32(str(schema).encode()))
    return rng, ["float32", *rng.permutation(DTYPES[1:]).tolist()]


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("schema", POINTWISE, ids=lambda schema: str(schema.name))
def test_pointwise(schema):
    (rng, dtypes), name, compared = dtypes_for(schema), schema.name.operator, 0
    cancels = name in "add sub rsub lerp addcmul addcdiv gelu remainder logaddexp".split()
    for dtype in dtypes:
        if compared == SAMPLES or (dtype == "complex64" and name not in COMPLEX.split()):
            continue
        edges, count, args, kwargs = specials(dtype), itertools.count(), [], {}
        if (
            name in ("lerp", "addcmul", "addcdiv", "div", "remainder", "fmod")
            and kind(dtype) == "f"
        ):
            size = np.abs(edges.astype("f8"))
            edges = edges[~((size > 1000) & (size < np.inf)) & ~((size > 0) & (size < 0.01))]
        for argument in schema.arguments:
            if argument.name in ("condition", "mask"):
                value = rng.random((len(edges), len(edges) + 3)) < 0.5
            elif argument.name == "value" and argument.type.has_tensors:
                value = random_array(rng, (), dtype)
            elif argument.type.has_tensors:
                grid = np.meshgrid(edges, edges)[next(count) % 2]
                value = np.hstack([grid, random_array(rng, (len(edges), 3), dtype)])
                if kind(dtype) in "biu" and name in ("div", "remainder", "fmod") and args:
                    value[(value == 0) | (value == -1)] = 1  # PyTorch would trap
                value = scrambled(rng, value)
            elif argument.type.base == "Scalar":
                value = {"min": 1, "min_val": 1}.get(argument.name, 3)
                value *= 0.25 if kind(dtype) in "fc" else 1
            else:
                value = {"rounding_mode": str(rng.choice(["floor", "trunc"])), "decimals": 1}
                value = {**value, "approximate": "tanh"}.get(argument.name)
            kwargs.update({argument.name: value}) if argument.keyword_only else args.append(value)
        compared += compare(schema.name, args, kwargs, scale=20 * cancels)
    assert compared


CALLS = {
    "dim": [1, -1, 0, [0, 2], [], None],
    "keepdim": [False, True],
    "unbiased": [False, True],
    "correction": [None, 0, 2],
    "dtype": [None, None, np.dtype("float64")],
    "half_to_float": [False],
    "normalized_shape": [[19]],
    "eps": [1e-3],
    "cudnn_enable": [False],
    "beta": [0, 2],
    "alpha": [1, 3],
}
SHAPES = {
    "prod": [(2, 2, 3)],
    "cumprod": [(2, 2, 3)],
    "mm": [(5, 7), (7, 19)],
    "bmm": [(2, 5, 7), (2, 7, 19)],
    "matmul": [(2, 5, 7), (7,)],
    "addmm": [(19,), (5, 7), (7, 19)],
    "linear": [(2, 5, 7), (19, 7), (19,)],
}


# test_core_aten.py has the rest, on PyTorch's samples.
FOLDS = """sum prod mean amax amin max min argmax argmin any all var std var_mean logsumexp cumsum
    cumprod softmax _softmax log_softmax _log_softmax layer_norm native_layer_norm rms_norm"""
REDUCTIONS = [s for s in FUNCTIONAL if s.name.operator in (*FOLDS.split(), *SHAPES)]


@pytest.mark.slow(every=4)
@pytest.mark.parametrize(
    "schema", [s for s in REDUCTIONS if s not in POINTWISE], ids=lambda schema: str(schema.name)
)
def test_reductions_and_products(schema):
    (rng, dtypes), name, compared = dtypes_for(schema), schema.name.operator, 0
    for dtype in [dtype for dtype in dtypes if dtype != "complex64" for _ in range(6)]:
        shapes = iter(SHAPES.get(name, [(3, 4, 19), (19,), (19,)]))
        values = {
            a.name: scrambled(rng, random_array(rng, next(shapes), dtype))
            if a.type.has_tensors
            else CALLS[a.name][rng.integers(len(CALLS[a.name]))]
            for a in schema.arguments
        }
        if "self" in values and kind(dtype) == "f" and rng.random() < 0.5:
            # PyTorch's one-pass mean turns an infinity into NaN.
            values["self"].flat[5] = np.nan if name == "var_mean" else rng.choice([np.nan, np.inf])
        args = [values.pop(a.name) for a in schema.arguments if not a.keyword_only]
        if compared < 2 * SAMPLES and not (name.endswith("prod") and dtype.endswith("16")):
            compared += compare(schema.name, args, values, scale=60)
    assert compared


@pytest.mark.parametrize("a", ["bool", "uint8", "int32", "bfloat16", "float32"])
def test_promotion(a):
    x = np.arange(1, 4).astype(a)
    others = [2, -1, 0.5, 1j, np.array(2.5), np.array(300), np.float16([2]), np.int8([2])]
    for other in others[a == "bfloat16" :: 1 + (a == "bfloat16") * 3]:
        assert compare(ops.aten.mul.Tensor.schema.name, [x, other])
    assert compare(ops.aten.add.Tensor.schema.name, [np.float32([1]), x], {"alpha": 100})
    assert compare(ops.aten.div.Tensor.schema.name, [x, 2])


def test_every_variant_writes_where_its_schema_says():
    x, y, out = np.float32([1, 4]), np.float32([2, 2]), np.zeros(2)
    assert ops.aten.add(x, y, alpha=2, out=out) is out and out.tolist() == [5, 8]
    assert ops.aten.pow_(x, 2) is x and ops.aten.pow(2, y).tolist() == [4, 4]
    assert ops.aten.gt_(x, y) is x and x.tolist() == [0, 1]
    values, indices = np.zeros((), "f4"), np.zeros((), "i8")
    assert ops.aten.max(x, 0, max=values, max_values=indices)[1] is indices and indices == 1
    z = np.arange(1.0, 6)
    ops.aten.mul(z[:-1], 10, out=z[1:])
    assert z.tolist() == [1, 10, 20, 30, 40]
    assert ops.aten.addmm([[np.nan]], [[2.0, 3]], [[4.0], [5]], beta=0) == 23
    refused(TypeError, "cannot cast", lambda: ops.aten.div_(np.int32([1]), 2))
    refused(ValueError, "broadcast", lambda: ops.aten.add(x, z))
    refused(ValueError, "shape", lambda: ops.aten.add_(x, np.ones((2, 2), "f4")))


def test_it_needs_no_torch():
    script = "import sys; print(ops.aten.relu(np.ones(1)), 'torch' in sys.modules)"
    assert run_python(script) == "[1.] False\n"
