"""`guvectorize`: a function of arrays, in a compiled loop over their leading dimensions."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, InvalidValueError, own_errors
from opsmith.frontend.capture import natives, table
from opsmith.numba import signatures as declared
from opsmith.numba import types
from opsmith.numba.functions import Dispatcher, NumbaFunction
from opsmith.numba.types import Signature

_OPERAND = r"\(((?:\w+(?:,\w+)*)?)\)"
_OPERANDS = rf"{_OPERAND}(?:,{_OPERAND})*"


def _each(function: Any, shape: tuple[int, ...], arrays: tuple[Any, ...]) -> None:
    for index in np.ndindex(shape):
        function(*[x[index] for x in arrays])


table.traced_as_written(_each)
_loop = Dispatcher(NumbaFunction(_each, (), {}))


class GUFunc:
    def __init__(
        self,
        function: Callable[..., Any],
        signatures: Sequence[Signature],
        layout: str,
        options: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.signature, self._signatures = re.sub(r"\s", "", layout), signatures
        self._core = NumbaFunction(function, (), {"error_model": "numpy", **options})
        self._name = function.__name__
        if not re.fullmatch(rf"{_OPERANDS}(->{_OPERANDS})?", self.signature):
            raise InvalidValueError(f"{self._name}: {layout!r} is no layout, such as '(n),()->(n)'")
        self._cores = [re.findall(r"\w+", x) for x in re.findall(_OPERAND, self.signature)]
        self.nin = self.signature.partition("->")[0].count("(")
        self.nout = len(self._cores) - self.nin

    def __call__(self, *args: Any, out: Any = None, axis: Any = None, axes: Any = None) -> Any:
        outs = list(args[self.nin :] or (out if isinstance(out, tuple) else [out] * self.nout))
        if len(args) < self.nin or len(outs) != self.nout:
            raise ArgumentError(f"{self._name} takes {self.nin} inputs and {self.nout} outputs")
        if axis is not None:
            axes = [(axis,) * len(core) for core in self._cores]
        with own_errors(self._name):
            results = self._run(args[: self.nin], outs, axes)
        return results[0] if self.nout == 1 else tuple(results) or None

    def _declared(self, inputs: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
        """The type of each operand."""
        if self._signatures:
            given = [np.asarray(x) if np.ndim(x) else x for x in inputs]
            return declared.first_loop(self._name, self._signatures, given).args
        if any(x is None for x in outs):
            raise ArgumentError(f"{self._name} has no signatures, so it must be given its outputs")
        return [types.from_dtype(np.asarray(x).dtype) for x in (*inputs, *outs)]

    def _run(self, inputs: Sequence[Any], outs: Sequence[Any], axes: Any) -> list[Any]:
        wanted, cores = self._declared(inputs, outs), self._cores
        ends = [tuple(range(-len(core), 0)) for core in cores]
        axes = [*(axes or ()), *ends[len(axes or ()) :]]
        arrays = [np.asarray(x, np.dtype(t.dtype)) for x, t in zip(inputs, wanted, strict=False)]
        arrays = list(map(np.moveaxis, arrays, axes, ends)) if axes != ends else arrays
        shape, sizes = self._sizes(arrays)
        wholes = [(*shape, *(sizes[name] for name in core)) for core in cores]
        arrays = list[Any](map(_repeated, arrays, wholes))
        for k, out in enumerate(outs, self.nin):
            dtype = np.dtype(wanted[k].dtype)
            given = None if out is None else np.moveaxis(out, axes[k], ends[k])
            if given is not None and given.shape != wholes[k]:
                raise ValueError(f"an output has shape {given.shape}, and must have {wholes[k]}")
            if given is None or given.dtype != dtype:
                given = np.zeros(wholes[k], dtype)
            arrays.append(given)
        # A scalar comes as an array of one element, if it is an output or is declared so.
        boxed = [
            x[..., None] if not core and (k >= self.nin or isinstance(own, types.Array)) else x
            for k, (x, core, own) in enumerate(zip(arrays, cores, wanted, strict=True))
        ]
        _loop(self._core, shape, tuple(boxed))
        results = []
        for k, out in enumerate(outs, self.nin):
            result = np.moveaxis(arrays[k], ends[k], axes[k])
            if out is not None and out.dtype != result.dtype:
                np.copyto(out, result)
            results.append(out if out is not None else result if result.ndim else result[()])
        return results

    def _sizes(self, inputs: Sequence[Any]) -> tuple[tuple[int, ...], dict[str, int]]:
        """The shape of the loop, and the size that each name stands for."""
        sizes, outer = dict[str, int](), []
        for k, (x, core) in enumerate(zip(inputs, self._cores, strict=False)):
            if (rank := x.ndim - len(core)) < 0:
                raise ValueError(f"input {k} has too few dimensions for {self.signature}")
            outer.append(x.shape[:rank])
            for name, size in zip(core, x.shape[rank:], strict=True):
                if sizes.setdefault(name, size) != size:
                    raise ValueError(
                        f"`{name}` is both {sizes[name]} and {size} in {self.signature}"
                    )
        for name in {name for core in self._cores for name in core} - sizes.keys():
            raise ValueError(f"no input gives `{name}` a size in {self.signature}")
        return np.broadcast_shapes(*outer), sizes


def _repeated(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else np.broadcast_to(x, shape)


table.instances(natives.refused, GUFunc)
