"""The stand-in for an argument while a body is traced."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from opsmith.errors import TraceError, error_like, own_errors
from opsmith.frontend.aliases import VIEWS, Place
from opsmith.frontend.frameworks import framework_of, part
from opsmith.frontend.trace import current, located, user_location
from opsmith.ir import dtypes, sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim

F = TypeVar("F", bound=Callable[..., Any])

# Every function that can be traced, under its Array API name and under NumPy's and SciPy's.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_TORCH_KEYWORDS = frozenset(("dim", "keepdim", "unbiased", "start_dim", "end_dim"))


def traced(*aliases: str) -> Callable[[F], F]:
    """Registers a function under its name, less a trailing underscore, and under any others."""

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys((function.__name__.rstrip("_"), *aliases), function))
        return function

    return register


def handed_over(result: Any, viewed: Any = None) -> Any:
    """A result as a body gets it: in memory of its own, or in that of the tensor that it views."""
    if type(result) in (tuple, list):
        return type(result)(handed_over(item, viewed) for item in result)
    if not isinstance(result, Value) or not result.ndim:
        return result
    value = Value(result.node, result.weak)
    if isinstance(viewed, Value) and viewed.ndim:
        value._place = viewed._placed().viewed(viewed.node, value.node)
    return value


def apply(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A body's call of a traced function."""
    result = FUNCTIONS[name](*args, **kwargs)
    kept = kwargs.get("copy") is False and result.type == lift(args[0]).type
    return handed_over(result, args[0] if args and (name in VIEWS or kept) else None)


def _method(name: str) -> Callable[..., "Value"]:
    def method(self: "Value", /, *args: Any, **kwargs: Any) -> "Value":
        if not _TORCH_KEYWORDS.isdisjoint(kwargs) or (name == "flatten" and args):
            return part("torch.bodies").call(name, (self, *args), kwargs)  # type: ignore[no-any-return]
        result: Value = apply(name, self, *args, **kwargs)
        return result

    return method


