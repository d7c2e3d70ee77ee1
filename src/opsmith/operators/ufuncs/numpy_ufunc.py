"""The true `numpy.ufunc` behind an operator, which serves the rest of NumPy's protocol.

NumPy reuses whichever registered loop matches a call, so one ufunc for everything would let an
earlier call change a later result. There is one for each `Binding` instead, and each loop that
it registers is the answer it would give again.
"""

import copyreg
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.backends.protocol import Compiled
from opsmith.errors import ArgumentError, OpsmithError
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import ADD, AND, COMPLEX, IMAG, NOT_EQUAL, OR, REAL, STRICT, XOR
from opsmith.operators.engine.arguments import Argument, Operand, Static, describe_scalar
from opsmith.operators.engine.specialise import Specialiser

_IDENTITIES = {
    "add": 0,
    "multiply": 1,
    "bitwise_or": 0,
    "bitwise_xor": 0,
    "bitwise_and": -1,
    "hypot": 0,
    "gcd": 0,
}
_ORDERED = ("subtract", "divide", "floor_divide", "remainder", "fmod", "pow", "atan2", "copysign")
_NUMBER_TYPES = {
    "_PyLongDType": "int64",
    "_PyFloatDType": "float64",
    "_PyComplexDType": "complex128",
}
_registering = threading.Lock()


@dataclass(frozen=True)
class Binding:
    """All of a call that NumPy's dispatch does not see."""

    keywords: tuple[Static, ...]  # the value of each
    compiled_in: tuple[bool, ...]
    numbers: tuple[Operand | None, ...]  # for each tensor, its type if it is a Python number
    outputs: int
    dtype: DType | None = None
    folds: bool = False  # for reduce, accumulate and reduceat

    def arguments(self) -> tuple[Argument, ...]:
        pairs = zip(self.keywords, self.compiled_in, strict=True)
        return tuple(static if fixed else describe_scalar(static.value) for static, fixed in pairs)


def _dtype(meta: type) -> DType:
    return dtypes.as_dtype(_NUMBER_TYPES.get(meta.__name__) or getattr(meta, "type", meta))


def lone_primitive(node: Node) -> str | None:
    """The primitive that a binary operator's result is, if it is nothing more than that."""
    if node.op is COMPLEX:
        return "add" if _adds_parts(node) else None
    return node.op.name if _reads_both(node, 0) else None


def _adds_parts(node: Node) -> bool:
    return all(
        part.op in (ADD, STRICT[ADD])
        and _reads_both(part, 1)
        and {arg.op for arg in part.args} == {which}
        for part, which in zip(node.args, (REAL, IMAG), strict=True)
    )


def _reads_both(node: Node, depth: int) -> bool:
    sources = [arg.args[0] if depth and arg.args else arg for arg in node.args]
    return sorted(arg.op.index if isinstance(arg.op, Input) else -1 for arg in sources) == [0, 1]


def _remade(engine: Any, binding: Binding) -> Any:
    return engine.bound(binding)


def _pickled(ufunc: np.ufunc) -> Any:
    """xarray hands Dask the ufunc itself. NumPy would pickle it by its name, which ours lack."""
    resolver = _resolvers.get(id(ufunc))
    return resolver.recipe if resolver and resolver.name == ufunc.__name__ else _by_name(ufunc)


_resolvers: "weakref.WeakValueDictionary[int, Resolver]" = weakref.WeakValueDictionary()
_by_name = copyreg.dispatch_table.get(np.ufunc, lambda ufunc: ufunc.__reduce__())
copyreg.pickle(np.ufunc, _pickled)


