"""Reads a program that `torch.export.save` wrote."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opsmith.errors import FileError, TraceError
from opsmith.frameworks.torch import archives, decompositions, importer, recurrent
from opsmith.frameworks.torch.declared_sizes import DeclaredSizes
from opsmith.frameworks.torch.places import module_of
from opsmith.frameworks.torch.reference import Reference
from opsmith.frontend.registry import ADAPTERS
from opsmith.ir.structural import Array

# We have these too, but folding knows them only by their core names.
_SPELLINGS = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution
    batch_norm""".split()


def _decomposed(path: Path, program: Any) -> Any:
    # Loading gives a range to each derived size too, on which decomposing then fails.
    for fake in (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")):
        if environment := getattr(getattr(fake, "fake_mode", None), "shape_env", None):
            for key in [key for key in environment.var_to_range if not key.is_Symbol]:
                del environment.var_to_range[key]
    table = torch.export.default_decompositions().materialize()
    table = {
        target: rule
        for target, rule in table.items()
        if importer.lowering(target) is None or importer.name_of(target) in _SPELLINGS
    }
    try:
        with recurrent.kept_whole(program) as programs:
            programs.append(program.run_decompositions(table | decompositions.table()))
        return programs[-1]
    except Exception as error:
        nodes = (x for x in program.graph.nodes if f"While executing %{x.name} " in str(error))
        place = next((f"{module_of(x.meta)} ({x.target})" for x in nodes), "it")
        raise FileError(
            f"{path}: PyTorch cannot decompose {place}: {archives.brief(error)}. Try exporting it "
            "with strict=True"
        ) from None


def array_of(tensor: Any) -> Array:
    return np.array(ADAPTERS["torch"].to_array(tensor), order="C")


def tensor_of(array: Array) -> torch.Tensor:
    """By way of its bytes, for PyTorch does not know NumPy's bfloat16."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.ravel().view(np.uint8)).view(dtype).reshape(array.shape)


class ProgramFile:
    def __init__(self, path: Path, loaded: Any = None) -> None:
        """If the program is `loaded` already, the path only names it."""
        self.path = path
        with warnings.catch_warnings(action="ignore"):
            self.loaded = loaded or archives.load(path)
            self.sizes = DeclaredSizes(self.loaded)
            self.samples = self.sizes.samples()
            self.sizes.note_assumptions()
            self.program = program = _decomposed(path, self.loaded)
        by_name = {node.name: node for node in program.graph.nodes}
        tensors = {**program.state_dict, **program.constants}
        self.inputs: list[fx.Node] = []
        self.stored: dict[fx.Node, Any] = {}
        self.parameters: set[fx.Node] = set()
        self.tuned: set[fx.Node] = set()  # what training may change, such as a batch norm's mean
        self.targets: dict[str, fx.Node] = {}  # by the names that writes know them by
        for spec in program.graph_signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                continue
            if spec.kind is InputKind.TOKEN:
                raise TraceError(
                    f"{path}: it has side effects, such as a print or a linalg check. Remove those"
                )
            if not isinstance((node := by_name[spec.arg.name]).meta.get("val"), torch.Tensor):
                raise TraceError(
                    f"{path}: its input {spec.arg.name} is not a tensor; make it one, or a constant"
                )
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
                continue
            self.stored[node], self.targets[spec.target] = tensors[spec.target].detach(), node
            if spec.kind is InputKind.PARAMETER:
                self.parameters.add(node)
            if node in self.parameters or (
                spec.persistent and self.stored[node].is_floating_point()
            ):
                self.tuned.add(node)
        results = []
        self.writes: list[
            fx.Node
        ] = []  # in the order of the outputs, which start with their values
        outputs = program.graph_signature.output_specs, program.graph.output_node().args[0]
        for spec, node in zip(*outputs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results += [node] * (node is not None)
            elif spec.kind.name.endswith("_MUTATION"):
                is_input = spec.kind is OutputKind.USER_INPUT_MUTATION
                self.writes.append((by_name if is_input else self.targets)[spec.target])
            else:
                raise TraceError(f"{path}: it has a backward pass; export the forward one alone")
        fakes = [getattr(x, "meta", {}).get("val") for x in results]
        if not all(isinstance(fake, torch.Tensor) for fake in fakes):
            raise TraceError(f"{path}: one of its results is not a tensor; return tensors alone")
        if not fakes:
            raise TraceError(f"{path}: it returns nothing; have it return a tensor")
        self.written_buffers = [name for name, node in self.targets.items() if node in self.writes]
        written_inputs = [node.name for node in self.inputs if node in self.writes]
        self.source = Reference(self.loaded, self.written_buffers, written_inputs)

    def start_of(self, name: str) -> Array:
        """A buffer's exported value."""
        return array_of(self.stored[self.targets[name]])
