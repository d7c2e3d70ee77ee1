"""What every operator shares: its definition, its identity, and how a call is put in order."""

import functools
import pickle
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from opsmith import _core
from opsmith.errors import ArgumentError, InvalidValueError, own_errors
from opsmith.frontend.frameworks import TENSOR_FRAMEWORKS, framework_of, part
from opsmith.frontend.promotion import ANY_TORCH_CALL, NUMPY, TORCH, Promotion
from opsmith.frontend.trace import Captures, Frozen, current, is_tracing, located
from opsmith.frontend.value import has_values
from opsmith.ir.dtypes import BOOL, COMPLEX64, FLOAT32, INT64, DType, as_dtype
from opsmith.ir.graph import Graph
from opsmith.operators.arguments import (
    Argument,
    Static,
    describe_scalar,
    describe_tensor,
    is_number,
    plain_number,
    specialises,
)
from opsmith.operators.definition import CustomGradient, Definition
from opsmith.operators.observers import Call, Given, Role, keyword_role
from opsmith.operators.outputs import check_outputs, copy_to_outputs
from opsmith.operators.schemas import schemas_of
from opsmith.schema.model import Schema


def overrides_numpy(thing: Any) -> bool:
    """Whether NumPy's ufuncs treat it as more than its data, as they do a Series or a subclass."""
    return type(thing) is not np.ndarray and hasattr(type(thing), "__array_ufunc__")


def is_symbolic(thing: Any) -> bool:
    """Whether it is a number that PyTorch is tracing."""
    return type(thing).__name__ in ("SymInt", "SymFloat")


def _is_inside_a_body(tensors: list[Any], keywords: dict[str, Any]) -> bool:
    """There, a call on Python numbers alone is traced too."""
    values = [*tensors, *keywords.values()]
    return has_values(values) or (is_tracing() and all(map(is_number, tensors)))


