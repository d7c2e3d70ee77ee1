"""Runs an ONNX model elsewhere, to have results that a build can be compared with."""

import math
import textwrap
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from opsmith.frameworks.onnx import files, narrow_types
from opsmith.ir.structural import Array
from opsmith.models.model import Difference, Example, NoExample, Rounding

_LEAST_TOLERANCE = 1e-3  # of a result's norm
_LEAST_SIZE = 1e-2  # smaller elements may be all that cancellation left, so count as this large
_MARGIN = 25  # times the error of one rounding, which a deep model magnifies
_QUANTISED = 2**-7  # a last bit may move an activation to the next level


def _rounds_activations(node: onnx.NodeProto) -> bool:
    in_bytes = any((x.name, x.i) == ("accuracy_level", 4) for x in node.attribute)
    return in_bytes or "Quantize" in node.op_type


def _run(path: Path, inputs: Mapping[str, Array]) -> tuple[str, list[Array]]:
    if find_spec("onnxruntime"):
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return "ONNX Runtime", session.run(None, inputs)
    from onnx.reference import ReferenceEvaluator

    found: Any = ReferenceEvaluator(onnx.load(path)).run(None, dict(inputs))
    return "ONNX's reference", found


def _error(found: Array, wanted: Array) -> float:
    """The norm of their difference, relative to that of `wanted`, where that is finite."""
    if found.shape != wanted.shape:
        return math.inf
    a, b = (x.astype(np.float64)[np.isfinite(wanted)] for x in (found, wanted))
    norm = max(float(np.linalg.norm(b)), _LEAST_SIZE * math.sqrt(b.size or 1))
    return float(np.nan_to_num(np.linalg.norm(a - b) / norm, nan=math.inf, posinf=math.inf))


def example(path: Path, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> Example:
    try:
        with warnings.catch_warnings(action="ignore"):
            oracle, results = _run(path, inputs)
    except Exception as error:
        cause = textwrap.shorten(str(error), 200)
        raise NoExample(f"it fails on the inputs (--calibrate gives others): {cause}") from None
    is_quantised = any(map(_rounds_activations, files.every_node(model.graph)))

    def compare(found: Mapping[str, Array], how: Rounding, most: float | None) -> Difference:
        differences = []
        for k, wanted in enumerate(map(np.asarray, results)):
            is_whole = wanted.dtype.kind == "b" or narrow_types.is_integer(wanted.dtype)
            level = max(how.weights, _QUANTISED * is_quantised)
            own = narrow_types.unheld(found[name := f"result {k}"], wanted.dtype)
            error = 0 if is_whole and level else _error(own, wanted)
            level = level if is_whole else max(level, float(ml_dtypes.finfo(wanted.dtype).eps))
            bound = max(_LEAST_TOLERANCE, _MARGIN * level) if most is None else most
            differences.append(Difference(name, error, bound))
        return max(differences, key=lambda x: (x.error > x.bound, x.error))

    return Example(oracle, compare)
