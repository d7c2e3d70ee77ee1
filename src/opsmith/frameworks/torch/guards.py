"""What an exported program assumed of its sizes, besides their ranges. It keeps that as source."""

import math
import re
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as trees

from opsmith.errors import TraceError
from opsmith.frontend.capture import calls
from opsmith.frontend.staging.branches import explore
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.value import Value


def _guards(program: Any) -> list[str]:
    # The library takes any strides.
    return [x for x in program._guards_code if not re.search(r"\.(stride|storage_offset)\(", x)]


def _arguments(program: Any, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """What the guards call `L`."""
    specs = [x for x in program.graph_signature.input_specs if x.kind is InputKind.USER_INPUT]
    flat = [
        SimpleNamespace(size=partial(shapes.get, spec.arg.name))
        if spec.arg.name in shapes
        else getattr(spec.arg, "value", None)
        for spec in specs
    ]
    signature = program.module_call_graph[0].signature
    args, kwargs = trees.tree_unflatten(flat, signature.in_spec)
    named = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    starred: dict[str, dict[int, Any]] = {}
    for name, value in named.items():
        if found := re.fullmatch(r"(\w+)_(\d+)", name):
            starred.setdefault(found[1], {})[int(found[2])] = value
    return {"flat_args": flat, "args": args, "kwargs": kwargs, **starred, **named}


def hold(program: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """For inputs of these shapes."""
    guards = _guards(program)
    scope = {"torch": torch, "math": math, "inf": math.inf}
    try:
        scope["L"] = guards and _arguments(program, shapes)
        return all(eval(guard, scope) for guard in guards)
    except (KeyError, AttributeError, NameError, TypeError):  # `insist_on_guards` says which
        return False


def insist_on_guards(program: Any, tensors: Mapping[str, Value]) -> None:
    """`program` is as it was loaded, and `tensors` are its inputs by name."""
    guards, shapes = _guards(program), {name: x.shape for name, x in tensors.items()}
    scope: dict[str, Any] = {
        f.__name__: partial(calls.call, f) for f in (min, max, round, int, float)
    }
    own = {name: partial(calls.call, x) if callable(x) else x for name, x in vars(math).items()}
    scope["math"] = SimpleNamespace(**own)
    sym = SimpleNamespace(sym_float=scope["float"], sym_int=scope["int"], sym_not=lambda x: not x)
    sym.sym_min, sym.sym_max, sym._sym_sqrt = scope["min"], scope["max"], scope["math"].sqrt
    scope |= {"torch": sym, "inf": math.inf, "L": guards and _arguments(program, shapes)}
    for guard in guards:
        try:
            holds = explore(partial(eval, guard, scope))
        except (KeyError, AttributeError, NameError) as error:
            raise TraceError(
                f"cannot read the export's guard {guard:.200} ({error!r}); "
                "give each dynamic size a named Dim"
            ) from None
        text = re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()", ".shape")
        insist(holds, f"the model was exported only for sizes where {text:.200}")
