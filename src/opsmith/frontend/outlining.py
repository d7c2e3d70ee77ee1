"""Merges branches where they end, rather than where their function ends.

Tracing each outcome of a whole function doubles the work with every `if`. Where a function's
source is at hand, each branching statement becomes a function of the variables it uses, and is
explored alone. The result means the same; it is only smaller.
"""

import ast
import copy
import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from opsmith.frontend import element_loops, tables
from opsmith.frontend.branches import UNSET, Unmergeable, explore, is_frozen, merge
from opsmith.frontend.element_loops import BREAKS, DONE, GOES_ON, RETURNS
from opsmith.frontend.memory import Outdated
from opsmith.frontend.sources import compiled, parsed, tree_of
from opsmith.frontend.staging.liveness import Live
from opsmith.ir.graph import Node

_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.Not, ast.Compare)
_SUBSCRIPTS = ("BINARY_SUBSCR",) if "BINARY_SUBSCR" in dis.opmap else ("BINARY_OP",)
# These leave the statement, or tie it to its function's own scope.
_PINNED = (
    *(ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.Delete),
    *(ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp),
    *(ast.Import, ast.ImportFrom, ast.Try, ast.TryStar, ast.With, ast.Match),
)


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


GLOBALS = {
    "_opsmith_run": _run_region,
    "_opsmith_unset": UNSET,
    "_opsmith_iterate": element_loops.iterate,
    "_opsmith_items": element_loops.items,
    "_opsmith_table": tables.subscripted,
}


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


class _Exits(ast.NodeTransformer):
    """Makes each way out of a trip a `return` that says which it is."""

    def __init__(self, variables: str) -> None:
        self.variables, self.depth = variables, 0  # of inner loops

    def end(self, how: int, place: ast.AST, value: ast.expr | None = None) -> list[ast.stmt]:
        lines: Any = parsed(f"return {how}, _opsmith_unset, {self.variables}", place)
        lines[0].value.elts[1] = value or lines[0].value.elts[1]
        return lines  # type: ignore[no-any-return]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Return):
            return self.end(
                RETURNS, node, node.value or ast.copy_location(ast.Constant(None), node)
            )
        if isinstance(node, ast.Break | ast.Continue) and not self.depth:
            return self.end(BREAKS if isinstance(node, ast.Break) else GOES_ON, node)
        if not isinstance(node, ast.For | ast.While):
            return node if isinstance(node, ast.FunctionDef) else self.generic_visit(node)
        self.depth += 1
        node.body = self.visit(ast.Module(node.body, [])).body
        self.depth -= 1
        node.orelse = self.visit(ast.Module(node.orelse, [])).body
        return node


