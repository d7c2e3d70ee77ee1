"""Defines operators under `torch.ops`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch

from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frameworks.adapter import only_tensors
from opsmith.frameworks.torch import fakes
from opsmith.frameworks.torch.tensors import AutogradCall, adapter, is_sharded
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.value import as_tuple
from opsmith.operators import observers
from opsmith.operators.engine.arguments import Static
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple
from opsmith.operators.operator import Operator, engine_of
from opsmith.schema.model import Kind, Schema

# Turns the dispatcher's arguments into an operator's tensors and keywords.
Unpack = Callable[[Sequence[Any], dict[str, Any]], tuple[list[Any], dict[str, Any]]]
_PRIVATE = "opsmith_calls"


@dataclass(frozen=True)
class Registered:
    engine: GraphEngine
    unpack: Unpack


registered: dict[Any, Registered] = {}  # the functional overloads
_handles: dict[str, list[Any]] = {}  # all that `register` gave for a name
_libraries: dict[str, tuple[GraphEngine | None, Any]] = {}  # PyTorch forgets one that nobody holds
_names: set[str] = set()  # of every variant
_public: dict[GraphEngine, Any] = {}
_private: dict[tuple[Any, ...], Any] = {}


def _overload(schema: Schema) -> Any:
    packet = getattr(getattr(torch.ops, schema.name.namespace or ""), schema.name.operator)
    return getattr(packet, schema.name.overload or "default")


def _define(library: Any, schema: Schema, *tags: str) -> tuple[Any, str]:
    known = [
        getattr(torch.Tag, tag) for tag in ("pt2_compliant_tag", *tags) if hasattr(torch.Tag, tag)
    ]
    _names.add(f"{schema.name.namespace}::{schema.name.operator}")
    library.define(str(schema).partition("::")[2], tags=known)
    return _overload(schema), str(schema.name).partition("::")[2]


def _is_usual(engine: GraphEngine) -> bool:
    """A traced graph forgets autocast, so a call under it becomes an operator of its own."""
    return not (engine.promotion.ambient and engine.promotion.ambient.autocast)


def _define_functional(
    library: Any, schema: Schema, engine: GraphEngine, unpack: Unpack, whole: bool
) -> Any:
    """`whole` says that the dispatcher's arguments are the operator's own."""
    overload, name = _define(library, schema)
    present = engine.current if whole else lambda: engine

    def plain(*args: Any, **kwargs: Any) -> Any:
        tensors, keywords = unpack(args, kwargs)
        return adapter.run_plain(present().for_caller(tensors), tensors, keywords, {})

    def with_autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Plain tensors need nothing more of the dispatcher, and each of its steps is slow.
        if (
            whole
            and not observers.active
            and (result := present().try_call(args, kwargs)) is not NotImplemented
        ):
            return result
        tensors, keywords = unpack(args, kwargs)
        if whole and observers.active:
            observers.notify(engine.observed(tuple(tensors), dict(keywords), False))
        own = present().for_caller(tensors)
        if (
            any(map(adapter.needs_gradient, only_tensors(tensors)))
            or torch.autograd.forward_ad._current_level >= 0
            or any(map(is_sharded, tensors))
        ):
            return AutogradCall.apply(own, keywords, *tensors)  # type: ignore[no-untyped-call]
        if whole and not _is_usual(own):
            return dispatch(own, tensors, keywords)
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        tensors, keywords = unpack(args, kwargs)
        return AutogradCall.apply(present().for_caller(tensors), keywords, *tensors)  # type: ignore[no-untyped-call]

    def fake(*args: Any, **kwargs: Any) -> Any:
        tensors, keywords = unpack(args, kwargs)
        return from_tuple(fakes.fake_results(present().for_caller(tensors), tensors, keywords))

    library.impl(name, plain, "CPU")
    library.impl(name, plain, "CUDA")
    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    library.impl(name, transformed, "FuncTorchDynamicLayerFrontMode")  # all of `torch.func`
    torch.library.register_fake(overload, fake, lib=library)
    if whole and torch.distributed.is_available():  # for inference mode, which skips autograd
        handlers = import_module("torch.distributed.tensor").DTensor._op_dispatcher
        handlers._custom_op_handlers[overload] = lambda _, args, kwargs: transformed(
            *args, **kwargs
        )
    registered[overload] = Registered(engine, unpack)
    return overload


def _define_writing(library: Any, schema: Schema, engine: GraphEngine, unpack: Unpack) -> None:
    """A direct call writes in place if it can, and else calls the functional variant and copies.
    As a composite, this variant so gets gradients, fake tensors and vmap from that one."""
    _, name = _define(library, schema, *[schema.kind.value] * (schema.kind is not Kind.MUTABLE))
    call = engine.inplace if schema.kind is Kind.INPLACE else engine

    def kernel(*args: Any, **kwargs: Any) -> Any:
        outs = (
            {"out": tuple(kwargs.pop(out.name or "") for out in schema.outs)} if schema.outs else {}
        )
        tensors, keywords = unpack(args, kwargs)
        return call(*tensors, **keywords, **outs)

    library.impl(name, kernel, "CompositeImplicitAutograd")


def _keep_inductor_off_out(
    library: Any, schema: Schema, engine: GraphEngine, unpack: Unpack
) -> None:
    """Inductor would call the variant that has the `out` tag, in a way that fails on keywords and
    on symbolic sizes. It gets a twin that has no such variant."""
    lowering = import_module("torch._inductor.lowering")
    name = f"{schema.name.namespace}::_{schema.name.operator}_alone"
    alone = Schema.parse(name + str(schema).removeprefix(str(schema.name)))
    twin = _define_functional(library, alone, engine, unpack, True)
    lower = lowering.register_lowering(_overload(schema), type_promotion_kind=None)
    lower(lowering.fallback_handler(twin))


@cache
def _keep_out_of_cache() -> None:
    """A backward operator is defined when it is traced, so a trace from PyTorch's disk cache would
    not find it. PyTorch has no way to say that of one operator, so its check is wrapped."""
    module: Any = import_module("torch._functorch._aot_autograd.autograd_cache")
    check = module.check_cacheable

    def check_ours_too(graph: torch.fx.GraphModule) -> None:
        graphs = (x.graph for x in graph.modules() if isinstance(x, torch.fx.GraphModule))
        for node in (node for own in graphs for node in own.nodes):
            packet = getattr(node.target, "overloadpacket", node.target)
            if (name := getattr(packet, "_qualified_op_name", None)) in _names:
                raise module.BypassAOTAutogradCache(f"{name} is an operator of opsmith")
        check(graph)

    module.check_cacheable = check_ours_too


def register(operator: Operator[GraphEngine]) -> Any:
    """Defines each of `operator.schemas` under `torch.ops`, and returns what has its name there.

    Another operator of the same name takes the place of the first.
    """
    if not isinstance(operator, Operator):
        raise ArgumentError(
            f"register takes an @ops.ufunc or an @ops.compile, not {operator!r:.60}"
        )
    engine = engine_of(operator)
    d = engine.definition
    if d.namespace in ("aten", "prim", "prims", _PRIVATE):
        raise InvalidValueError(f"{d.qualified_name}: that namespace is taken; use another `name=`")

    def unpack(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = {
            k: tuple(v) if isinstance(v, list) else v for k, v in kwargs.items() if v is not None
        }
        missing = [None] * (len(d.tensors) - len(args))
        return [*args, *missing], {k: given.get(k, d.defaults.get(k)) for k in d.keywords}

    earlier, library = _libraries.get(d.qualified_name, (None, None))
    handles = _handles.setdefault(d.qualified_name, [])
    if earlier is not engine:
        schemas, functional = engine.schemas, engine.functional.following(TORCH)
        if earlier:
            _public.pop(earlier, None)
            library._destroy()
        library = torch.library.Library(d.namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        _libraries[d.qualified_name] = engine, library
        for schema in schemas:
            if any(argument.writes for argument in schema.arguments):
                _define_writing(library, schema, engine, unpack)
            else:
                _public[engine] = _define_functional(library, schema, functional, unpack, True)
                _keep_inductor_off_out(library, schema, functional, unpack)
        _keep_out_of_cache()
        torch.compiler.allow_in_graph(operator)  # type: ignore[no-untyped-call]
        for handle in handles:  # or they would point at what was destroyed
            torch._ops._refresh_packet(handle)  # type: ignore[no-untyped-call]
        handles.append(getattr(getattr(torch.ops, d.namespace), d.name))
    return handles[-1]


def _define_private(engine: GraphEngine, values: Sequence[Any], forms: tuple[Any, ...]) -> Any:
    """An operator for calls like this one: its static values and absent tensors are built in."""
    d, count = engine.definition, len(engine.definition.tensors)
    examples = list(map(fakes.example, values))
    tracer = engine.on_gpu if any(x.is_cuda for x in only_tensors(values)) else engine
    results = len(
        tracer.graph_for(
            examples[:count], dict(zip(d.keywords, examples[count:], strict=True))
        ).outputs
    )
    names = (f"{_PRIVATE}::{d.namespace}_{d.name}_{n}" for n in itertools.count())
    name = next(name for name in names if name not in _libraries)
    arguments = ", ".join(f"{form} x{k}" for k, form in enumerate(forms) if isinstance(form, str))

    def unpack(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(args)
        whole = [form.value if isinstance(form, Static) else next(given) for form in forms]
        return whole[:count], dict(zip(d.keywords, whole[count:], strict=True))

    library = torch.library.Library(_PRIVATE, "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries[name] = None, library
    schema = Schema.parse(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})")
    return _define_functional(library, schema, engine, unpack, False)


def dispatch(engine: GraphEngine, tensors: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls a functional operator through PyTorch's dispatcher, whether or not it is registered."""
    d = engine.definition
    fits = all(isinstance(x, torch.Tensor | None) for x in tensors)
    public = None if d.captured else _public.get(engine.root)
    if public and fits and _is_usual(engine) and not only_tensors(keywords.values()):
        given = {k: v for k, v in keywords.items() if v is not d.defaults.get(k, ...)}
        return from_tuple(as_tuple(public(*tensors, **given)))
    values = [*tensors, *keywords.values()]
    fixed = [x is None for x in tensors] + [engine.is_static(*item) for item in keywords.items()]
    forms = tuple(
        Static(x) if static else "Tensor" if isinstance(x, torch.Tensor) else "Scalar"
        for x, static in zip(values, fixed, strict=True)
    )
    if (engine, forms) not in _private:
        _private[engine, forms] = _define_private(engine, values, forms)
    return _private[engine, forms](
        *(x for x, static in zip(values, fixed, strict=True) if not static)
    )