class Resolver:
    """Answers the questions of native/extension/numpy_ufunc.cpp."""

    def __init__(self, specialiser: Specialiser, binding: Binding) -> None:
        self._specialiser, self._binding = specialiser, binding
        # pandas runs its own code for a ufunc named like one of NumPy's, so the name is qualified.
        self.name = specialiser.definition.qualified_name
        self._inputs = len(binding.numbers)
        self._keywords = binding.arguments()
        self._values = tuple(
            np.asarray(static.value, argument.dtype.numpy)
            for static, argument in zip(binding.keywords, self._keywords, strict=True)
            if isinstance(argument, Operand)
        )
        self._registered: set[tuple[type, ...]] = set()

    def make_ufunc(self, engine: Any) -> np.ufunc:
        self.recipe = _remade, (engine, self._binding)
        ufunc = _core.make_ufunc(self, self.name, self._inputs, self._binding.outputs)
        _resolvers[id(ufunc)] = self
        return ufunc

    def _arguments(self, types: list[DType]) -> tuple[Argument, ...]:
        numbers = zip(self._binding.numbers, types, strict=True)
        tensors = (n if n and n.dtype is dtype else Operand(dtype) for n, dtype in numbers)
        return (*tensors, *self._keywords)

    def _results(self, types: list[DType]) -> list[DType]:
        return [node.dtype for node in self._specialiser.graph(self._arguments(types)).outputs]

    def _choose(self, given: list[DType], wanted: DType | None) -> list[DType]:
        """The dtypes that the inputs are cast to."""
        if self._binding.folds:
            running = wanted or self._results([given[1]] * 2)[0]
            if self._results([running] * 2) != [running] or not (
                wanted or self._survives(given[1], running)
            ):
                raise ArgumentError(
                    f"{self.name} cannot fold {given[1]}: its result has another dtype"
                )
            return [running] * 2
        if wanted is None:
            return given
        numbers = self._binding.numbers
        cast = [dtype if number else wanted for number, dtype in zip(numbers, given, strict=True)]
        # Where the result is a comparison's, or `abs` of a complex, the inputs keep their dtypes.
        narrows = wanted is dtypes.BOOL or any(t.kind == "c" != wanted.kind for t in given)
        for types in (given, cast) if narrows else (cast, given):
            try:
                if set(self._results(types)) == {wanted}:
                    return types
            except OpsmithError:
                continue
        self._results(cast)
        raise ArgumentError(f"{self.name} has no loop that gives {wanted} for these arguments")

    def _survives(self, dtype: DType, running: DType) -> bool:
        """Whether the operator gives the same for elements that are first cast to its result."""
        if self._specialiser.promotion.can_store(dtype, running):
            return True
        result = self._specialiser.graph(self._arguments([dtype] * 2)).outputs[0]
        truths = [arg.op is NOT_EQUAL and arg.args[1].number == 0 for arg in result.args]
        return result.op in (AND, OR, XOR) and all(truths) and _reads_both(result, 1)

    def promote(
        self, ufunc: np.ufunc, metas: tuple[Any, ...], signature: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        count = self._inputs
        # A reduction does not know its running value's dtype yet.
        given = [_dtype(meta or metas[1]) for meta in metas[:count]]
        for index, number in enumerate(self._binding.numbers):
            if number and metas[index].__name__ in _NUMBER_TYPES:
                given[index] = number.dtype
        wanted = _dtype(signature[count]) if signature[count] else self._binding.dtype
        if self._binding.folds and not wanted and metas[0]:
            wanted = given[0]
        types = self._choose(given, wanted)
        loop = tuple(type(dtype.numpy) for dtype in (*types, *self._results(types)))
        if len(loop) != ufunc.nargs:
            raise ArgumentError(f"{self.name}: the number of results must not depend on the dtypes")
        with _registering:
            if loop not in self._registered:
                _core.add_loop(ufunc, loop, self._primitive(types) not in _ORDERED)
                self._registered.add(loop)
        # NumPy gives up unless the answer differs from the question.
        return loop if loop != metas else (*loop[:count], *[None] * ufunc.nout)

    def loop(self, descriptors: tuple[np.dtype[Any], ...]) -> tuple[Compiled, tuple[Any, ...]]:
        types = [dtypes.as_dtype(descriptor) for descriptor in descriptors[: self._inputs]]
        compiled = self._specialiser.compiled(self._arguments(types), (), self._binding.folds)
        return compiled, self._values

    def _primitive(self, types: list[DType]) -> str | None:
        return lone_primitive(self._specialiser.graph(self._arguments(types)).outputs[0])

    def identity(self, descriptor: np.dtype[Any]) -> Any:
        identity = _IDENTITIES.get(self._primitive([dtypes.as_dtype(descriptor)] * 2) or "")
        return None if identity is None else np.asarray(identity).astype(descriptor)