def _operator(name: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    return _method(name), lambda self, other: apply(name, other, self)


def _update(name: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        result: Value = apply(name, self, other)
        if not self.ndim or current().elementwise:  # numbers do not change in place
            return result
        self.outdate()
        kinds = {x.type.kind.replace("u", "i") for x in (self, result)}
        return result.astype(self.type) if result.type != self.type and len(kinds) == 1 else result

    return method


def _call_library(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    # Another package's function may share a name and mean something else.
    homes = (np, sys.modules.get("scipy.special"))
    if name not in FUNCTIONS or not any(getattr(home, name, None) is function for home in homes):
        raise TraceError(located(f"{name} cannot be used in an operator"))
    if isinstance(function, np.ufunc) and kwargs:
        raise TraceError(located(f"{name} takes no `{next(iter(kwargs))}` inside an operator"))
    result = apply(name, *args, **kwargs)
    # NumPy's functions return NumPy's scalars, even when given Python's.
    return Value(result.node) if isinstance(result, Value) and result.weak else result


class Value:
    __slots__ = ("_node", "_place", "weak")

    def __init__(self, node: Node, weak: bool = False) -> None:
        self._node = node
        self._place: Place | None = None  # until it is viewed or updated
        self.weak = weak  # stands for a Python number

    @property
    def node(self) -> Node:
        if self._place and self._place.memory.updated:
            self._place.refuse_if_updated()
        return self._node

    def _placed(self) -> Place:
        self._place = self._place or Place()
        return self._place

    def outdate(self) -> None:
        """Notes that eager code would have changed its elements."""
        self._placed().update()

    def __repr__(self) -> str:
        return f"<traced {self.type}{list(self._node.shape) or ''}>"

    @property
    def type(self) -> DType:
        return self._node.dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def has_dims(self) -> bool:
        return bool(self._node.shape) or self._node in current().arrays

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_dim, self._node.shape))

    @property
    def size(self) -> Any:
        return from_dim(sizes.product(self._node.shape))

    def __len__(self) -> int:
        if not self.ndim:
            raise TraceError(located("a scalar has no length"))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Value"]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TraceError(
            located("a traced tensor cannot be assigned to; use ops.where or ops.concat")
        )

    def reshape(self, *shape: Any) -> Any:
        return apply("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        if len(axes) == 2 and self.ndim > 2:  # only PyTorch gives this a meaning
            return self.swapaxes(*axes)
        if axes in ((0, 1), (-2, -1)) and self.ndim == 2 and "torch" in sys.modules:
            raise TraceError(
                located(f"transpose{axes} swaps in PyTorch but not in NumPy; write .mT to swap")
            )
        return apply("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    __getitem__ = _method("getitem")
    __matmul__, __rmatmul__ = _operator("matmul")
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    min, max, argmin, argmax = map(_method, ("min", "max", "argmin", "argmax"))
    any, all, cumsum, cumprod = map(_method, ("any", "all", "cumsum", "cumprod"))
    ravel, flatten, squeeze = map(_method, ("ravel", "flatten", "squeeze"))
    swapaxes, take, dot, copy = map(_method, ("swapaxes", "take", "dot", "copy"))
    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __divmod__, __rdivmod__ = _operator("divmod")
    __pow__, __rpow__ = _operator("pow")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift")
    __iadd__, __isub__, __imul__ = map(_update, ("add", "subtract", "multiply"))
    __itruediv__, __ifloordiv__, __imod__ = map(_update, ("divide", "floor_divide", "remainder"))
    __iand__, __ior__, __ixor__ = map(_update, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = map(_update, ("bitwise_left_shift", "bitwise_right_shift"))
    __ipow__, __imatmul__ = map(_update, ("pow", "matmul"))
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_invert")
    real = property(_method("real"))
    imag = property(_method("imag"))
    conj = conjugate = _method("conj")
    astype = _method("astype")
    clip = _method("clip")
    round = _method("round")

    def __bool__(self) -> bool:
        return current().decide(FUNCTIONS["astype"](self, dtypes.BOOL).node)

    def __index__(self) -> int:
        node = self.node
        while node in current().choices:
            node = node.args[1 if current().decide(node.args[0]) else 2]
        if node.op == "const" and node.dtype.is_integer:
            return int(node.attr)
        if node.op == "size":
            if (size := current().shapes.example(node.attr)) is None:
                raise TraceError(
                    located(f"{node.attr} may be any size, so it is no Python integer")
                )
            current().shapes.assume_equal(node.attr, size)
            return size
        raise TraceError(
            located(
                "a loop bound, an axis or an index cannot depend on the data, or on a run-time "
                "keyword. Use a fixed number, or a keyword that is named in `static=`"
            )
        )

    def _refuse_concrete(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            located(
                "this needs an actual number, but the value is only known when the kernel runs. "
                + self._remedy()
            )
        )

    def _remedy(self) -> str:
        if self._node.op == "size":
            return "operator.index(n) fixes a size, and the body is then traced for each value"
        if self.type.is_integer:
            return "To index a captured array with it, write ops.take(array, indices, axis=0)"
        return "Use operators and the functions of `ops` or `np` on it"

    __float__ = __int__ = __complex__ = __array__ = __hash__ = _refuse_concrete

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise TraceError(located(f"{ufunc.__name__}.{method} cannot be used in an operator"))
        return _call_library(ufunc, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0]
        return part("torch.bodies").call(name, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        """PyTorch's methods, in a program that uses it."""
        if name[0] != "_" and "torch" in sys.modules and part("torch.bodies").knows(name):
            return lambda *args, **kwargs: part("torch.bodies").call(
                name, (self, *args), kwargs, True
            )
        raise error_like(AttributeError, located(f"a traced value has no attribute {name}"))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _call_library(function, args, kwargs)


def constant(number: Any, dtype: DType, weak: bool = False) -> Value:
    return Value(current().emit("const", (), dtype, number), weak)


def from_dim(dim: Dim) -> Any:
    """A size as a body sees it: an int, or a traced Python integer."""
    if isinstance(dim, int):
        return dim
    return Value(current().emit("size", (), dtypes.INT64, dim), weak=True)


def as_dim(size: Any) -> Dim:
    if isinstance(size, sizes.Size):
        return size
    if isinstance(size, Value) and size.node.op == "size":
        return size.node.attr  # type: ignore[no-any-return]
    with own_errors(str(user_location())):
        return operator.index(size)


def _captured(thing: Any) -> Value:
    if getattr(thing, "requires_grad", False) or getattr(thing, "stop_gradient", True) is False:
        raise TraceError(
            located("a captured tensor is a constant, so it must not need a gradient; pass it in")
        )
    name = framework_of(thing)
    array = part(f"{name}.tensors").adapter.to_array(thing) if name else np.asarray(thing)
    dtype, trace = dtypes.as_dtype(array.dtype), current()
    if array.ndim == 0:
        number = array.item()
        if dtype.kind != "c":
            return constant(number, dtype)
        parts = (constant(number.real, dtype.real).node, constant(number.imag, dtype.real).node)
        return Value(trace.emit("complex", parts, dtype))
    if trace.elementwise:
        raise TraceError(located("an elementwise body cannot use an array; pass it in"))
    return Value(trace.emit("array", (), dtype, trace.constant(array), array.shape))


def lift(thing: Any) -> Value:
    """A traced value for anything that a body may compute with."""
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, list | tuple) or hasattr(thing, "__array__"):
        return _captured(thing)
    if isinstance(thing, bool):
        return constant(thing, dtypes.BOOL, weak=True)
    if isinstance(thing, int):
        return constant(int(thing), dtypes.INT64 if thing < 2**63 else dtypes.UINT64, weak=True)
    if isinstance(thing, float):
        return constant(float(thing), dtypes.FLOAT64, weak=True)
    if isinstance(thing, complex):
        parts = (lift(thing.real).node, lift(thing.imag).node)
        return Value(current().emit("complex", parts, dtypes.COMPLEX128), weak=True)
    raise TraceError(located(f"expected a number or a traced value, not {thing!r:.60}"))
