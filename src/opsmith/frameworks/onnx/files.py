"""Opens an ONNX file, and reads its tensors, wherever they lie."""

import os
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from opsmith.documents import read_bytes
from opsmith.errors import FileError, listing
from opsmith.ir.structural import Array

_LFS = b"version https://git-lfs"


def load(path: Path) -> onnx.ModelProto:
    content = read_bytes(path, 1 << 31)
    if content.startswith(_LFS):
        raise FileError(f"{path}: it is a pointer of Git LFS, and no model; run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise FileError(f"{path}: it is damaged or cut short, or is not an ONNX model") from None
    if not (model.graph.output and model.opset_import):
        raise FileError(f"{path}: it has no graph with results, so is damaged or not an ONNX model")
    return model


def external_file(tensor: onnx.TensorProto, model: Path) -> Path:
    """A hub's cache links both the model and its data into one other folder."""
    location = next((x.value for x in tensor.external_data if x.key == "location"), "")
    path = (model.parent / location.replace("\0", "")).resolve()
    is_plain = not os.path.isabs(location) and ".." not in Path(location).parts
    is_near = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if not (is_plain and is_near):
        raise FileError(f"the data of {tensor.name} is in {location}, outside the model's folder")
    if not path.is_file():
        raise FileError(
            f"the data of {tensor.name} is in {location}, which is not beside the model"
        )
    return path


def _external_bytes(tensor: onnx.TensorProto, model: Path) -> bytes:
    path, given = external_file(tensor, model), {x.key: x.value for x in tensor.external_data}
    size, offset = path.stat().st_size, int(given.get("offset", 0))
    length = int(given.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise FileError(f"{path} is cut short: it lacks the data of {tensor.name}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def array_of(tensor: onnx.TensorProto, model: Path) -> Array:
    try:
        if tensor.data_location == tensor.EXTERNAL:
            content = _external_bytes(tensor, model)
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content
            )
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor)
    except FileError:
        raise
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise FileError(f"the tensor {tensor.name} is damaged: {error}") from None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.HasField("g"))


def every_node(body: Any) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [x for body in (model.graph, *model.functions) for x in every_node(body)]
    graphs = model.graph, *(x for node in nodes for x in subgraphs(node))
    tensors = (
        *(x for own in graphs for x in own.initializer),
        *(x.t for own in nodes for x in own.attribute),
    )
    return (x for x in tensors if x.data_location == x.EXTERNAL)


def names_of(values: Any) -> list[str]:
    """Of a graph's inputs or outputs, or of a function's."""
    return [x if isinstance(x, str) else x.name for x in values]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """With those that its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {
            *names_of((*graph.input, *graph.initializer)),
            *(x for y in graph.node for x in y.output),
        }
        read = *names_of(graph.output), *(x for y in graph.node for x in names_read(y))
        yield from (x for x in read if x not in own)


def label(node: onnx.NodeProto) -> str:
    return node.name or f"the node that gives {listing(node.output, 1)}"


def needed_nodes(body: Any) -> list[onnx.NodeProto]:
    """Those that a graph's or a function's results need, each after its operands."""
    nodes = list(body.node)
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    if len(makers) < sum(bool(name) for node in nodes for name in node.output):
        raise FileError("two of its nodes give one name")
    sources: dict[int, list[int]] = {}
    pending = [makers[x] for x in names_of(body.output) if x in makers]
    while pending:
        if (k := pending.pop()) not in sources:
            sources[k] = [makers[x] for x in names_read(nodes[k]) if x in makers]
            pending += sources[k]
    if all(source < k for k, own in sources.items() for source in own):
        return [nodes[k] for k in sorted(sources)]
    try:
        return [nodes[k] for k in TopologicalSorter(sources).static_order()]
    except CycleError as error:
        cycle = listing(label(nodes[k]) for k in error.args[1])
        raise FileError(f"its graph has a cycle, through {cycle}") from None
