"""Runs ONNX's own node tests, from the installed package: `onnx_suite.py [PATTERN] [OPTION...]`.

It counts those that pass, those that are refused and those that are wrong, and fails if any is
wrong. `--runtime` counts ONNX Runtime's too. `--built` runs them as a build sees a model: the first
input's sizes are dynamic, and the others are its weights.
"""

import copy
import os
import re
import sys
import warnings
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import opsmith as ops
from opsmith.frameworks.onnx.backend import Compiled
from opsmith.frameworks.onnx.files import every_node
from opsmith.frameworks.onnx.model import OnnxModel

_LEFT_OUT = [
    n for name, n in TensorProto.DataType.items() if re.search(r"STRING|T[246]($|E)", name)
]

# What they expect is not what their graphs give. ONNX Runtime fails them too.
DISPUTED = {
    r"logsoftmax_small.*float(32|64).*expanded": "they take log(1 + 3e-8) in float32, or the like",
    r"dft_inverse": "they expect the rounding errors of a float32 FFT where the result is 0",
    r"averagepool_3d_dilations_large.*is_1.*True": "it counts taps beyond the padding",
}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {x.name: x for x in load_model_tests(kind="node")}


def is_in_scope(case):
    """It has no strings, sequences, optionals, training, or types under 8 bits."""
    graph = case.model.graph
    types = [x.type for x in (*graph.input, *graph.output)]
    if any(not x.HasField("tensor_type") or x.tensor_type.elem_type in _LEFT_OUT for x in types):
        return False
    operators = " ".join(f"{x.domain} {x.op_type}" for x in every_node(graph))
    return not re.search(r"training|(?<!Reverse)Sequence|Optional", f"{case.name} {operators}")


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x


def compare(got, wanted, case, cancels=0):
    """`cancels` is a further tolerance, relative to the largest element."""
    assert len(got) == len(wanted)
    for a, b in zip(map(np.asarray, got), map(np.asarray, wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{a.shape} {a.dtype}, {b.shape} {b.dtype}"
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        elif not any(x.op_type.startswith(("Random", "Bernoulli")) for x in case.model.graph.node):
            # The suite's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if b.dtype.name == "bfloat16" else case.rtol
            a, b = a.astype(float), b.astype(float)
            atol = case.atol + cancels * np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol, atol)


def run(backend, case):
    prepared = backend.prepare(case.model)
    for inputs, wanted in case.data_sets:
        compare(prepared.run(list(map(_array, inputs))), list(map(_array, wanted)), case)


def compiled(proto, strict=False):
    """For all the sizes that it declares."""
    return Compiled(OnnxModel(Path("a model"), strict, os.uname().machine, proto))


def run_as_built(case):
    model, (inputs, wanted) = copy.deepcopy(case.model), case.data_sets[0]
    arrays, graph = list(map(_array, inputs)), model.graph
    if not all(isinstance(x, np.ndarray | np.generic) for x in arrays):
        raise ops.errors.TraceError("its inputs are not all tensors")
    for declared, x in zip(graph.input[1:], arrays[1:], strict=True):
        graph.initializer.append(numpy_helper.from_array(np.asarray(x), declared.name))
    for d, size in enumerate(graph.input[0].type.tensor_type.shape.dim if arrays else ()):
        if size.dim_value > 1:
            size.dim_param = f"n{d}"
    got = compiled(model).run(list(map(np.asarray, arrays[:1])))
    # A transform of any length is by Bluestein's method, whose zeros are not exact.
    compare(got, list(map(_array, wanted)), case, 1e-6 * ("dft" in case.name))


def outcome(case, check, refusal):
    try:
        check(case)
    except AssertionError as error:
        reason = next((x for name, x in DISPUTED.items() if re.search(name, case.name)), None)
        return ("disputed", reason) if reason else ("wrong", error)
    except refusal as error:
        return "refused", error
    except Exception as error:
        return "crashed", repr(error)
    return "passed", ""


def main(words):
    pattern = next((x for x in words if x[0] != "-"), "")
    ours = run_as_built if "--built" in words else partial(run, ops.onnx.Backend)
    backends = {"opsmith": (ours, ops.OpsmithError)}
    if "--runtime" in words:
        import onnxruntime
        from onnxruntime.backend.backend import OnnxRuntimeBackend

        onnxruntime.set_default_logger_severity(4)
        backends["ONNX Runtime"] = partial(run, OnnxRuntimeBackend), Exception
    failed = False
    for name, backend in backends.items():
        counts = defaultdict(lambda: [0, 0])
        for case in (x for x in cases().values() if re.search(pattern, x.name)):
            how, error = outcome(case, *backend)
            for own in (how, "tests"):
                counts[own][0] += is_in_scope(case)
                counts[own][1] += 1
            if name == "opsmith" and how != "passed" and (is_in_scope(case) or how != "refused"):
                print(f"{how}: {case.name}: {' '.join(str(error).split())[:300]}", flush=True)
                failed |= how in ("wrong", "crashed")
        print(f"{name}, on onnx {onnx.__version__}'s tests in scope, and on all:")
        print(*(f"  {how}: {a}, {b}" for how, (a, b) in sorted(counts.items())), sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
