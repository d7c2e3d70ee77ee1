"""Finds the code for a call: by its version, its caller's rules, its device and its types."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, cast

from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.cuda.devices import Device
from opsmith.backends.protocol import Compiled
from opsmith.errors import is_refusal, own_errors
from opsmith.frontend.capture.raising import unfinished
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.registry import (
    ADAPTERS,
    TENSOR_FRAMEWORKS,
    framework_of,
    is_on_gpu,
)
from opsmith.frontend.tracing.body import prepare
from opsmith.frontend.tracing.promotion import ANY_TORCH_CALL, NUMPY, TORCH, Promotion
from opsmith.frontend.tracing.trace import is_tracing
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph
from opsmith.ir.orders import Ranks
from opsmith.operators.definition import Definition
from opsmith.operators.engine.arguments import (
    Argument,
    Operand,
    Static,
    decode,
    decode_orders,
    describe_scalar,
    describe_tensor,
    on_host,
    specialises,
)
from opsmith.operators.engine.engine import C, Engine
from opsmith.operators.engine.stored_calls import StoredCalls
from opsmith.operators.engine.tracer import Sizes, Traced, Tracer

_MOST_SETTLED = 256


def _kind(x: Any) -> Any:
    """It tells apart what `describe_tensor` does, in a fraction of the time."""
    if hasattr(x, "shape"):
        return type(x), x.dtype, *x.shape
    return x if type(x) is bool else (type(x), type(x) is int and x >= 2**63)


class Dispatcher(Engine[C]):
    """The native core asks `specialise` for the code of each kind of call that it takes.

    A version takes the captured arrays as further tensors.
    """

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures)
        self.promotion = definition.promotion or NUMPY
        self.tracer = Tracer(definition, self.promotion, self.captures)
        self.origin = self  # among whose others it is
        self.backwards: dict[Any, Self] = {}
        self._others: dict[Promotion, Self] = {}
        self._settled: set[Any] = set()  # calls that are known not to outgrow its version

    @functools.cached_property
    def stored(self) -> StoredCalls:
        return StoredCalls(self.definition, self.promotion, self.captures)

    @functools.cached_property
    def functional(self) -> Self:
        d = self.definition
        return self.like(replace(d, name=d.twin_name, mutates=())) if d.mutates else self

    def like(self, definition: Definition, captures: Captures | None = None) -> Self:
        """An engine of the same kind, for a changed definition."""
        kind: Any = type(self)
        other: Self = kind(definition, captures or self.captures)
        other.root = self.root
        return other

    def under(self, version: Captures) -> Self:
        if version is self.captures:
            return self
        if (found := version.engines.get(self)) is None:
            d = (
                self.definition
                if version.operands is None
                else self.definition.taking(version.operands)
            )
            found = version.engines.setdefault(self, self.like(d, version))
        return cast(Self, found)

    def current(self) -> Self:
        """The version that has the present values of all that the body captures compiled in."""
        if not self.definition.is_users:
            return self
        version, _ = self.history.find(False)
        if is_tracing():
            prepare(current()).reads.relied.append(version)
        return self.under(version)

    def outgrows(self, arguments: tuple[Argument, ...], shapes: Sizes) -> bool:
        """Whether the body needs more for this call than this version fetches. A call asks before
        it enters a framework, from where it could not start again with further tensors."""
        captures, shapes = self.captures, () if self.definition.elementwise else shapes
        if captures.operands is None:
            return False
        if not captures.is_retired and self.stored.knows(arguments, shapes):
            return False
        with self._tracing():
            return captures.is_retired or self.tracer.outgrows(arguments, shapes)

    def is_outgrown_by(self, tensors: list[Any], keywords: dict[str, Any]) -> bool:
        if self.captures.operands is None:
            return False
        is_on_a_gpu = any(map(is_on_gpu, tensors))
        kinds = [Static(x) if self.is_static(k, x) else _kind(x) for k, x in keywords.items()]
        if (key := (is_on_a_gpu, *map(_kind, tensors), *kinds)) in self._settled:
            return False
        if self.definition.elementwise and any(x is None for x in tensors):
            return False  # it is about to be refused
        with own_errors(self.definition.name):
            call = self.sized(tensors, keywords)
        if (self.on_gpu if is_on_a_gpu else self).outgrows(*call):
            return True
        self._settled = {key} if len(self._settled) == _MOST_SETTLED else self._settled | {key}
        return False

    @property
    def as_function(self) -> Any:
        """The `FunctionEngine` of the same calls. It has a program for each rank."""
        return self

    @functools.cached_property
    def traced_for_gpu(self) -> Self:
        return self.like(self.definition.unrecorded(on_gpu=True))

    @functools.cached_property
    def traced_for_bare(self) -> Self:
        return self.like(self.definition.unrecorded(is_bare=True))

    @property
    def on_gpu(self) -> Any:
        """The `FunctionEngine` that its calls on a GPU are traced by."""
        return self.as_function.traced_for_gpu

    def following(self, promotion: Promotion) -> Self:
        """This operator as a caller with these rules sees it."""
        own = self.definition.promotion
        if own is ANY_TORCH_CALL and self.origin is not self and promotion is not NUMPY:
            return cast(Self, self.origin).following(promotion)
        if own:  # of its caller's state, an `aten::` operator takes only the default dtype
            promotion = promotion.as_torch() if own is TORCH else own
        elif promotion is TORCH:
            promotion = ANY_TORCH_CALL
        if promotion is self.promotion:
            return self
        if promotion not in self._others:
            other = self.like(replace(self.definition, promotion=promotion))
            other.origin = self
            self._others.setdefault(promotion, other)
        return self._others[promotion]

    def for_each_caller(self) -> list[Self]:
        """This operator under each set of rules that it has met."""
        return [self, *(x for own in self._others.values() for x in own.for_each_caller())]

    def for_caller(self, tensors: Sequence[Any]) -> Self:
        name = next(filter(None, map(framework_of, tensors)), None)
        if name not in TENSOR_FRAMEWORKS:
            return self
        return self.following(ADAPTERS[name].rules_for(tensors))

    def specialise(
        self,
        codes: bytes,
        statics: list[Any],
        shapes: Any,
        orders: bytes,
        promotion: Promotion | None,
        device: Device | None,
        may_decline: bool,
    ) -> Compiled | None:
        """The code for a call that the native core describes. None if it outgrows the version."""
        own = self.following(promotion) if promotion else self
        count = len(self.definition.signature.parameters)
        twin: Any = own.on_gpu if device else own
        arguments, outs = decode(codes, statics, count)
        ranks = decode_orders(codes, orders)
        if may_decline and twin.outgrows(arguments, shapes):
            return None
        with self._tracing():
            if device is None:
                found = own.compiled(arguments, shapes, outs, ranks)
            else:
                backend = Cuda(on_host(codes[:count]), twin.definition.allow_tf32, device)
                found = twin.link(twin.tracer.traced(arguments, shapes), outs, backend, ranks)
        return replace(found, unfinish=unfinished) if self.captures.has_changes else found

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """If the body changes objects and then fails, only Python can leave them as it would."""
        try:
            yield
        except Exception as error:
            if not self.captures.has_changes or is_refusal(error):
                raise
            raise unfinished(error) from error.__cause__

    @abstractmethod
    def compiled(
        self,
        arguments: tuple[Argument, ...],
        shapes: Any,
        outs: tuple[DType, ...],
        ranks: tuple[Ranks, ...] = (),
    ) -> Compiled:
        """For the CPU."""

    def is_static(self, keyword: str, value: Any) -> bool:
        return keyword in self.definition.static or specialises(value)

    def _sample_keywords(self, keywords: dict[str, Any]) -> tuple[Argument, ...]:
        """The keywords of an imagined call. A run-time one that has no value counts as a float."""
        definition = self.definition
        required = {name: 0.0 for name in definition.keywords if name not in definition.static}
        _, keywords = definition.bind(definition.tensors, required | definition.defaults | keywords)
        return tuple(
            Static(v) if self.is_static(k, v) else describe_scalar(v) for k, v in keywords.items()
        )

    def described(self, tensors: list[Any], keywords: dict[str, Any]) -> tuple[Argument, ...]:
        return (*map(describe_tensor, tensors), *self._sample_keywords(keywords))

    def operands(self, tensors: list[Any], keywords: dict[str, Any]) -> list[Any]:
        values = zip((*tensors, *keywords.values()), self.described(tensors, keywords), strict=True)
        return [value for value, argument in values if isinstance(argument, Operand)]

    def sized(
        self, tensors: list[Any], keywords: dict[str, Any]
    ) -> tuple[tuple[Argument, ...], Sizes]:
        """A call as a tracer takes it."""
        arguments = self.described(tensors, keywords)
        pairs = zip((*tensors, *keywords.values()), arguments, strict=True)
        return arguments, [
            tuple(getattr(x, "shape", ())) for x, own in pairs if isinstance(own, Operand)
        ]

    def traced_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Traced:
        return self.tracer.traced(*self.sized(tensors, keywords))

    def graph_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Graph:
        return self.traced_for(tensors, keywords).graph