class Tables(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice):
            call: Any = parsed("_opsmith_table()", node.value)[0]
            call.value.args, node.value = [node.value], call.value
        return node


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
            is_loop = isinstance(statement, ast.For | ast.While) and self._may_iterate(
                statement, set(writes)
            )
            carried = self._carried(statement, reads, writes) if is_loop else []
            if isinstance(statement, ast.If | ast.For | ast.While):
                statement.body = list(self.statements(statement.body))
                statement.orelse = list(self.statements(statement.orelse))
            own = self._iterated(statement, carried, {*reads, *writes}) if is_loop else [statement]
            yield from self._outline(own, reads, writes) if movable else own

    def _may_iterate(self, loop: ast.For | ast.While, writes: set[str]) -> bool:
        if isinstance(loop, ast.For):
            head = loop.iter
            is_range = isinstance(head, ast.Call) and getattr(head.func, "id", "") == "range"
            if not is_range or head.keywords:  # type: ignore[attr-defined]
                return False
        inside = (x for x in ast.walk(loop) if not isinstance(x, ast.Return))
        return not any(isinstance(x, _PINNED) for x in inside) and not writes & self.shared

    def _carried(self, loop: Any, reads: list[str], writes: list[str]) -> list[str]:
        """The variables that a later trip, or later code, may read."""
        live = Live().in_loop(loop).after | set(_names(ast.Module(loop.orelse, []), ast.Load))
        written = sorted(set(writes) & self.variables)
        return [x for x in written if x in live or self.reads.count(x) > reads.count(x)]

    def _iterated(self, loop: Any, carried: list[str], used: set[str]) -> list[ast.stmt]:
        """A function of one trip for element_loops.py, and the loop as it was."""
        is_for, own = isinstance(loop, ast.For), "".join(f"{name}, " for name in carried)
        inputs = own + "".join(f"{name}, " for name in sorted(used & self.variables - {*carried}))
        ends = any(
            _jumps_out(x) or any(isinstance(y, ast.Return) for y in ast.walk(x)) for x in loop.body
        )
        lines: Any = parsed(
            f"_opsmith_over = {'_opsmith_items()' if is_for else None}\n"
            f"def _opsmith_trip(_opsmith_item, {inputs}):\n"
            f"    {'_ = _opsmith_item' if is_for else 'if not _: pass'}\n"
            f"_opsmith_end = _opsmith_iterate(\n"
            f"    _opsmith_trip, _opsmith_over, {carried}, ({inputs}), {ends})\n"
            f"if _opsmith_end is None: pass\n"
            f"else:\n"
            f"    _opsmith_end, _opsmith_result, ({own}) = _opsmith_end\n"
            f"    if _opsmith_result is not _opsmith_unset and _opsmith_end == {RETURNS}:\n"
            f"        return _opsmith_result\n"
            f"    if _opsmith_end == {DONE}: pass",
            loop,
        )
        over, trip, _, choice = lines
        exits, head = _Exits(f"({own})"), trip.body[0]
        if is_for:
            over.value.args, head.targets = [loop.iter.func, *loop.iter.args], [loop.target]
            loop.iter = parsed("_opsmith_over", loop)[0].value  # type: ignore[attr-defined]
        else:
            head.test.operand, head.body = loop.test, exits.end(DONE, loop)
        trip.body += [
            *exits.visit(ast.Module(copy.deepcopy(loop.body), [])).body,
            *exits.end(GOES_ON, loop),
        ]
        choice.body, choice.orelse[-1].body = [loop], loop.orelse
        choice.orelse = choice.orelse[: None if loop.orelse else -1]
        return lines  # type: ignore[no-any-return]

    def _is_movable(self, statement: ast.stmt, reads: set[str], writes: set[str]) -> bool:
        inside = list(ast.walk(statement))
        return (
            isinstance(statement, ast.If | ast.For | ast.Assign | ast.AugAssign)
            and any(isinstance(node, _BRANCHING) for node in inside)
            and not any(isinstance(node, _PINNED) for node in inside)
            and not _jumps_out(statement)
            and not writes & self.shared
        )

    def _outline(self, own: list[ast.stmt], reads: list[str], writes: list[str]) -> list[ast.stmt]:
        written = sorted(set(writes) & self.variables)
        inputs = "".join(f"{name}, " for name in sorted({*reads, *writes} & self.variables))
        outputs = "".join(f"{name}, " for name in written)
        kept = tuple(self.reads.count(name) > reads.count(name) for name in written)
        wrapper = parsed(
            f"def _opsmith_region({inputs}): return ({outputs})\n"
            f"({outputs}) = _opsmith_run(_opsmith_region, ({inputs}), {kept})",
            own[0],
        )
        assert isinstance(wrapper[0], ast.FunctionDef)
        wrapper[0].body[:0] = own
        return wrapper


@lru_cache(maxsize=1024)
def outlined(code: CodeType, filename: str) -> CodeType:
    """`code` with its branching statements outlined, or unchanged if that cannot be done."""
    if not any(x in dis.hasjrel or dis.opname[x] in _SUBSCRIPTS for x in code.co_code[::2]):
        return code
    if (function := tree_of(code)) is None:
        return code
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    unset = sorted({*code.co_varnames, *code.co_cellvars} - arguments)
    start = parsed(
        "".join(f"{name} = " for name in unset if name.isidentifier()) + "_opsmith_unset", function
    )
    outliner, body = _Outliner(function, code), list(map(Tables().visit, function.body))
    function.body = [*start, *outliner.statements(body)]
    result = compiled(function, code)
    return result if result.co_freevars == code.co_freevars else code
