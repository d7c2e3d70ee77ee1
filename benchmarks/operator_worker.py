"""One library's process for `operators.py`. It checks each case's results, and times it."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import NAMES, Case
from floors import Floor

# Of the largest element. A result is checked against NumPy's or PyTorch's in double precision.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5, "complex64": 1e-5}
# Random or unspecified elements, and those that hang on ties or on the last bit of a step.
UNCOMPARED = re.compile(r"rand|native_dropout")
IN_OWN_PRECISION = re.compile(r"nextafter|histogram|(?<!f)mod|remainder|floor_div|sampl|_to_copy")
FIRST_RESULT_ONLY = re.compile(r"aten.(sort|topk|_embedding_bag)")


def at(ufunc: Any, a: Any, b: Any, c: Any) -> Any:
    result = a.copy()
    ufunc.at(result, b, c)
    return result


def written(function: Any, a: Any, *args: Any, **options: Any) -> Any:
    function(result := a.copy(), *args, **options)
    return result


def filled(a: Any) -> Any:
    a[...] = 1
    return a


def read(views: Any) -> Any:
    return tuple(x + x for x in views) if isinstance(views, list | tuple) else views + views


def function(formula: str, count: int, **names: Any) -> Any:
    helpers = {"at": at, "filled": filled, "read": read, "written": written, "seed": {}}
    names = {"np": np, "torch": torch, "add": np.add, "maximum": np.maximum, **helpers, **names}
    return eval(f"lambda {', '.join(NAMES[:count])}: {formula}", names)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """In memory of PyTorch's own, which is aligned."""
    if array.dtype == "bfloat16":
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor.clone() if array.size == array.base.size else tensor


def as_arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, list | tuple):
        return [array for item in result for array in as_arrays(item)]
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype is torch.bfloat16 else result).detach()
    return [np.asarray(result)]


def with_backward(body: Any, tensors: list[torch.Tensor]) -> Callable[[], Any]:
    def first(result: Any) -> torch.Tensor:
        return result[0] if isinstance(result, tuple) else result

    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    like = first(body(*tensors))
    # Small integers, which every dtype holds. With a period, a softmax's gradient may be all 0.
    steps = torch.randint(-2, 5, like.shape, generator=torch.Generator().manual_seed(0))
    cotangent = torch.empty_like(like).copy_(steps)

    def both() -> Any:
        result = first(body(*tensors))
        found = torch.autograd.grad(result, floats, cotangent, allow_unused=True)
        return result, *(x for x in found if x is not None)

    return both