class Operator(_core.Dispatcher, Frozen):
    _options: tuple[str, ...] = ("out",)  # keywords that a call may have besides the body's
    __name__: str
    __qualname__: str

    def __init__(self, definition: Definition, captures: Captures | None, by_shape: bool) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = getattr(definition.function, "__name__", definition.name)
        self._definition = d = definition
        self._captures = captures or Captures()
        self._others: dict[Promotion, Self] = {}
        self._origin: Any = self  # among whose others it is
        self._backends: dict[str, Any] = {}  # what other devices keep for it
        self._backward: dict[Any, Any] = {}
        self._promotion = d.promotion or NUMPY
        self._configure(len(d.tensors), d.keywords, d.defaults, d.static, d.mutated, by_shape)

    def __repr__(self) -> str:
        return f"<operator {self._definition.qualified_name}{self._definition.signature}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        importable: Any = functools.reduce(
            lambda at, key: getattr(at, key, None), name.split("."), module
        )
        if importable is self and self.__module__ != "__main__":
            return name
        if importable is self:  # another process has another __main__
            try:
                import cloudpickle  # type: ignore[import-untyped]
            except ImportError:
                return name
            return _unpickled, (cloudpickle.dumps(_ByValue(type(self), self._definition)),)
        return type(self), (self._definition,)

    @functools.cached_property
    def functional(self) -> Self:
        """The twin of a `mutates=` operator, which returns the new values and writes to nothing."""
        d = self._definition
        return self._like(replace(d, name=d.twin_name, mutates=())) if d.mutates else self

    def _like(self, definition: Definition) -> Self:
        """An operator of the same kind, for a changed definition."""
        kind: Any = type(self)
        other: Self = kind(definition, self._captures)
        return other

    @functools.cached_property
    def schemas(self) -> list[Schema]:
        """Each variant's signature, in PyTorch's notation."""
        return schemas_of(self._definition, *self._outline())

    @abstractmethod
    def _outline(self) -> tuple[int, bool]:
        """How many results the body has, and whether the first has the first tensor's shape."""

    def _guessed_dtypes(self) -> tuple[DType, ...]:
        return self._definition.dtypes or (FLOAT32, INT64, BOOL, COMPLEX64)

    def defvjp(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the gradient. `function` takes a cotangent for each result, then the body's own
        arguments. It returns a gradient, or None, for each tensor. This works as a decorator."""
        if not callable(function):
            raise ArgumentError(f"defvjp takes a function, not {function!r:.60}")
        self._definition.gradient.function = function
        CustomGradient.changes += 1
        return function

    def source(self, target: str = "cpu", dtype: Any = None, **keywords: Any) -> str:
        """One self-contained translation unit, for tensors of `dtype` (float32 if allowed)."""
        if target == "cuda":
            return str(part("cuda").source(self, dtype, keywords))
        if target != "cpu":
            raise InvalidValueError(f"the target must be 'cpu' or 'cuda', not {target!r}")
        return self._show("source", dtype, **keywords)

    @abstractmethod
    def _show(self, stage: str, dtype: Any, /, **keywords: Any) -> str:
        """The "graph", the "kernels" or the "source", as text."""

    def _sample_dtype(self, dtype: Any) -> DType:
        allowed = self._definition.dtypes or (FLOAT32,)
        return (
            as_dtype(dtype) if dtype is not None else FLOAT32 if FLOAT32 in allowed else allowed[0]
        )

    def _sample_keywords(self, keywords: dict[str, Any]) -> tuple[Argument, ...]:
        """The keywords of an imagined call. A run-time one that has no value counts as a float."""
        definition = self._definition
        required = {name: 0.0 for name in definition.keywords if name not in definition.static}
        _, keywords = definition.bind(definition.tensors, required | definition.defaults | keywords)
        return tuple(
            Static(v) if self._is_static(k, v) else describe_scalar(v) for k, v in keywords.items()
        )

    @abstractmethod
    def _inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        """Adds a call to the body that is being traced."""

    @abstractmethod
    def _run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        """Runs a call that the native core did not take as it came. Never mutates."""

    @abstractmethod
    def _graph_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Graph:
        """The trace that serves a call."""

    def _described(self, tensors: list[Any], keywords: dict[str, Any]) -> tuple[Argument, ...]:
        return (*map(describe_tensor, tensors), *self._sample_keywords(keywords))

    def _following(self, promotion: Promotion) -> Self:
        """This operator as a caller with these rules sees it."""
        own = self._definition.promotion
        if own is ANY_TORCH_CALL and self._origin is not self and promotion is not NUMPY:
            return cast(Self, self._origin)._following(promotion)
        if own:  # of its caller's state, an `aten::` operator takes only the default dtype
            promotion = promotion.as_torch() if own is TORCH else own
        elif promotion is TORCH:
            promotion = ANY_TORCH_CALL
        if promotion is self._promotion:
            return self
        if promotion not in self._others:
            other = self._like(replace(self._definition, promotion=promotion))
            other._origin = self
            self._others.setdefault(promotion, other)
        return self._others[promotion]

    def _for_caller(self, tensors: Sequence[Any]) -> Self:
        name = next(filter(None, map(framework_of, tensors)), None)
        if name not in TENSOR_FRAMEWORKS:
            return self
        return self._following(part(f"{name}.tensors").adapter.rules_for(tensors))

    def _specialise(
        self, codes: bytes, statics: list[Any], shapes: Any, tracked: bytes | None, device: int
    ) -> Any:
        """For PyTorch's tensors, `tracked` has the places of those that need a gradient."""
        own = self
        if tracked is not None:
            own = self._following(part("torch.tensors").adapter.rules(tuple(tracked)))
        if device >= 0:
            gpu = part("torch.gpu").gpu
            return part("cuda").specialise(own, gpu, device, codes, statics, shapes)
        return own._compile(codes, statics, shapes)

    @abstractmethod
    def _compile(self, codes: bytes, statics: list[Any], shapes: Any) -> Any:
        """The code for a call that the native core describes."""

    def _bound_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """A call's tensors, its keywords, and the options that are not the body's."""
        definition = self._definition
        own = definition.signature.parameters
        options = {k: kwargs.pop(k) for k in self._options if k in kwargs and k not in own}
        count = len(definition.tensors)
        if len(args) > count and "out" not in options and isinstance(args[count], np.ndarray):
            args, options["out"] = args[:count], args[count:]  # as in np.add(a, b, out)
        return *definition.bind(args, kwargs), options

    def _observed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> Call | None:
        d = self._definition
        tensors, keywords, options = self._bound_call(args, kwargs)
        if not d.recorded or _is_inside_a_body(tensors, keywords):
            return None
        tensors, keywords = self._plain(tensors, keywords)
        optional = {
            n for n, parameter in d.signature.parameters.items() if parameter.default is None
        }
        given = [
            Given(n, Role.TENSOR, t, n in optional) for n, t in zip(d.tensors, tensors, strict=True)
        ]
        for name, value in keywords.items():
            role = keyword_role(self._is_static(name, value), value, d.defaults.get(name))
            given.append(Given(name, role, value, name in optional))
        out = options.get("out")
        outs = [x for x in (out if isinstance(out, tuple) else [out]) if hasattr(x, "shape")]
        given += [Given("out", Role.TENSOR, x) for x in outs]
        suffix = "_" if in_place else ".out" if outs else ""
        return Call(d.qualified_name + suffix, given, self._for_caller(tensors), tensors, keywords)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> Any:
        definition = self._definition
        tensors, keywords, options = self._bound_call(args, kwargs)
        updated = definition.mutated or ((0,) if in_place else ())
        if is_tracing() and current().foreign and any(map(framework_of, tensors)):
            tensors, keywords = current().foreign.converted(tensors, keywords)

        if _is_inside_a_body(tensors, keywords):
            if options or updated:
                remedy = "its `.functional` twin" if definition.mutates else "it plainly"
                raise ArgumentError(
                    located(f"{definition.name}: inside an operator, call {remedy}")
                )
            if definition.recorded:
                current().reached.add(definition.qualified_name)
            return self._inline(tensors, keywords)

        not_arrays = [
            definition.tensors[k]
            for k in updated
            if not hasattr(tensors[k], "__array_ufunc__") and not framework_of(tensors[k])
        ]
        tensors, keywords = self._plain(tensors, keywords)
        out = options.get("out")
        things = (*tensors, *keywords.values(), *(out if isinstance(out, tuple) else [out]))
        framework = next(filter(None, map(framework_of, things)), None)
        run = part(f"{framework}.tensors").adapter.run if framework else type(self)._run
        if not updated:
            return run(self, tensors, keywords, options)
        if "out" in options or (in_place and definition.mutates):
            raise ArgumentError(f"{definition.name} already writes to its arguments")
        for name in not_arrays:
            raise ArgumentError(f"{definition.name}: {name} is updated, so it must be an array")
        options["out"] = tuple(tensors[index] for index in updated)
        results = run(
            self.functional, tensors, keywords, {**options, "partial": bool(definition.mutates)}
        )
        if in_place:
            return results
        further = results[len(updated) :] if isinstance(results, tuple) else ()
        return further if len(further) > 1 else further[0] if further else None

    def _plain(
        self, tensors: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turns lists into arrays, and checks that keywords are scalars."""
        name = self._definition.name
        with own_errors(name):
            tensors = [
                t
                if isinstance(t, int | float | complex | np.number | np.bool_ | None)
                or overrides_numpy(t)
                or framework_of(t)
                or is_symbolic(t)
                else np.asarray(t)
                for t in tensors
            ]
        floats = any(
            getattr(getattr(t, "dtype", None), "kind", "f") not in "biu"
            for t in tensors
            if not isinstance(t, int)
        )
        keywords = dict(keywords)
        for key, value in keywords.items():
            if not self._is_static(key, value):
                value = keywords[key] = plain_number(value, floats)
                if (
                    not is_number(value)
                    and not is_symbolic(value)
                    and tuple(getattr(value, "shape", [1])) != ()
                ):
                    raise ArgumentError(
                        f"{name}: keyword {key} must be a number, bool, string, None, dtype or "
                        f"tuple, not {type(value).__name__}. Arrays go by position"
                    )
        return [plain_number(tensor, floats) for tensor in tensors], keywords

    def _is_static(self, keyword: str, value: Any) -> bool:
        return keyword in self._definition.static or specialises(value)

    def _as_arrays(self, tensors: list[Any]) -> list[Any]:
        def plain(tensor: Any) -> Any:
            if tensor is None or isinstance(tensor, int | float | complex):
                return tensor
            if hasattr(tensor, "mask") and isinstance(tensor, np.ndarray):
                raise ArgumentError(f"{self._definition.name} would ignore a masked array's mask")
            array = np.asarray(tensor)
            array = array.astype(as_dtype(array.dtype).numpy, copy=False)
            return array[()] if isinstance(tensor, np.generic) else array

        with own_errors(self._definition.name):
            return list(map(plain, tensors))

    def _run_on_arrays(
        self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Runs a call that has no option but `out`, through a copy if it must."""
        name, args = self._definition.name, tuple(self._as_arrays(tensors))
        only_some, out = options.pop("partial", False), options.get("out")
        result = self._try_call(args, {**keywords, **options})
        if result is not NotImplemented:
            return result
        # The outputs overlap an input, or are not for the kernels to write to as they are.
        result = self._try_call(args, {**keywords, "out": None})
        if result is NotImplemented:
            with own_errors(name):
                np.broadcast_shapes(*map(np.shape, args))
            raise ArgumentError(f"{name}: a keyword's dtype is not supported")
        results = list(result) if isinstance(result, tuple) else [result]
        outs = out if isinstance(out, tuple) else (out,)
        check_outputs(name, outs, len(results), only_some)
        return copy_to_outputs(name, self._promotion, results, outs)


# A Dask worker gets the same operator with each of its tasks, and should trace it once.
@functools.lru_cache(maxsize=64)
def _unpickled(content: bytes) -> Any:
    return pickle.loads(content)


class _ByValue:
    def __init__(self, kind: type[Operator], definition: Definition) -> None:
        self._parts = kind, (definition,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts
