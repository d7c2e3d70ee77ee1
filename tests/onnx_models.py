"""Small ONNX models in ONNX's text form, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx_suite import compiled

from opsmith.backends.cpu.backend import CPU

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def model(inputs, nodes, opset=21, outputs="y", **weights):
    """`; ` parts the nodes. A list is an int64 vector, and a Python float is a float32."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    body = nodes.replace("; ", "\n").replace("ms.", "com.microsoft.")
    found = onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {body} }}")
    for name, x in weights.items():
        array = np.asarray(x, np.float32 if type(x) is float else None)
        found.graph.initializer.append(numpy_helper.from_array(array, name))
    return found


def expected(proto, arrays):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # each thread of a quantised LSTM has a scale of its own
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {x.name: a for x, a in zip(proto.graph.input, arrays, strict=True)})


def assert_agree(got, wanted):
    for a, b in zip(map(np.asarray, got), wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, 1e-4, 2e-5 * np.abs(b).max(initial=0))
        else:
            np.testing.assert_array_equal(a, b)


def check(proto, *calls):
    """One trace must serve all of the calls."""
    own = compiled(proto)
    for call in calls:
        arrays = list(map(np.asarray, call if isinstance(call, tuple) else [call]))
        assert_agree(own.run(arrays), expected(proto, arrays))
    return own


def steps(own):
    return own._engine.plan(own._engine.tracer.any_traced(), (), CPU).steps


def kernels(own):
    return [step.label for step in steps(own)]
