"""The JAX primitive that stands for every operator, and its rule for each transformation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opsmith.backends.cpu.backend import CPU
from opsmith.errors import ArgumentError, error_like
from opsmith.frameworks.jax import ffi
from opsmith.ir import sizes
from opsmith.ir.dtypes import as_dtype
from opsmith.operators import observers
from opsmith.operators.engine.arguments import Argument, Operand, Static
from opsmith.operators.engine.backward import backward_of, forward_of
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.tracer import Traced

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Call:
    """All of a call but its arrays. There is one of those for each argument that is not static."""

    engine: GraphEngine
    arguments: tuple[Argument, ...]  # the tensors, and then the keywords
    tangent_of: "tuple[Call, tuple[int, ...]] | None" = None  # a call, and its tensors that vary

    def __repr__(self) -> str:
        return self.engine.definition.qualified_name

    @property
    def places(self) -> list[int]:
        """Each array's, among the arguments."""
        return [k for k, x in enumerate(self.arguments) if isinstance(x, Operand)]

    def shapes(self, arrays: Sequence[Any]) -> Shapes:
        """A Python number travels as its bytes, since JAX may have no type that holds it."""
        forms = (x for x in self.arguments if isinstance(x, Operand))
        return tuple(() if form.scalar else x.shape for form, x in zip(forms, arrays, strict=True))

    def extended(self, engine: GraphEngine, arrays: Sequence[Any], more: Sequence[Any]) -> Any:
        """The call of a derivative, which takes `more` tensors or Nones after ours."""
        count = len(self.engine.definition.tensors)
        forms = tuple(Static(None) if x is None else operand(x) for x in more)
        split = sum(k < count for k in self.places)
        call = Call(engine, (*self.arguments[:count], *forms, *self.arguments[count:]))
        return call, [*arrays[:split], *(x for x in more if x is not None), *arrays[split:]]


def operand(array: Any) -> Operand:
    return Operand(as_dtype(array.dtype), scalar=not array.ndim)


@lru_cache(maxsize=4096)
def outgrows(call: Call, shapes: Shapes) -> bool:
    return bool(call.engine.as_function.outgrows(call.arguments, shapes))


@lru_cache(maxsize=4096)
def _traced(call: Call, shapes: Shapes) -> tuple[Traced, list[ffi.Buffer]]:
    """And its results."""
    traced = call.engine.as_function.tracer.traced(call.arguments, shapes)
    known = traced.domain.values(shapes)
    for requirement in traced.requirements:
        if sizes.substitute(requirement.violation, known) != 0:
            raise error_like(requirement.kind, requirement.message)
    results: list[Any] = [
        (
            tuple(sizes.substitute(dim, known) for dim in node.shape),
            as_dtype(jax.dtypes.canonicalize_dtype(node.dtype.numpy)),
        )
        for node in traced.graph.outputs
    ]
    return traced, results


@lru_cache(maxsize=4096)
def _key(call: Call, shapes: Shapes) -> int:
    traced, results = _traced(call, shapes)
    compiled = call.engine.as_function.link(traced, tuple(dtype for _, dtype in results), CPU)
    dtypes = (node.dtype for node in traced.graph.inputs)
    return ffi.key_for(compiled, list(zip(shapes, dtypes, strict=True)), results)


def _varying(kind: Any) -> frozenset[Any]:
    """Inside `shard_map`, the mesh's axes along which devices hold different values."""
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def bind(call: Call, arrays: Sequence[Any]) -> Any:
    """Makes every array vary as any does. The transpose of that sums a shared one's gradient."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        own = [_varying(jax.typeof(x)) for x in arrays]
        lacking = (tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own)
        pairs = zip(arrays, lacking, strict=True)
        arrays = [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]
    return primitive.bind(*arrays, call=call)


def _results(*arrays: Any, call: Call) -> list[Any]:
    """They vary as the arrays do. Along the mesh's other axes, each device computes all of them."""
    first, results = arrays[0], _traced(call, call.shapes(arrays))[1]
    whole = jax.sharding.NamedSharding(first.sharding.mesh, jax.sharding.PartitionSpec())
    return [
        first.update(shape=shape, dtype=dtype.numpy, weak_type=False, sharding=whole)
        for shape, dtype in results
    ]


def _through_ffi(*arrays: Any, call: Call) -> Any:
    types = _results(*map(jax.typeof, arrays), call=call)
    return jax.ffi.ffi_call(ffi.TARGET, types)(
        *arrays, key=np.int64(_key(call, call.shapes(arrays)))
    )


