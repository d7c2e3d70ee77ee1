"""Reads `--calibrate`'s file, and runs a model on its samples to see what its products meet."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from opsmith.errors import FileError, InvalidValueError, OpsmithError, listing
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT32
from opsmith.ir.graph import Graph, Node
from opsmith.ir.precision import Observed
from opsmith.ir.regions import bound_symbols
from opsmith.ir.structural import Array, Concat, Reshape
from opsmith.operators.engine.graph_runner import GraphRunner
from opsmith.operators.engine.tracer import Traced
from opsmith.passes.kernels import retyped
from opsmith.passes.rounding import Moments


class Samples(NamedTuple):
    path: Path
    arrays: dict[str, Array]  # each with the samples along its first axis

    @classmethod
    def read(cls, path: Path) -> "Samples":
        try:
            with path.open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file))
        except OSError as error:
            raise FileError(f"{path}: {error.strerror or error}") from None
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise FileError(f"{path}: is not a file of arrays from np.savez: {error}") from None
        counts = {len(x) if getattr(x, "ndim", 0) else 0 for x in arrays.values()}
        if len(counts) != 1 or 0 in counts:
            raise InvalidValueError(
                f"{path}: each array must have the same number of samples, at least one, along "
                "its first axis"
            )
        return cls(path, arrays)

    def of(self, inputs: Mapping[str, tuple[np.dtype[np.generic], int]]) -> list[dict[str, Array]]:
        """Each sample's arrays, for inputs of these names, dtypes and ranks."""
        columns = {}
        for name, (dtype, rank) in inputs.items():
            if (x := self.arrays.get(name)) is None:
                raise InvalidValueError(
                    f"{self.path}: has no array for the input {name}, only {listing(self.arrays)}"
                )
            is_real = x.dtype.kind == "f" and dtype.kind == "V"  # as NumPy sees bfloat16
            if x.ndim != rank + 1 or not (is_real or np.can_cast(x.dtype, dtype, "same_kind")):
                raise InvalidValueError(
                    f"{self.path}: {name} must be {dtype} with {rank + 1} dimensions, of which the "
                    f"first counts the samples, not {x.dtype} of {list(x.shape)}"
                )
            columns[name] = np.ascontiguousarray(x, dtype)
        count = len(next(iter(self.arrays.values())))
        return [{name: x[k, ...] for name, x in columns.items()} for k in range(count)]


def is_observable(node: Node, graph: Graph) -> bool:
    """Whether its shape is known before the graph runs."""
    running = bound_symbols(graph).keys()
    return all(running.isdisjoint(sizes.symbols(dim)) for dim in node.shape)


class Calls(NamedTuple):
    """Calls of one traced model."""

    source: Path | None  # of the samples, or None for an example, whose failure the trial reports
    traced: Traced
    arguments: list[list[Array]]  # for each call, an array for each input of its whole graph

    def values(self, graph: Graph, nodes: Sequence[Node]) -> Iterator[list[Array]]:
        """For each call, these nodes in float32. One result holds them all, since a call can have
        only a few."""
        counts = [sizes.product(node.shape) for node in nodes]
        flat = [Node.of(Reshape((n,)), (x,), x.dtype) for x, n in zip(nodes, counts, strict=True)]
        wide = tuple(replace(retyped(x, FLOAT32), shape=x.shape) for x in flat)
        whole = Node.of(Concat(0), wide, FLOAT32) if wide[1:] else wide[0]
        runner = GraphRunner("the model", replace(graph, outputs=(whole,)), self.traced)
        declared = [dim for node in graph.inputs for dim in node.shape]
        for index, arrays in enumerate(self.arguments):
            shapes = [x.shape for x in arrays]
            try:
                if not self.traced.domain.has(shapes[: len(self.traced.names)]):
                    raise InvalidValueError("its shapes are not among those that were exported")
                found = runner(*arrays)
            except OpsmithError as error:
                if not self.source:
                    return
                raise InvalidValueError(f"{self.source}: sample {index}: {error}") from None
            known = sizes.bind(declared, [n for shape in shapes for n in shape])
            ends = np.cumsum([sizes.substitute(n, known) for n in counts])
            yield np.split(found, ends[:-1])

    def moments(
        self, graph: Graph, factors: Sequence[Node], with_products: bool
    ) -> dict[Node, Moments]:
        """For each of these whose elements were all finite. Its last dimension must be fixed."""
        sums: list[Any] = [0] * len(factors)
        counts = [0] * len(factors)
        for values in self.values(graph, factors):
            for k, (node, flat) in enumerate(zip(factors, values, strict=True)):
                x = flat.reshape(-1, cast(int, node.shape[-1]))
                with np.errstate(all="ignore"):
                    sums[k] += x.T @ x if with_products else np.square(x).sum(0)
                counts[k] += len(x)
        found = {}
        for node, total, count in zip(factors, sums, counts, strict=True):
            if count and np.isfinite(total).all():
                total /= count
                found[node] = (
                    Moments(np.diag(total), total, count)
                    if with_products
                    else Moments(total, None, count)
                )
        return found

    def observe(self, graph: Graph, factors: Sequence[Node]) -> dict[Node, Observed]:
        """For each of these whose elements were all finite. Its last dimension must be fixed."""
        rows: list[list[Array]] = [[] for _ in factors]
        for values in self.values(graph, factors):
            for own, node, flat in zip(rows, factors, values, strict=True):
                if (x := flat.reshape(-1, cast(int, node.shape[-1]))).size:
                    with np.errstate(all="ignore"):
                        own.append(np.array([x.min(0), x.max(0), x.mean(0), x.var(0)], float))
        found = {}
        for node, own in zip(factors, rows, strict=True):
            if own and np.isfinite(own).all():
                low, high, mean, variance = np.swapaxes(own, 0, 1)
                spread = variance.mean(0) + mean.var(0)
                found[node] = Observed(low.min(0), high.max(0), mean.mean(0), spread)
        return found
