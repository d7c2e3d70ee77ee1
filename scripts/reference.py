"""Writes docs/api.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import opsmith as ops
from opsmith.build.loaded import State
from opsmith.operators import elementwise_functions, tensor_functions
from opsmith.operators.function import Function
from opsmith.operators.jit.function import Jit
from opsmith.operators.ufuncs.ufunc import Ufunc

PAGE = Path(__file__).parent.parent / "docs/api.md"
SECTIONS = {
    "Making operators": """ufunc compile jit prange constant Tensor DimVar DTypeVar Rewrite
        OpsmithError""",
    "Schemas, selections and builds": "Library Schema Selection record load",
    "PyTorch": "torch.register torch.explain",
}
RESULTS = {"ufunc": Ufunc, "compile": Function, "jit": Jit, "new_state": State}
MADE_BY_METHODS = (ops.Library, ops.Schema, ops.Selection, ops.OpsmithError)


def parameters(thing: Any) -> str:
    if not callable(thing) or any(thing is kind for kind in MADE_BY_METHODS):
        return ""
    if inspect.ismethoddescriptor(thing):
        return "(*args, **kwargs)"
    given = inspect.signature(thing).parameters.values()
    own = (x.replace(annotation=x.empty) for x in given if x.name not in ("self", "others"))
    return str(inspect.Signature(list(own)))


def described(thing: Any) -> str:
    text = re.sub(r"^(\w+): ", r"- `\1`: ", inspect.getdoc(thing) or "", flags=re.M)
    return text.replace("|", "\\|")


def table(rows: Iterable[tuple[str, Any]]) -> Iterator[str]:
    yield from ("| | |", "|---|---|")
    for name, thing in rows:
        yield f"| `{name}{parameters(thing)}` | {' '.join(described(thing).split())} |"
    yield ""


def members(kind: type) -> Iterator[str]:
    """Those that have a docstring."""
    found = (
        (name, thing)
        for name, thing in inspect.getmembers(kind)
        if name[0] != "_" and (inspect.isroutine(thing) or isinstance(thing, property))
    )
    if rows := [(f".{name}", thing) for name, thing in found if inspect.getdoc(thing)]:
        yield from table(rows)


def lines() -> Iterator[str]:
    yield from ("# API reference", "", "`make docs` writes this page from the docstrings.", "")
    for title, names in SECTIONS.items():
        yield from (f"## {title}", "")
        for name in names.split():
            thing = getattr(ops.torch if "." in name else ops, name.rpartition(".")[2])
            yield from (f"### `ops.{name}{parameters(thing)}`", "", described(thing), "")
            if thing is not ops.OpsmithError and (name in RESULTS or isinstance(thing, type)):
                yield from members(RESULTS.get(name, thing))
    yield from ("## A model's state", "", described(State), "", *members(State))
    names = sorted((*tensor_functions.__all__, *elementwise_functions.__all__))
    elementwise = [name for name in names if isinstance(getattr(ops, name), Ufunc)]
    yield from ("## Functions", "", "Each works inside an operator, and directly on arrays.", "")
    yield from table((name, getattr(ops, name)) for name in names if name not in elementwise)
    yield from ("These are elementwise, and have all the members of a `ufunc`:", "")
    calls = (f"`{name}{parameters(getattr(ops, name))}`".replace(" ", "\0") for name in elementwise)
    yield textwrap.fill(", ".join(calls), 100).replace("\0", " ")


def page() -> str:
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
