"""The operators that `ops.aten` has no body for. PyTorch gives their schemas, and traces them."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from opsmith.documents import Document
from opsmith.errors import OpsmithError, error_like, separate_refusals
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frameworks.torch.transforms import TRANSFORMS
from opsmith.frontend.registry import SINGLE_CALLS
from opsmith.ir.dtypes import as_dtype
from opsmith.library.bodies import PythonBody
from opsmith.library.overloads import Kernels, SchemaRunner
from opsmith.library.patterns import RUN_TIME_TYPES, SchemaKernel
from opsmith.library.views import ViewRunner
from opsmith.schema.catalog import Catalog, Group
from opsmith.schema.model import Argument, Kind

_FILE = "packaged/ATen/native/native_functions.yaml"


@cache
def _entries() -> dict[str, str]:
    """The text of PyTorch's schema file, by the operators' names, so that one can be read alone."""
    text, found = (
        (files("torchgen") / _FILE).read_text(encoding="utf-8"),
        defaultdict[str, str](str),
    )
    for entry in re.finditer(r"^- func: (\w+).*\n(?:  .*\n)*", text, re.MULTILINE):
        found[_root(entry[1])] += entry[0].replace("reduction=Mean", "reduction=1")
    return dict(found)


def _root(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_").removesuffix("_functional")


def _for_pytorch(argument: Argument, value: Any) -> Any:
    if argument.type.base == "ScalarType" and value is not None:
        return DTYPES[as_dtype(value)]
    is_word = argument.type.base == "MemoryFormat" and isinstance(value, str)
    return getattr(torch, value) if is_word else value


def _traced(group: Group, /, **given: Any) -> Any:
    name = group.lead.schema.name
    target = getattr(getattr(torch.ops.aten, name.operator), name.overload or "default")
    named = [(a, _for_pytorch(a, given[a.name or ""])) for a in group.lead.schema.arguments]
    args = [value for argument, value in named if not argument.keyword_only]
    kwargs = {argument.name: value for argument, value in named if argument.keyword_only}
    if target in TRANSFORMS:  # PyTorch's tracer would fix their integers
        return TRANSFORMS[target](*args)
    try:
        return SINGLE_CALLS["torch"](target, args, kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        if isinstance(error, OpsmithError):
            raise
        kind = next((x for x in (IndexError, ValueError) if isinstance(error, x)), RuntimeError)
        raise error_like(kind, f"{group.label}: {error}") from None


def _is_traced(group: Group, body: PythonBody) -> bool:
    """On vectors of floats, or else of integers."""
    tensors = [a for a in body.arguments if a.type.has_tensors]
    others = [a for a in body.arguments if not a.type.has_tensors]
    kernel = SchemaKernel(group, body, (True,) * len(tensors), None)
    values = ({"bool": False, "str": a.default_value}.get(a.type.base, 1) for a in others)
    keywords = dict(zip(kernel.keywords, values, strict=True))
    for dtype in ("float32", "int64"):
        with suppress(OpsmithError), separate_refusals():
            kernel.engine.graph_for([np.ones(2, dtype)] * len(tensors), keywords)
            return True
    return False


def _body(group: Group) -> PythonBody:
    """A trial finds whether it is elementwise, and whether its numbers can wait until it runs."""
    arguments = (*group.signature.arguments, *group.options)
    names = tuple(argument.name or "" for argument in arguments)
    whole = PythonBody(partial(_traced, group), arguments, names, False, fixes_numbers=True)
    kinds = {argument.type.base for argument in arguments}
    if (
        "Tensor" not in kinds
        or not kinds <= {"Tensor", "bool", "str", *RUN_TIME_TYPES}
        or any(x.type.is_list for x in (*arguments, *group.results))
        or group.lead.schema.is_view
    ):
        return whole
    trials = (replace(whole, elementwise=True, fixes_numbers=x) for x in (False, True))
    return next((body for body in trials if _is_traced(group, body)), whole)


@cache
def _runners(root: str) -> dict[str, SchemaRunner]:
    found: dict[str, SchemaRunner] = {}
    for group in Catalog(Document(_FILE, _entries().get(root, "[]"))).groups:
        if Kind.FUNCTIONAL in group.variants:
            kernels = Kernels(group, cache(partial(_body, group)))
            for entry in group.variants.values():
                if "inplace_view" not in entry.tags:  # which would change a tensor's shape
                    kind = ViewRunner if entry.schema.is_view and root != "to" else SchemaRunner
                    found[entry.name] = kind(entry.schema, kernels)
    return found


def runners_named(name: str) -> dict[str, SchemaRunner]:
    """Each overload of `aten::<name>`."""
    own = _runners(_root(name)).items()
    return {key: runner for key, runner in own if runner.schema.name.operator == name}
