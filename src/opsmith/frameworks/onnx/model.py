"""An ONNX model as a function of its inputs."""

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from opsmith.errors import FileError, OpsmithError, TraceError, error_like
from opsmith.frameworks.onnx import files, narrow_types, oracle
from opsmith.frameworks.onnx.narrow_types import Type, storage, type_named, type_of, typed
from opsmith.frameworks.onnx.operands import Knowledge
from opsmith.frameworks.onnx.reader import Reader, at_place
from opsmith.frontend.annotations import DimVar, Tensor
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64, UINT8, as_dtype
from opsmith.ir.precision import dot_byte
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Array
from opsmith.models.model import Example, Model, ModuleLocation, NoExample
from opsmith.operators.definition import RESERVED
from opsmith.operators.engine.stateful import Effects, StatefulEngine
from opsmith.passes.byte_panels import CORES

SEED, ROOM = "seed", "room"
_EXAMPLE_SIZE = 64


class Input(NamedTuple):
    name: str  # in the file
    type: Type
    shape: tuple[int | str, ...]


def _identifier(name: str, taken: Iterable[str] = ()) -> str:
    own = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    own = own if own[:1].isalpha() else f"x{own}"
    while keyword.iskeyword(own) or own in (*RESERVED, *taken):
        own += "_"
    return own


def graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Without those that have an initializer, which old files list too."""
    stored = {x.name for x in model.graph.initializer}
    return [x for x in model.graph.input if x.name not in stored]


class OnnxModel(Model):
    """With the arrays of a call as `given`, it serves their shapes alone. It may then compile the
    `pinned` ones in."""

    def __init__(
        self,
        path: Path,
        strict: bool,
        machine: str,
        proto: onnx.ModelProto | None = None,
        given: Sequence[Array] | None = None,
    ) -> None:
        super().__init__(path, strict)
        self.proto, self._given = files.load(path) if proto is None else proto, given
        self._byte, self._core = dot_byte(machine), machine * (machine in CORES)
        self.labels: dict[str, str] = {}  # our names for the file's dynamic sizes
        self.pinned, self.result_types = set[int](), list[Type]()
        try:
            files.needed_nodes(self.proto.graph)
            self._reader = Reader(self.proto, path, self._note_requirements)
            self._reader.check_supported()
            for tensor in files.external_tensors(self.proto):
                files.external_file(tensor, path)
            self.inputs = [self._input(*x) for x in enumerate(graph_inputs(self.proto))]
        except OpsmithError as error:
            raise error_like(type(error), f"{path}: {error}") from None
        self.extras: dict[str, Tensor] = {}  # the arguments after its own inputs
        self._wanted: dict[str, Tensor] = {}

    def _input(self, index: int, declared: onnx.ValueInfoProto) -> Input:
        tensor, name = declared.type.tensor_type, declared.name
        if not declared.type.HasField("tensor_type"):
            raise TraceError(f"its input {name} is not a tensor")
        try:
            own = type_named(tensor.elem_type)
        except TraceError:
            raise TraceError(f"its input {name} is not of numbers") from None
        if self._given is not None:
            return Input(name, own, self._given[index].shape)
        if not tensor.HasField("shape"):
            raise FileError(
                f"its input {name} has no rank; give it a shape, with names for its sizes"
            )
        shape: list[int | str] = []
        for d, size in enumerate(tensor.shape.dim):
            if size.HasField("dim_value") and size.dim_value >= 0:
                shape.append(size.dim_value)
                continue
            shape.append(key := size.dim_param if size.dim_param.strip("?") else f"{name}_dim{d}")
            self.labels.setdefault(key, _identifier(key, self.labels.values()))
        return Input(name, own, tuple(shape))

    def _may_be_empty(self, size: str) -> bool:
        """Whether it is a cache's length: some input of that size is concatenated, or is a past."""
        owners = {x.name for x in self.inputs if size in x.shape[1:]}
        nodes = (x for x in files.every_node(self.proto.graph) if not owners.isdisjoint(x.input))
        users = {x.op_type for x in nodes} - {"Shape"}
        return bool(users) and all(x == "Concat" or x.endswith("Attention") for x in users)

    def _types(self) -> dict[str, Tensor]:
        variables = {
            size: DimVar(name, int(not self._may_be_empty(size)))
            for size, name in self.labels.items()
        }
        types: dict[str, Tensor] = {}
        for x in self.inputs:
            shape = (variables[n] if isinstance(n, str) else n for n in x.shape)
            types[_identifier(x.name, types)] = Tensor(shape, storage(x.type))
        for name, own in self.extras.items():
            types[_identifier(name, types)] = own
        return types

    def _merge(self, violations: Iterable[Dim]) -> bool:
        """Gives one name to two sizes that the model needs to be equal."""
        before = dict(self.labels)
        for violation in violations:
            pair = sorted(sizes.symbols(violation), key=lambda x: x.key)
            if len(pair) == 2 and violation in (gap := pair[0].size - pair[1].size, -gap):
                keys = [next((k for k, x in before.items() if x == y.name), "") for y in pair]
                if all(keys):
                    new, old = (self.labels[x] for x in keys)
                    self.labels = {x: new if own == old else own for x, own in self.labels.items()}
        return self.labels != before

    def function(self, operator: str, captures: Captures) -> StatefulEngine:
        """A trace shows what further arguments it needs, and which sizes are one."""
        self.extras = {} if self.inputs else {SEED: Tensor([], INT64)}  # a function needs one
        while True:
            self._wanted = dict(self.extras)
            traced = self._traced(operator, captures, self._types(), self.example_shapes())
            if (
                not self._merge(x.violation for x in traced.requirements)
                and self._wanted == self.extras
            ):
                self.has_room = ROOM in self.extras
                return self._engine
            self.extras = {x: self._wanted[x] for x in (SEED, ROOM) if x in self._wanted}

    def _trace(self, *arguments: Value) -> tuple[Value, ...]:
        trace, count = current(), len(self.inputs)
        extras = dict(zip(self.extras, arguments[count:], strict=True))

        def seed() -> Value:
            self._wanted.setdefault(SEED, Tensor([], INT64))
            return extras.get(SEED, lift(0))

        def room(_: int, count: int) -> Shape:
            names = (_identifier(f"{ROOM}{j or ''}", self.labels.values()) for j in range(count))
            if ROOM in extras and extras[ROOM].ndim == count + 1:
                return extras[ROOM].node.shape[1:]
            self._wanted[ROOM] = Tensor([0, *map(DimVar, names)], UINT8)
            return (0,) * count

        trace.shapes.apart, trace.data_sizes.counter, self._causes = False, regions.count_of, {}
        given = zip(arguments, map(narrow_types.held, self._given or ()), strict=False)
        known = Knowledge({x.node: array for x, array in given}, seed, self._byte, self._core)
        with known.active():
            inputs = [typed(x, own.type) for x, own in zip(arguments, self.inputs, strict=False)]
            results = self._reader.traced(inputs)
        self.learned, self.pinned = known.learned, known.pinned
        self.result_types = list(map(type_of, results))
        for declared, own in zip(self.proto.graph.output, self.result_types, strict=True):
            if (number := declared.type.tensor_type.elem_type) and type_named(number) != own:
                raise FileError(f"its result {declared.name} is {own}, and not as it declares")
        self._engine.effects[arguments[0].node] = Effects({}, {})
        places = [ModuleLocation(f"the result {x.name}", 1 << 30) for x in self.proto.graph.output]
        return self._results([Value(x.node) for x in results], places, room)

    def _explained(self, error: OpsmithError) -> str:
        return at_place(self._reader.place, error)

    def example_shapes(self) -> list[tuple[int, ...]]:
        """Sizes are 1 on a first axis, where they are usually a batch, unless a `Squeeze` with no
        axes would drop that."""
        squeezes = (x for x in files.every_node(self.proto.graph) if x.op_type == "Squeeze")
        batch = 1 + any(len(x.input) < 2 and not x.attribute for x in squeezes)
        firsts = {self.labels[n] for x in self.inputs for n in x.shape[:1] if isinstance(n, str)}
        known = {
            size: batch if name in firsts else _EXAMPLE_SIZE for size, name in self.labels.items()
        }
        own = (tuple(known[n] if isinstance(n, str) else n for n in x.shape) for x in self.inputs)
        return [*own, *(tuple(n.min for n in x.shape) for x in self.extras.values())]

    def example_inputs(self) -> dict[str, Array]:
        """They are made up. An integer is an index, a mask or a length, and 1 suits each."""
        rng, found = np.random.default_rng(0), {}
        for (name, own), shape in zip(self._types().items(), self.example_shapes(), strict=True):
            dtype = as_dtype(own.dtype)
            array = rng.uniform(0, 1, shape) if dtype.kind in "fc" else np.ones(shape)
            found[name] = np.asarray(array).astype(dtype.numpy)
        return dict(list(found.items())[: -self.has_room or None])

    def example(self, inputs: Mapping[str, Array]) -> Example:
        if SEED in self.extras and self.inputs:
            raise NoExample("its results are random")
        pairs = zip(self.inputs, inputs.values(), strict=False)
        given = {x.name: narrow_types.unheld(array, x.type) for x, array in pairs}
        return oracle.example(self.path, self.proto, given)
