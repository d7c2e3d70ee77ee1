"""opsmith as one of ONNX's back ends. It compiles for the shapes of each call, with no library."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from opsmith import system
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frameworks.onnx import narrow_types
from opsmith.frameworks.onnx.model import SEED, OnnxModel, graph_inputs
from opsmith.frameworks.onnx.reader import Reader
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir.structural import Array
from opsmith.models.results import Results


class Compiled:
    """A model's kernels, in this process."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, self._engine = model, model.function("forward", Captures())
        self._results = Results(model.result_sizes, model.has_room)

    def run(self, arrays: list[Array], seed: int = 0) -> list[Array]:
        given = [*map(narrow_types.held, arrays), *[np.array(seed)] * (SEED in self._model.extras)]
        found = self._results.of(lambda *room: as_tuple(self._engine(*given, *room)))
        return list(map(narrow_types.unheld, map(np.asarray, found), self._model.result_types))


class Prepared(base.BackendRep):
    def __init__(self, proto: onnx.ModelProto, path: Path, strict: bool) -> None:
        Reader(proto, path, lambda place: None).check_supported()
        self._proto, self._path, self._strict = proto, path, strict
        self._names = [x.name for x in graph_inputs(proto)]
        self._variants: dict[Any, list[tuple[dict[int, bytes], Compiled]]] = {}

    def _compiled(self, arrays: list[Array]) -> Compiled:
        known = self._variants.setdefault(tuple((x.dtype, x.shape) for x in arrays), [])
        for pinned, compiled in known:
            if all(arrays[k].tobytes() == x for k, x in pinned.items()):
                return compiled
        model = OnnxModel(self._path, self._strict, system.MACHINE, self._proto, arrays)
        for x, own in zip(arrays, model.inputs, strict=True):
            if x.dtype != own.type:
                raise ArgumentError(f"{self._path}: {own.name} must be {own.type}, not {x.dtype}")
        compiled = Compiled(model)
        known.append(({k: arrays[k].tobytes() for k in model.pinned}, compiled))
        return compiled

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name, and `seed` for random operators."""
        if isinstance(inputs, Mapping) and inputs.keys() == {*self._names}:
            inputs = [inputs[name] for name in self._names]
        inputs = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
        if not isinstance(inputs, Sequence) or len(inputs) != len(self._names):
            raise ArgumentError(f"{self._path}: its inputs are {self._names}")
        for x in (x for x in inputs if not isinstance(x, np.ndarray | np.generic)):
            raise ArgumentError(f"{self._path}: its inputs must be arrays, not {type(x).__name__}")
        arrays = list(map(np.asarray, inputs))
        results = self._compiled(arrays).run(arrays, options.get("seed", secrets.randbits(63)))
        named = base.namedtupledict("Outputs", [x.name for x in self._proto.graph.output])
        return named(*results)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """The option `strict` is as for `compile`. External data must have been loaded."""
        if not cls.supports_device(device):
            raise InvalidValueError(f"opsmith runs ONNX models on the CPU, not on {device}")
        return Prepared(model, Path("the model"), bool(options.get("strict")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        opsets = [helper.make_opsetid("", version)]
        graph = helper.make_graph([node], "node", declared, results)
        return cls.prepare(helper.make_model(graph, opset_imports=opsets), device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"