def _not_on_cpu(*_: Any, call: Call) -> Any:
    raise ArgumentError(f"{call}: JAX's arrays must be on the CPU")


@lru_cache(maxsize=4096)
def _jitted(call: Call) -> Any:
    return jax.jit(partial(primitive.bind, call=call))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    results, d = primitive.bind(*arrays, call=call), call.engine.definition
    pairs = zip(call.places, tangents, strict=True)
    varying = {k: x for k, x in pairs if type(x) is not ad.Zero and x.dtype != jax.dtypes.float0}
    for k in (k for k in varying if k >= len(d.tensors)):
        keyword = d.keywords[k - len(d.tensors)]
        raise ArgumentError(f"{d.name}: keyword {keyword} gets no gradient; make it positional")
    found = [None] * len(results)
    if wanted := tuple(varying):
        forward, own = call.extended(forward_of(call.engine, wanted), arrays, [*varying.values()])
        found = bind(replace(forward, tangent_of=(call, wanted)), own)
    return results, [
        x
        if wanted and jnp.issubdtype(y.dtype, jnp.inexact)
        else ad.Zero(jax.typeof(y).to_tangent_aval())
        for x, y in zip(found, results, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    """Only the call of a forward derivative is linear. Its transpose is the backward pass."""
    if call.tangent_of is None:
        raise ArgumentError(f"{call} is not linear, so JAX cannot transpose it")
    origin, varying = call.tangent_of
    first = sum(k < len(origin.engine.definition.tensors) for k in origin.places)
    places = [k for k in range(first, first + len(varying)) if ad.is_undefined_primal(arrays[k])]
    wanted = tuple(varying[k - first] for k in places)
    # JAX's cotangents are the conjugates of ours.
    grads = [None if type(x) is ad.Zero else jnp.conj(x) for x in cotangents]
    shapes = {x.shape for x in (*(arrays[k].aval for k in places), *grads) if x is not None}
    elementwise = origin.engine.definition.elementwise and len(shapes) == 1
    elementwise &= all(x is not None for x in grads)
    observers.notify_training(origin.engine.definition.qualified_name)
    backward, own = origin.extended(
        backward_of(origin.engine, wanted, len(grads), elementwise),
        [*arrays[:first], *arrays[first + len(varying) :]],
        grads,
    )
    found = dict(zip(places, bind(backward, own), strict=True))
    return [_like(x.aval, jnp.conj(found[k])) if k in found else None for k, x in enumerate(arrays)]


def _like(kind: Any, x: Any) -> Any:
    """Along a mesh's explicit axes, the sharding is part of a type."""
    x = x.astype(kind.dtype)
    return jax.sharding.reshard(x, kind.sharding) if any(kind.sharding.spec) else x


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> Any:
    moved = {k: jnp.moveaxis(arrays[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}
    forms: Any = [call.arguments[k] for k in call.places]
    count = len(call.engine.definition.tensors)
    if call.engine.definition.elementwise and not any(
        forms[k].weak or call.places[k] >= count for k in moved
    ):
        items = [
            jax.ShapeDtypeStruct(moved[k].shape[1:], x.dtype) if k in moved else x
            for k, x in enumerate(arrays)
        ]
        rank, own, arguments = max(map(len, call.shapes(items))), list(arrays), list(call.arguments)
        for k, x in moved.items():
            own[k] = jnp.expand_dims(x, range(1, 2 + rank - x.ndim))
            arguments[call.places[k]] = operand(own[k])
        results = primitive.bind(*own, call=_with_arguments(call, tuple(arguments)))
    else:  # a function may use its tensors' axes in any way, so it runs once for each item

        def one(item: dict[int, Any]) -> Any:
            return primitive.bind(*(item.get(k, x) for k, x in enumerate(arrays)), call=call)

        results = jax.lax.map(one, moved)
    return results, [0] * len(results)


def _with_arguments(call: Call, arguments: tuple[Argument, ...]) -> Call:
    if call.tangent_of is None:
        return Call(call.engine, arguments)
    origin, varying = call.tangent_of
    count = len(origin.engine.definition.tensors)
    own = _with_arguments(origin, (*arguments[:count], *arguments[count + len(varying) :]))
    return Call(call.engine, arguments, (own, varying))


primitive = Primitive("opsmith")
primitive.multiple_results = True
primitive.def_impl(lambda *arrays, call: _run(call, arrays))
primitive.def_abstract_eval(_results)
mlir.register_lowering(primitive, mlir.lower_fun(_through_ffi), platform="cpu")
mlir.register_lowering(primitive, _not_on_cpu)
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batched


def _run(call: Call, arrays: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return _jitted(call)(*arrays)
