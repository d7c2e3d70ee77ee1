"""The stand-in for an argument while a body is traced."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from opsmith.errors import (
    NeedsGradient,
    NeedsProcedure,
    ShapeError,
    TraceError,
    Unsupported,
    eager,
    error_like,
    own_errors,
)
from opsmith.frontend import frames
from opsmith.frontend.registry import (
    ADAPTERS,
    METHODS,
    TENSOR_FRAMEWORKS,
    framework_of,
    is_installed,
)
from opsmith.frontend.tracing import callers, labels
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.lineage import How, Lineage
from opsmith.frontend.tracing.memory import Memory, Place
from opsmith.frontend.tracing.trace import current, is_tracing, located
from opsmith.ir import dtypes, sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Captured, Const, SizeValue
from opsmith.ir.operation import Op
from opsmith.ir.primitives import COMPLEX
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Reshape

_NUMBERS = bool, int, float, complex
MOST_UNROLLED = 128  # trips of a procedure's loop that cannot be a statement


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def tuple_like(result: Any) -> Callable[[Any], Any]:
    """What makes a tuple with the same names for its items, if it has any."""
    cls = type(result)
    return getattr(cls, "_make", cls if hasattr(cls, "n_fields") else tuple)


def values_in(things: Any) -> Iterator["Value"]:
    for thing in things:
        if isinstance(thing, Value):
            yield thing
        elif isinstance(thing, tuple | list):
            yield from values_in(thing)


def has_values(things: Any) -> bool:
    return next(values_in(things), None) is not None


def apply(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A body's call of a traced function."""
    if not kwargs.keys().isdisjoint(("out", "where", "initial")):
        return FUNCTIONS["masked_call"](name, args, kwargs)
    try:
        result = FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        if len(list(frames.tracebacks(error))) > 1:
            raise
        signature = inspect.signature(FUNCTIONS[name]).parameters
        raise unsupported(
            f"{name} cannot take these arguments in an operator, only ({', '.join(signature)})"
        ) from error
    return FUNCTIONS["placed_result"](name, args, kwargs, result)


def unsupported(message: str) -> Unsupported:
    return Unsupported(located(message))


def _method(name: str) -> Callable[..., "Value"]:
    def method(self: "Value", /, *args: Any, **kwargs: Any) -> Any:
        if not frames.is_bodys(sys._getframe(1)):
            return apply(name, self, *args, **kwargs)
        return FUNCTIONS["spelled_method"](name, self, args, kwargs)

    return method


def _operate(name: str, operands: Sequence[Any]) -> Any:
    """One of Python's operators, from a method that the user's code or ours has called."""
    if current().foreign and any(map(framework_of, operands)):
        return NotImplemented
    if not frames.is_bodys(sys._getframe(2)):
        return apply(name, *operands)
    return FUNCTIONS["spelled_operator"](name, operands)


