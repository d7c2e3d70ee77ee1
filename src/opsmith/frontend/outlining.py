"""Merges branches where they end, rather than where their function ends.

Tracing each outcome of a whole function doubles the work with every `if`. Where a function's
source is at hand, each branching statement becomes a function of the variables it uses, and is
explored alone. The result means the same; it is only smaller.
"""

import ast
import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from opsmith.frontend.branches import NUMERIC, Unmergeable, explore, merge
from opsmith.frontend.memory import Outdated
from opsmith.frontend.sources import compiled, parsed, tree_of
from opsmith.frontend.trace import Frozen
from opsmith.ir.graph import Node

_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.Not, ast.Compare)
# These leave the statement, or tie it to its function's own scope.
_PINNED = (
    *(ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.Delete),
    *(ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp),
    *(ast.Import, ast.ImportFrom, ast.Try, ast.TryStar, ast.With, ast.Match),
)


class _Unset(Frozen):
    def __repr__(self) -> str:
        return "a variable that is not set on this path"


UNSET = _Unset()


def is_frozen(thing: Any) -> bool:
    if isinstance(thing, tuple):
        return all(map(is_frozen, thing))
    return thing is None or isinstance(thing, (*NUMERIC, str, range, np.dtype, ModuleType, Frozen))


def run_merged(run: Callable[[], Any], inputs: tuple[Any, ...], join: Any = merge) -> Any:
    """Runs part of a body. Its branches are merged here if that is safe, and else by the caller."""
    if is_frozen(inputs):
        try:
            return explore(run, join)
        except (Unmergeable, Outdated):
            pass
    return run()


def _run_region(region: Callable[..., Any], inputs: tuple[Any, ...], kept: tuple[bool, ...]) -> Any:
    def join(condition: Node, yes: tuple[Any, ...], no: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            UNSET if not keep and (a is UNSET or b is UNSET) else merge(condition, a, b)
            for a, b, keep in zip(yes, no, kept, strict=True)
        )

    return run_merged(lambda: region(*inputs), inputs, join)


GLOBALS = {"_opsmith_run": _run_region, "_opsmith_unset": UNSET}


def _names(tree: ast.AST, context: type[ast.expr_context]) -> list[str]:
    found = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is context]
    if context is ast.Load:
        updated = (n.target for n in ast.walk(tree) if isinstance(n, ast.AugAssign))
        found += [target.id for target in updated if isinstance(target, ast.Name)]
    return found


def _jumps_out(node: ast.AST) -> bool:
    if isinstance(node, ast.Break | ast.Continue):
        return True
    inner = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    return any(map(_jumps_out, inner))


class _Outliner:
    def __init__(self, function: ast.FunctionDef, code: CodeType) -> None:
        self.variables = {*code.co_varnames, *code.co_cellvars}
        self.shared = {*code.co_cellvars, *code.co_freevars}
        self.shared.update(*(x.names for x in ast.walk(function) if isinstance(x, ast.Global)))
        self.reads = _names(function, ast.Load)

    def statements(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            reads, writes = _names(statement, ast.Load), _names(statement, ast.Store)
            movable = self._is_movable(statement, set(reads), set(writes))
            if isinstance(statement, ast.If | ast.For | ast.While):
                statement.body = list(self.statements(statement.body))
                statement.orelse = list(self.statements(statement.orelse))
            yield from self._outline(statement, reads, writes) if movable else [statement]

    def _is_movable(self, statement: ast.stmt, reads: set[str], writes: set[str]) -> bool:
        inside = list(ast.walk(statement))
        return (
            isinstance(statement, ast.If | ast.For | ast.Assign | ast.AugAssign)
            and any(isinstance(node, _BRANCHING) for node in inside)
            and not any(isinstance(node, _PINNED) for node in inside)
            and not _jumps_out(statement)
            and not writes & self.shared
        )

    def _outline(self, statement: ast.stmt, reads: list[str], writes: list[str]) -> list[ast.stmt]:
        written = sorted(set(writes) & self.variables)
        inputs = "".join(f"{name}, " for name in sorted({*reads, *writes} & self.variables))
        outputs = "".join(f"{name}, " for name in written)
        kept = tuple(self.reads.count(name) > reads.count(name) for name in written)
        wrapper = parsed(
            f"def _opsmith_region({inputs}): return ({outputs})\n"
            f"({outputs}) = _opsmith_run(_opsmith_region, ({inputs}), {kept})",
            statement,
        )
        assert isinstance(wrapper[0], ast.FunctionDef)
        wrapper[0].body.insert(0, statement)
        return wrapper


@lru_cache(maxsize=1024)
def outlined(code: CodeType, filename: str) -> CodeType:
    """`code` with its branching statements outlined, or unchanged if that cannot be done."""
    if not any(opcode in dis.hasjrel for opcode in code.co_code[::2]):
        return code
    if (function := tree_of(code)) is None:
        return code
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    unset = sorted({*code.co_varnames, *code.co_cellvars} - arguments)
    start = parsed(
        "".join(f"{name} = " for name in unset if name.isidentifier()) + "_opsmith_unset", function
    )
    function.body = [*start, *_Outliner(function, code).statements(function.body)]
    result = compiled(function, code)
    return result if result.co_freevars == code.co_freevars else code