def built(case: Case, tensors: list[Any], folder: Path) -> Any:
    import opsmith as ops

    with ops.record("case") as recording:
        function(case.formula, len(tensors), aten=ops.aten)(*tensors)
    recording.selection.save(selection := folder / "case.yaml")
    target = "avx2" if "BENCHMARK_AVX2" in os.environ else "native"
    options = "--select", selection, "--target", target, "-o", folder / "dist"
    done = subprocess.run([sys.executable, "-m", "opsmith", "build", *options], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return function(case.formula, len(tensors), aten=ops.load(folder / "dist"))


def ours(case: Case, operands: list[Any], folder: Path) -> Any:
    import opsmith as ops
    from opsmith.backends.cpu import targets

    if "BENCHMARK_AVX2" in os.environ:
        targets.runnable = lambda: targets.X86[:2]
    count = len(operands)
    if case.way == "method":
        return function(case.formula, count, add=ops.add, maximum=ops.maximum)
    if case.way == "built":
        return built(case, operands, folder)
    if case.way == "backend":
        torch.compiler.reset()
        body = function(case.formula, count, aten=torch.ops.aten)
        return torch.compile(body, backend="opsmith", dynamic=False)
    body = function(case.formula, count, aten=ops.aten, seed={"seed": 1})
    return ops.jit(body) if case.way == "jit" else ops.compile(body, name="case")


def prepared(library: str, case: Case, arrays: list[Any], folder: Path) -> Callable[[], Any] | None:
    """None if the library cannot run the case."""
    if library == "numpy":
        return None if case.is_aten else partial(function(case.formula, len(arrays)), *arrays)
    if library == "torch" and (not case.in_torch or any(min(a.strides) < 0 for a in arrays)):
        return None
    on_tensors = library == "torch" or (case.kind in ("aten", "elementwise") and case.is_aten)
    operands = list(map(as_tensor, arrays)) if on_tensors else arrays
    if library == "opsmith":
        body = ours(case, operands, folder)
    else:
        body = function(case.in_torch, len(arrays), aten=torch.ops.aten)
    call = with_backward(body, operands) if case.backward else partial(body, *operands)
    if library == "torch" and not case.is_aten:
        try:
            call()
        except (AttributeError, RuntimeError):  # it has no such function, or not for this dtype
            return None
    return call


def widened(case: Case, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "iub" or IN_OWN_PRECISION.search(case.formula):
        return array
    return array.astype(complex if array.dtype.kind == "c" else float)[...]


def check(case: Case, arrays: list[Any], results: list[Any], answers: list[Any]) -> None:
    count = 1 if FIRST_RESULT_ONLY.match(case.formula) else len(answers)
    tolerance = max([1e-11, *(TOLERANCES.get(x.dtype, 0) for x in case.arrays)])
    for result, wanted in zip(results[:count], answers[:count], strict=True):
        assert result.shape == wanted.shape, f"the shape is {result.shape}, not {wanted.shape}"
        if UNCOMPARED.search(case.formula):
            continue
        if kth := re.search(r"partition\(a, (\d+)", case.formula):  # each side is in any order
            if "argp" in case.formula:
                result, wanted = (np.take_along_axis(arrays[0], x, -1) for x in (result, wanted))
            result, wanted = (np.sort(x[..., : int(kth[1]) + 1]) for x in (result, wanted))
        if "argsort" in case.formula:  # equal elements may come in any order
            axis = int(re.search(r"a, (\d)", case.formula)[1])
            result, wanted = (np.take_along_axis(arrays[0], x, axis) for x in (result, wanted))
        if wanted.dtype.kind in "fc":
            error = max(tolerance, TOLERANCES.get(result.dtype.name, 0))
            error *= np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
            is_near = (np.abs(result - wanted) <= error) | (result == wanted.astype(result.dtype))
            assert (is_near | np.isnan(wanted) & np.isnan(result)).all(), "wrong numbers"
        else:  # a ufunc's methods do not widen integers
            wanted = wanted.astype(result.dtype) if case.way == "method" else wanted
            assert np.array_equal(result, wanted), "wrong numbers"


def seconds(call: Callable[[], Any]) -> float:
    """The least of several runs. Each has enough calls to take a millisecond."""
    times: list[float] = []
    count, began = 1, time.perf_counter()
    while len(times) < 2 or time.perf_counter() - began < 0.01:
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) / count)
        count = max(1, int(1e-3 / times[-1]))
    return min(times)


def serve(library: str, folder: Path, threads: int) -> None:
    """Answers each case's number with its seconds, or the floor's, or with what went wrong."""
    np.seterr(all="ignore")
    cases, answer = pickle.loads((folder / "cases").read_bytes()), folder / "answer"
    held = None
    for line in sys.stdin:
        index, wants_floor = json.loads(line)
        try:
            if index != held:
                held, case, rng = index, cases[index], np.random.default_rng(index)
                arrays = [array.make(rng) for array in case.arrays]
                call = prepared(library, case, arrays, folder)
                if library == "opsmith":
                    results = as_arrays(call())
                    check(case, arrays, results, pickle.loads(answer.read_bytes()))
                elif library == ("torch" if case.is_aten else "numpy"):
                    wide = prepared(library, case, [widened(case, x) for x in arrays], folder)
                    answer.write_bytes(pickle.dumps(as_arrays(wide())))
            if wants_floor:
                moved = (max(64, sum(x.nbytes for x in side)) for side in (arrays, results))
                lanes = case.products and case.products * arrays[0].itemsize
                reply = Floor(*moved, lanes, threads).seconds(seconds)
            else:
                reply = seconds(call) if call else float("inf")
        except Exception as error:
            reply = f"{library}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
