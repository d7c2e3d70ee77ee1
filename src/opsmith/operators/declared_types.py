"""Holds a compiled function's calls to its annotations."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.annotations import DimVar, DTypeVar, Tensor
from opsmith.ir.dtypes import DType
from opsmith.ir.sizes import Shape, Symbol

MAX_OVERLOADS = 4096


@dataclass(frozen=True, repr=False)
class Overload:
    """One combination of the dtype variables."""

    dtypes: Mapping[str, str]  # of each annotated tensor
    text: str

    def __repr__(self) -> str:
        return self.text


def _from_paddle(annotation: Any, variables: dict[Any, DTypeVar]) -> Tensor:
    """Paddle's dtype variables lose their names, so each is known by its identity."""
    dims = (
        DimVar(dim.name_or_value, dim.min, dim.max) if hasattr(dim, "name_or_value") else dim
        for dim in annotation.shape
    )
    dtype = annotation.dtype
    if hasattr(dtype, "candidates"):
        dtype = variables.setdefault(dtype, DTypeVar(f"T{len(variables)}", *dtype.candidates))
    return Tensor(dims, dtype)


def read_annotations(function: Any, scope: Mapping[str, Any]) -> dict[str, Tensor]:
    """The `Tensor` annotations. Strings may use the names in `scope`, where it was defined."""
    signature = inspect.signature(function)
    written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    found, variables = {}, dict[Any, DTypeVar]()
    for name, annotation in {**written, "return": signature.return_annotation}.items():
        for _ in range(2):  # a quoted annotation is quoted again by `from __future__`
            if not isinstance(annotation, str):
                break
            try:
                annotation = eval(annotation, {**getattr(function, "__globals__", {}), **scope})
            except (NameError, AttributeError, SyntaxError) as error:
                if "Tensor(" in annotation:
                    raise ArgumentError(f"cannot read the annotation of {name}: {error}") from None
        if type(annotation).__module__ == "paddle.incubate.cc.typing":
            annotation = _from_paddle(annotation, variables)
        if isinstance(annotation, Tensor):
            found[name] = annotation
    return found


class Signature:
    def __init__(self, name: str, tensors: Sequence[str], types: Mapping[str, Tensor]) -> None:
        self.name, self.tensors = name, tensors
        self.types = {tensor: types[tensor] for tensor in tensors if tensor in types}
        dtypes = (annotation.dtype for annotation in self.types.values())
        self.variables = list(dict.fromkeys(d for d in dtypes if isinstance(d, DTypeVar)))
        limits: dict[str, tuple[float, float]] = {}
        for dim in (dim for annotation in self.types.values() for dim in annotation.shape):
            if dim.name is not None:
                low, high = limits.get(dim.name, (dim.min, dim.max))
                low, high = limits[dim.name] = max(low, dim.min), min(high, dim.max)
                if low > high:
                    raise InvalidValueError(f"{name}: the bounds given for {dim.name} disagree")
        self.symbols = {key: Symbol(key, *bounds) for key, bounds in limits.items()}

    def size(self, dim: DimVar) -> Any:
        if dim.name is None:
            return dim.min
        symbol = self.symbols[dim.name]
        return int(symbol.low) if symbol.low == symbol.high else symbol.size

    def example(self, annotation: Tensor, rank: int) -> tuple[int, ...]:
        """A shape that fits."""
        symbols = (self.symbols.get(dim.name or "") for dim in annotation.shape)
        pairs = zip(annotation.shape, symbols, strict=True)
        dims = tuple(int(max(s.low, min(s.high, 2))) if s else dim.min for dim, s in pairs)
        return (2,) * (rank - len(dims)) + dims

    def choices(self) -> Iterator[dict[str, DType]]:
        for chosen in itertools.product(*(variable.dtypes for variable in self.variables)):
            picks: dict[Any, Any] = dict(zip(self.variables, chosen, strict=True))
            yield {name: picks.get(t.dtype, t.dtype) for name, t in self.types.items()}

    def overloads(self, limit: int = MAX_OVERLOADS) -> list[Overload]:
        found = []
        for choice in itertools.islice(self.choices(), limit + 1):
            parts = (
                f"{t}: {choice[t]}{self.types[t].dims}" if t in choice else t for t in self.tensors
            )
            names = {tensor: dtype.name for tensor, dtype in choice.items()}
            found.append(Overload(names, f"{self.name}({', '.join(parts)})"))
        if len(found) > MAX_OVERLOADS:
            raise InvalidValueError(f"{self.name} has more than {MAX_OVERLOADS} overloads")
        return found[:limit]

    def check_dtypes(self, dtypes: Mapping[str, DType]) -> None:
        chosen: dict[DTypeVar, DType] = {}
        for name in (name for name in dtypes if name in self.types):
            wanted, dtype = self.types[name].dtype, dtypes[name]
            if isinstance(wanted, DTypeVar) and dtype in wanted.dtypes:
                wanted = chosen.setdefault(wanted, dtype)
            if wanted is not dtype:
                given = ", ".join(f"{key}: {value}" for key, value in dtypes.items())
                valid = "".join(f"\n  {overload}" for overload in self.overloads(64))
                raise ArgumentError(
                    f"{self.name} has no overload for ({given}). Valid signatures:{valid}"
                )

    def declared(self, name: str, shape: Shape) -> Iterator[tuple[int, DimVar]]:
        """Each annotated dimension of a tensor, with its index."""
        annotation = self.types[name]
        batch = len(shape) - len(annotation.shape)
        if batch < 0 or (batch > 0 and not annotation.batched):
            wanted = f"{'at least ' * annotation.batched}{len(annotation.shape)}"
            raise InvalidValueError(
                f"{self.name}: {name} must have {wanted} dimension(s), {annotation.dims}, but has "
                f"rank {len(shape)} and shape {shape}"
            )
        return enumerate(annotation.shape, batch)

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        first: dict[str, tuple[int, str]] = {}
        for name in (name for name in shapes if name in self.types):
            for index, dim in self.declared(name, shapes[name]):
                size, place = shapes[name][index], f"{self.name}: dimension {index} of {name}"
                if dim.name is None:
                    if size != dim.min:
                        raise InvalidValueError(f"{place} must be {dim.min}, but is {size}")
                    continue
                symbol = self.symbols[dim.name]
                if not symbol.low <= size <= symbol.high:
                    bound = f"least {symbol.low}" if size < symbol.low else f"most {symbol.high}"
                    raise InvalidValueError(f"{place}, {dim}, must be at {bound}, but is {size}")
                seen, where = first.setdefault(dim.name, (size, name))
                if seen != size:
                    raise InvalidValueError(
                        f"{self.name}: {dim} is {seen} in {where} but {size} in {name} "
                        f"(dimension {index})"
                    )