def _operator(name: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    return (
        lambda self, *other: _operate(name, (self, *other)),
        lambda self, other: _operate(name, (other, self)),
    )


def _comparison(name: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> Any:
        is_number = not (other is None or isinstance(other, str))
        return _operate(name, (self, other)) if is_number or self.ndim else NotImplemented

    return method


def _update(name: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> Any:
        if (dialect := current().dialect) and frames.is_bodys(sys._getframe(1)):
            if (found := dialect.written(name, self, (self, other))) is not NotImplemented:
                return found
        result = _operate(name, (self, other))
        return result if result is NotImplemented else FUNCTIONS["updated_by"](self, result)

    return method


class Value:
    __slots__ = (
        "is_boxed",
        "is_copy",
        "is_distinct",
        "is_new",
        "last_node",
        "place",
        "seen",
        "weak",
    )
    has_two_types = False  # as staging/unions.py's numbers do
    may_be_none = False  # as staging/phis.py says
    is_pair = False  # as special_values.py's `Extreme` is

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.last_node = node  # `node` also follows the writes since
        self.weak = weak  # stands for a Python number
        self.place: Place | None = None  # for an array that a body holds
        self.seen: Node | None = None  # the memory's content that `last_node` comes from
        self.is_distinct = False  # eager code makes a new object for it
        # What a traced function tells `handed_over`.
        self.is_boxed = False  # it is an array, even without dimensions
        self.is_copy = False  # it never views the operand
        self.is_new = False  # it has its place already

    @property
    def node(self) -> Node:
        if self.place and (content := self.place.memory.content()) is not self.seen:
            self.last_node, self.seen = self.place.read(content), content
        return self.last_node

    def at(self, place: Place | None, seen: Node | None) -> "Value":
        self.place, self.seen = place, seen
        return self

    def through(self, step: Op | None, node: Node) -> "Value":
        """`node`, which one step makes of it."""
        place = self.place
        if place and step:
            place = place.then(step, Lineage(How.STEP, [self], step))
        return Value(node, self.weak and not node.shape).at(place, self.seen)

    def made(self, how: How, *bases: "Value", by: Any = None) -> "Value":
        """The same elements, as a tensor that eager code makes from those."""
        framework = current().ambient.framework
        is_kept = framework in TENSOR_FRAMEWORKS or current().procedure or how is How.DETACH
        if not (is_kept and any(x.place for x in bases)) or (
            how is How.CALL and framework != "torch"
        ):
            return self
        own = Value(self.node).at(self.place, self.seen)
        place = own.placed()
        lineage = Lineage(how, bases, by).linking(place.memory)
        return own.at(Place(place.memory, place.steps, lineage), own.seen)

    def placed(self) -> Place:
        if not self.place:
            self.at(Place(Memory.of(self.last_node)), self.last_node)
        assert self.place
        return self.place

    def __repr__(self) -> str:
        return f"<traced {self.type}{list(self.last_node.shape) or ''}>"

    @property
    def type(self) -> DType:
        return self.last_node.dtype

    @property
    def dtype(self) -> Any:
        is_bodys = frames.is_bodys(sys._getframe(1))
        return callers.dtype_for(self.type) if is_bodys else self.type.numpy

    @property
    def ndim(self) -> int:
        return len(self.last_node.shape)

    @property
    def is_size(self) -> bool:
        return isinstance(self.last_node.op, SizeValue)

    @property
    def is_number(self) -> bool:
        """Whether it is one integer that is only known when the kernel runs."""
        return self.type.is_integer and not self.ndim and self.node.number is None

    @property
    def is_scalar_index(self) -> bool:
        return self.type.is_integer and (current().elementwise or not self.ndim)

    @property
    def has_dims(self) -> bool:
        return bool(self.last_node.shape) or self.last_node in current().eager.arrays

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_dim, self.last_node.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        FUNCTIONS["set_shape"](self, shape)

    @property
    def size(self) -> Any:
        return from_dim(sizes.product(self.last_node.shape))

    def __len__(self) -> int:
        if not self.ndim:
            raise ShapeError(located("a scalar has no length"))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Value"]:
        if current().procedure and len(self) > MOST_UNROLLED:
            what = f"a generator or a comprehension is unrolled, up to {MOST_UNROLLED} items"
            raise NeedsProcedure(located(f"{what}. Go over this array in the function's own loop"))
        return (self[index] for index in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        FUNCTIONS["spelled"](".index", "setitem", (self, key, value), {})

    def __getitem__(self, key: Any) -> "Value":
        if not frames.is_bodys(sys._getframe(1)):
            return apply("getitem", self, key)  # type: ignore[no-any-return]
        cuts = all(isinstance(x, slice) for x in (key if isinstance(key, tuple) else [key]))
        return FUNCTIONS["spelled"](".slice" if cuts else ".index", "getitem", (self, key), {})  # type: ignore[no-any-return]

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return FUNCTIONS["spelled"](
            ".reshape", "reshape", (self, shape[0] if len(shape) == 1 else shape), options
        )

    def item(self) -> Any:
        return FUNCTIONS["python_number"](apply("reshape", self, ()))

    def transpose(self, *axes: Any) -> Any:
        if len(axes) == 2 and (self.ndim > 2 or callers.framework() == "torch"):
            return self.swapaxes(*axes)  # NumPy gives the first case no meaning
        return apply("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    __matmul__, __rmatmul__ = _operator("matmul")
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    min, max, argmin, argmax = map(_method, ("min", "max", "argmin", "argmax"))
    any, all, cumsum, cumprod = map(_method, ("any", "all", "cumsum", "cumprod"))
    ravel, flatten, squeeze = map(_method, ("ravel", "flatten", "squeeze"))
    swapaxes, take, dot = map(_method, ("swapaxes", "take", "dot"))
    diagonal, trace, repeat = map(_method, ("diagonal", "trace", "repeat"))
    argsort, searchsorted, nonzero = map(_method, ("argsort", "searchsorted", "nonzero"))
    copy, fill, sort = map(_method, ("copy_in_order", "fill", "sort_in_place"))
    itemsize = property(lambda self: self.type.size)
    nbytes = property(lambda self: self.type.size * from_dim(sizes.product(self.last_node.shape)))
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
    __eq__ = _comparison("equal")  # type: ignore[assignment]
    __ne__ = _comparison("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative")[0], _operator("positive")[0]
    __abs__, __invert__ = _operator("abs")[0], _operator("bitwise_invert")[0]
    real = property(_method("real"), lambda self, new: self.real.__setitem__(..., new))
    imag = property(_method("imag"), lambda self, new: self.imag.__setitem__(..., new))
    conj = conjugate = _method("conj")
    astype = _method("astype")
    clip = _method("clip")
    round = _method("round")

    def __bool__(self) -> bool:
        return current().decide(FUNCTIONS["astype"](self, dtypes.BOOL).node)

    def __index__(self) -> int:
        node = self.node
        while node in current().numbers.choices:
            node = node.args[1 if current().decide(node.args[0]) else 2]
        if (procedure := current().procedure) and (dim := procedure.exactly(node)) is not None:
            node = lift(from_dim(dim)).node
        if node.number is not None and node.dtype.is_integer:
            return int(node.number)
        if isinstance(node.op, SizeValue):
            if (size := current().shapes.example(node.op.dim)) is None:
                raise NeedsProcedure(
                    located(f"{node.op.dim} may be any size, so it is no Python integer")
                )
            current().shapes.assume_equal(node.op.dim, size)
            return size
        raise NeedsProcedure(
            located(
                "this needs an integer that is fixed, and cannot depend on the data or on a "
                "run-time number. Use a keyword-only parameter (one after `*`) that is named in "
                "`static=`" + ", or @ops.jit" * (not procedure)
            )
        )

    def _refuse_concrete(self, *_: Any, **__: Any) -> NoReturn:
        current().strategy.wants_values = (
            True  # it may be on its way into an array that the body made
        )
        raise NeedsProcedure(
            located(
                "this needs an actual number, but the value is only known when the kernel runs. "
                + self._remedy()
            )
        )

    def _remedy(self) -> str:
        if self.is_size:
            return "operator.index(n) fixes a size, and the body is then traced for each value"
        return "Use operators and the functions of `ops` or `np` on it"

    __float__ = __int__ = __complex__ = __array__ = __hash__ = _refuse_concrete

    def __copy__(self) -> Any:
        if not (self.ndim or self.place):
            return self
        if callers.framework() in TENSOR_FRAMEWORKS:  # whose shallow copy shares its memory
            return self.through(None, self.node)
        return apply("copy", self)

    def __deepcopy__(self, memo: Any) -> Any:
        if callers.framework() in TENSOR_FRAMEWORKS and current().ambient.tracked:
            raise TraceError(located("a deep copy of a tensor has no gradient; use .clone()"))
        return apply("copy", self) if self.ndim or self.place else self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TraceError(located("a traced value cannot be pickled"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS["call_library"](
            ufunc, args, kwargs, "" if method == "__call__" else method
        )

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0]
        return METHODS["torch"].call(name, args, kwargs or {}, function)

    def __getattr__(self, name: str) -> Any:
        """PyTorch's members. A body that names one loads it."""
        is_users = is_tracing() and frames.is_bodys(sys._getframe(1))
        is_wanted = (
            is_users or callers.framework() == "torch" or (is_tracing() and current().foreign)
        )
        if name == "view" and is_users and callers.framework() == "numpy":
            return partial(FUNCTIONS["spelled_view"], self)
        if name[0] != "_" and is_wanted and is_installed("torch"):
            if (found := METHODS["torch"].member(self, name)) is not None:
                return found
        message = located(f"a traced value has no attribute {name}")
        if is_users and hasattr(callers.real_type(self.last_node, self.weak), name):
            raise error_like(AttributeError, message)
        raise eager(AttributeError, message)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return FUNCTIONS["call_library"](function, args, kwargs)


def constant(number: Any, dtype: DType, weak: bool = False) -> Value:
    return Value(current().emit(Const(number), (), dtype), weak)


def in_dialect(number: Any) -> Any:
    """There, one of Python's numbers has a dtype like any other."""
    is_pythons = number.weak if isinstance(number, Value) else type(number) in _NUMBERS
    return Value(lift(number).node) if is_pythons and current().dialect else number


def from_dim(dim: Dim) -> Any:
    """A size as a body sees it: an int, or a traced Python integer."""
    if isinstance(dim, int):
        return dim
    return Value(current().emit(SizeValue(dim), (), dtypes.INT64), weak=True)


def as_dim(size: Any) -> Dim:
    if isinstance(size, sizes.Size):
        return size
    if isinstance(size, Value) and size.is_number and (procedure := current().procedure):
        return procedure.size_of(size)
    if isinstance(size, Value) and isinstance(size.node.op, SizeValue):
        return size.node.op.dim
    with own_errors(str(frames.user_location())):
        return operator.index(size)


def _captured(thing: Any) -> Value:
    if getattr(thing, "requires_grad", False) or getattr(thing, "stop_gradient", True) is False:
        raise NeedsGradient(
            located(
                "a captured tensor needs a gradient, but would be compiled in, as in a table, "
                "beside a tensor subclass, and under a dispatch mode or a tracer. Pass it in"
            )
        )
    name, found = framework_of(thing), labels.labels_of(thing, located("a captured array"))
    array = ADAPTERS[name].to_array(thing) if name else np.asarray(thing)
    dtype, trace = dtypes.as_dtype(array.dtype), current()
    if array.ndim == 0:
        number = array.item()
        if dtype.kind != "c":
            return constant(number, dtype)
        parts = (constant(number.real, dtype.real).node, constant(number.imag, dtype.real).node)
        return Value(trace.emit(COMPLEX, parts, dtype))
    if trace.elementwise:
        raise TraceError(located("an elementwise body cannot use an array; pass it in"))
    node = trace.emit(Captured(trace.constant(array)), (), dtype)
    if found:  # in a node of their own, for another array may have the same elements
        node = Node.of(Reshape(node.shape), (node,), dtype, node.location)
        trace.labelling.labels[node] = found
    return Value(node)


def lift(thing: Any) -> Value:
    """A traced value for anything that a body may compute with."""
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, list | tuple) and has_values(thing):
        return FUNCTIONS["stack"](thing)  # type: ignore[no-any-return]
    if isinstance(thing, list | tuple | range) or hasattr(thing, "__array__"):
        return _captured(thing)
    if isinstance(thing, bool):
        return constant(thing, dtypes.BOOL, weak=True)
    if isinstance(thing, int):
        return constant(int(thing), dtypes.INT64 if thing < 2**63 else dtypes.UINT64, weak=True)
    if isinstance(thing, float):
        return constant(float(thing), dtypes.FLOAT64, weak=True)
    if isinstance(thing, complex):
        parts = (lift(thing.real).node, lift(thing.imag).node)
        return Value(current().emit(COMPLEX, parts, dtypes.COMPLEX128), weak=True)
    if current().foreign and hasattr(thing, "node"):
        return lift(current().foreign.number(thing))
    raise TraceError(located(f"expected a number or a traced value, not {thing!r:.60}"))
