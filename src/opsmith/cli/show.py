"""`opsmith show`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from opsmith.errors import InvalidValueError, suggestion
from opsmith.operators.modules import run_file
from opsmith.operators.operator import Operator, engine_of


class Stage(StrEnum):
    GRAPH = "graph"
    KERNELS = "kernels"
    SOURCE = "source"


def find_operator(reference: str) -> Operator[Any]:
    path, _, name = reference.rpartition(":")
    if not path or not name:
        raise InvalidValueError(f"expected FILE.py:NAME, not {reference!r}")
    operators = {k: v for k, v in run_file(Path(path)).items() if isinstance(v, Operator)}
    if name not in operators:
        known = f" It has: {', '.join(operators)}." if operators else ""
        raise InvalidValueError(
            f"{path} has no operator {name!r}.{suggestion(name, operators) or known}"
        )
    return operators[name]


def show(
    operator: Annotated[str, typer.Argument(metavar="FILE.py:NAME")],
    stage: Annotated[Stage, typer.Option(help="What to print.")] = Stage.GRAPH,
    dtype: Annotated[str | None, typer.Option(help="The tensors' dtype.")] = None,
) -> None:
    """Print an operator's graph, its kernels or its generated source."""
    found = find_operator(operator)
    print(
        found.source("cpu", dtype)
        if stage is Stage.SOURCE
        else engine_of(found).current().show(stage, dtype)
    )
