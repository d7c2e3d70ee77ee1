"""Arrays that are more than their elements. Kernels go by position, so a function on such arrays
is refused wherever pandas, xarray or `np.matrix` would give another answer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import ArgumentError
from opsmith.ir.graph import Node, ordered
from opsmith.ir.primitives import Elementwise
from opsmith.ir.structural import Matmul, Reduce, Scan, Slice, View

_SKIPPING = frozenset(
    "sum prod mean var std min max amin amax argmin argmax cumsum cumprod".split()
)
_REMEDY = "Align the arrays yourself, and pass np.asarray(x)"

Spellings = Sequence[tuple[str, tuple[Node, ...]]]
Axis = tuple[Any, Any] | None  # a name or None, and what stands for its index or None


class Labels(NamedTuple):
    kind: str
    names: Sequence[Any]
    indexes: Sequence[Any]
    array: Any


def labels_of(thing: Any, what: str) -> Labels | None:
    """Refuses a mask and units, which always change the answer."""
    if type(thing) is np.ndarray:
        return None
    if isinstance(thing, np.ndarray) and np.any(getattr(thing, "mask", False)):
        raise ArgumentError(f"{what}: a masked array's mask would be ignored; pass x.filled(...)")
    homes = {base.__module__.partition(".")[0] for base in type(thing).__mro__}
    if homes & {"pint", "unyt", "astropy", "quantities"}:
        raise ArgumentError(f"{what}: its units would be ignored; pass plain numbers")
    if isinstance(thing, np.matrix):
        return Labels("np.matrix", [None] * 2, [None] * 2, thing)
    if "pandas" in homes and hasattr(thing, "axes"):
        return Labels("pandas", [None] * thing.ndim, thing.axes, thing)
    if "xarray" in homes and hasattr(thing, "dims"):
        indexes = getattr(thing, "indexes", {})
        return Labels("xarray", thing.dims, [indexes.get(name) for name in thing.dims], thing)
    return None


class _Axes:
    """Follows each axis's labels through a graph."""

    def __init__(self, what: str) -> None:
        self.what, self.indexes = what, list[Any]()

    def given(self, labels: Labels) -> list[Axis]:
        def number(index: Any) -> int | None:
            if index is None:
                return None
            if not any(index.equals(known) for known in self.indexes):
                self.indexes.append(index)
            return next(k for k, known in enumerate(self.indexes) if index.equals(known))

        return list(zip(labels.names, map(number, labels.indexes), strict=True))

    def counts_from_zero(self, axis: Axis) -> bool:
        index = self.indexes[axis[1]] if axis and isinstance(axis[1], int) else None
        return index is not None and np.array_equal(index, np.arange(len(index)))

    def met(self, axes: Iterable[Axis], place: Any) -> Axis:
        found = [axis for axis in axes if axis not in (None, (None, None)) and axis]
        indexes = {index for _, index in found} - {None}
        if len({name for name, _ in found}) > 1 or len(indexes) > 1:
            raise ArgumentError(
                f"{self.what}: {f'{place}: ' if place else ''}the operands' labels differ, and "
                f"they would be combined by position. {_REMEDY}"
            )
        return (found[0][0], next(iter(indexes), None)) if found else None

    def broadcast(self, operands: Sequence[Sequence[Axis]], place: Any) -> list[Axis]:
        dims = range(-max(map(len, operands), default=0), 0)
        return [self.met((x[d] for x in operands if len(x) >= -d), place) for d in dims]

    def of(self, node: Node, operands: Sequence[list[Axis]]) -> list[Axis]:
        first = operands[0]
        match node.op:
            case Elementwise():
                return self.broadcast(operands, node.location)
            case View(sources):
                return [None if d is None else first[d] for d in sources]
            case Reduce(axes=axes):
                return [None if d in axes else axis for d, axis in enumerate(first)]
            case Scan():
                return first
            case Slice(starts, steps, shape):
                parts = zip(first, starts, steps, shape, node.args[0].shape, strict=True)
                return [
                    (axis[0], (axis[1], start, step, count))
                    if axis and axis[1] is not None and (start, step, count) != (0, 1, whole)
                    else axis
                    for axis, start, step, count, whole in parts
                ]
            case Matmul():
                a, b = operands
                self.met((a[-1], b[-2]), node.location)
                if a[-2] and b[-1] and a[-2][0] is not None and a[-2][0] == b[-1][0]:
                    self.met((a[-2], ("xarray sums over this too", None)), node.location)
                return [*self.broadcast((a[:-2], b[:-2]), node.location), a[-2], b[-1]]
        return [None] * len(node.shape)


def _differs(kind: str, spelling: str, operands: Sequence[Node], plain_index: bool) -> bool:
    name = spelling.strip(".()").partition(" ")[0]
    reduces = name in _SKIPPING or name in ("any", "all")
    if kind == "np.matrix":
        multiplies = spelling == ".multiply" and all(x.shape for x in operands)
        keeps_rank = (reduces and not spelling.endswith("()")) or name in ("ravel", "flatten")
        return multiplies or keeps_rank or spelling in (".pow", ".index", ".reshape", ".squeeze()")
    by_column = reduces and spelling.endswith("()") and len(operands[0].shape) > 1
    is_sample = spelling.removesuffix("()") in (".var", ".std")
    return kind == "pandas" and (by_column or is_sample or (name == "index" and not plain_index))


def check_aligned(what: str, arrays: Iterable[Labels]) -> None:
    """For code that can only be taken to broadcast its arguments."""
    axes = _Axes(what)
    axes.broadcast(list(map(axes.given, arrays)), None)


def check_graph(
    what: str, roots: Iterable[Node], spellings: Spellings, given: Mapping[Node, Labels]
) -> bool:
    """Returns whether a NaN would be skipped, so that one among the results must be refused."""
    axes, known = _Axes(what), dict[Node, list[Axis]]()
    kinds: dict[Node, set[str]] = {}
    for node in ordered((*roots, *(x for _, operands in spellings for x in operands))):
        if node in given:
            known[node], kinds[node] = axes.given(given[node]), {given[node].kind}
        elif node.shape and any(arg in known for arg in node.args):
            known[node] = axes.of(node, [known.get(x, [None] * len(x.shape)) for x in node.args])
            kinds[node] = set().union(*(kinds.get(arg, ()) for arg in node.args))
    skips = False
    for spelling, operands in spellings:
        for kind in sorted(set().union(*(kinds.get(x, ()) for x in operands))):
            own = known.get(operands[0], [])
            name = spelling.strip(".()").partition(" ")[0]
            if _differs(kind, spelling, operands, len(own) == 1 and axes.counts_from_zero(own[0])):
                raise ArgumentError(
                    f"{what}: the body uses `{name}`, which {kind} gives another meaning than "
                    "NumPy does. For NumPy's, pass np.asarray(x)"
                )
            skips |= kind != "np.matrix" and name in _SKIPPING
    if skips:
        refuse_nan(what, (labels.array for labels in given.values()))
    return skips


def refuse_nan(what: str, arrays: Iterable[Any]) -> None:
    if any(np.isnan(np.asarray(array)).any() for array in arrays):
        raise ArgumentError(
            f"{what}: pandas and xarray skip NaN in a reduction, and a kernel does not. Fill the "
            "gaps first, or pass np.asarray(x)"
        )
