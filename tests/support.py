import contextlib
import ctypes
import mmap
import os
import pickle
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest

import opsmith as ops
from opsmith.errors import error_like
from opsmith.frontend.registry import ADAPTERS, framework_of
from opsmith.ir import dtypes, sizes
from opsmith.ir.interpret import interpret
from opsmith.operators.engine.arguments import Operand
from opsmith.operators.engine.backward import Unused, backward_of
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.operator import engine_of

bfloat16 = ml_dtypes.bfloat16
DTYPES = [dtype.name for dtype in dtypes.ALL]
INTEGERS = [dtype.name for dtype in dtypes.ALL if dtype.is_integer]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
nan, inf = np.nan, np.inf


def seeds(count):
    """`make sweep` multiplies each random test's seeds."""
    return range(count * int(os.environ.get("SWEEP", "1")))


def kind(dtype):
    return dtypes.as_dtype(dtype).kind


def specials(dtype):
    """The values where operations go wrong."""
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) in "iu":
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, info.min + 1, info.max - 1]
        return np.array([v for v in (*near, info.min, info.max) if v >= info.min], dtype)
    if kind(dtype) == "c":
        parts = [0.0, -0.0, 0.5, -1.0, 1.0, 3.25, -7.0]
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100]
    sizes = [float(size) for size in (*sizes, info.max, inf)]
    return np.array([*sizes, *(-size for size in sizes), nan]).astype(dtype)


def random_array(rng, shape, dtype):
    if kind(dtype) == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind(dtype) in "iu":
        return np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    values = rng.uniform(-3, 3, shape) + (
        1j * rng.uniform(-3, 3, shape) if kind(dtype) == "c" else 0
    )
    return np.asarray(values).astype(dtype)


if sys.platform == "win32":

    def _forbid(address, size):
        no_access, earlier = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(
            address, size, no_access, ctypes.byref(earlier)
        )

else:
    _LIBC = ctypes.CDLL(None)

    def _forbid(address, size):
        assert _LIBC.mprotect(address, size, 0) == 0


def guarded(array, at_end):
    """A copy with the same strides, whose lowest or highest byte is next to a forbidden page."""
    page, (low, high) = mmap.PAGESIZE, np.lib.array_utils.byte_bounds(array)
    high = high if array.size else low
    room = -(low - high) // page * page + page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (0, page + room):
        _forbid(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(page))
    at_end = at_end or not array.size
    offset = page + (room - (high - low)) * at_end + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...] = array
    return copy


def scrambled(rng, array):
    """The same values in a random layout: permuted, strided, reversed or misaligned."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3], array.ndim)
    shape = [array.shape[d] * abs(steps[d]) + int(rng.integers(2)) for d in order]
    offset = int(rng.choice([0, 0, 1]))
    raw = np.zeros(int(np.prod(shape)) * array.itemsize + offset, np.uint8)
    base = raw[offset:].view(array.dtype).reshape(shape).transpose(np.argsort(order))
    view = base[(..., *(slice(None, None, step) for step in steps))]
    view = view[(..., *(slice(size) for size in array.shape))]
    view[...] = array
    return guarded(view, rng.integers(2)) if not offset else view


def assert_same(got, wanted, ulps=0, signs=True, note=""):
    """Equal dtype and shape, and values within `ulps`, with NaN, infinities and -0.0 in place."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    if kind(got.dtype) in "biu":
        return np.testing.assert_array_equal(got, wanted, err_msg=note)
    info = ml_dtypes.finfo(got.dtype)
    wide = np.complex128 if kind(got.dtype) == "c" else np.float64
    with np.errstate(all="ignore"):
        got, wanted = got.astype(wide), wanted.astype(wide)
    rtol, atol = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=note)
    if signs and wide is np.float64:
        zero = (wanted == 0) & (got == 0)
        np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(wanted[zero]), err_msg=note)


def all_of(functions, arity):
    """One operator that returns every function's result, which takes one compile."""
    if arity == 1:
        return ops.ufunc(lambda x: tuple(function(x) for function in functions))
    return ops.ufunc(lambda x, y: tuple(function(x, y) for function in functions))


def python_command(script):
    return [sys.executable, "-c", "import numpy as np, opsmith as ops\n" + textwrap.dedent(script)]


def run_python(script, **environment):
    done = subprocess.run(
        python_command(script),
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def refused(kind, message, call):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, ops.OpsmithError)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


def run(*command, fails=False, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails and "Traceback" not in done.stderr, (
        done.stdout + done.stderr
    )
    return done.stdout + done.stderr


def cli(*arguments, **options):
    return run(sys.executable, "-m", "opsmith", *arguments, **options)


def wrapper(folder, commands):
    """A compiler that runs these shell commands first."""
    path = folder / "my compiler"
    path.write_text(f'#!/bin/sh\n{commands}\nexec g++ "$@"\n')
    path.chmod(0o755)
    return str(path)


def as_engine(operator):
    return operator if isinstance(operator, GraphEngine) else engine_of(operator)


def interpreted(operator, *args, **keywords):
    """A call that the interpreter runs, which tests the front end and compiles nothing."""
    own = as_engine(operator).current().for_caller(args)
    tensors, keywords = own.plain(*own.definition.bind(args, keywords))
    given = zip((*tensors, *keywords.values()), own.described(tensors, keywords), strict=True)
    arrays = [as_array(x) for x, argument in given if isinstance(argument, Operand)]
    if isinstance(own, FunctionEngine):
        traced = own.traced_for(tensors, keywords)
        known = traced.domain.values([array.shape for array in arrays])
        for requirement in traced.requirements:
            if sizes.substitute(requirement.violation, known):
                raise error_like(requirement.kind, requirement.message)
    results = interpret(own.graph_for(tensors, keywords), arrays)
    return own.packed(tuple(results) if len(results) > 1 else results[0])


def interpreted_gradients(operator, tensors, cotangents, unused=Unused.ZEROS, **keywords):
    """Those of PyTorch's tensors that need one."""
    wanted = tuple(k for k, x in enumerate(tensors) if getattr(x, "requires_grad", False))
    backward = backward_of(
        engine_of(operator).for_caller(tensors), wanted, len(cotangents), unused=unused
    )
    found = interpreted(backward, *tensors, *cotangents, **keywords)
    return found if isinstance(found, tuple) else (found,)


def as_array(thing):
    if framework_of(thing):
        return ADAPTERS["torch"].to_array(thing.detach())
    return np.asarray(thing)


@contextlib.contextmanager
def in_doubles():
    torch = sys.modules["torch"]
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
