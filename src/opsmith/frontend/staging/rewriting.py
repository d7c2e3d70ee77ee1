"""Rewrites a function so that each branch and loop is a call of control.py.

The blocks become inner functions, which share the variables through `nonlocal`.
"""

import ast
import copy
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from opsmith.frontend.staging.liveness import Live, Names, assigned, enclosed, own_nodes
from opsmith.frontend.staging.sources import compiled, locate, parsed, tree_of

PREFIX = "_opsmith_"  # of each name that this adds. A template's `C.name` is control.py's.
# How each starts, what it does with an item, and what it gives.
_FOLDS = {
    "sum": ("0", "_opsmith_so_far = _opsmith_so_far + X", "_opsmith_so_far"),
    "any": ("False", "if X: return True", "False"),
    "all": ("True", "if not X: return False", "True"),
    **{
        name: (
            "False, False",  # as a bool gives way to any other type
            f"_opsmith_so_far = C.better({name}, _opsmith_so_far, X)",
            "C.best(_opsmith_so_far)",
        )
        for name in ("min", "max")
    },
    **dict.fromkeys(("list", "sorted"), ("[]", "_opsmith_so_far.append(X)", "_opsmith_so_far")),
    "set": ("C.display(C.set)", "_opsmith_so_far.add(X)", "_opsmith_so_far"),
}
_DICT_FOLD = "{}", "_opsmith_key = K; _opsmith_so_far[_opsmith_key] = X", "_opsmith_so_far"
_LOOP_HEADS = frozenset("range prange enumerate zip reversed product ndindex ndenumerate".split())
_GROWN = {ast.ListComp: "list", ast.SetComp: "set", ast.DictComp: "dict"}
_UNORDERED = frozenset("sum any all min max set sorted".split())  # but for rounding and ties


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return self.parts.get(node.id, node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if getattr(node.value, "id", None) != "C":
            return node
        return ast.copy_location(ast.Name(PREFIX + node.attr, node.ctx), node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        is_block = isinstance(node.value, ast.Name) and node.value.id in self.parts
        return self.visit(node.value) if is_block else self.generic_visit(node)


def _filled(template: str, place: ast.AST, **parts: Any) -> Any:
    """Statements, with each of these names replaced by its node or its statements."""
    statements = _Filler(parts).visit(ast.Module(parsed(template, place), [])).body
    for node in (x for statement in statements for x in ast.walk(statement)):
        if not hasattr(node, "lineno"):
            locate(node, place)
    return statements


def _expression(template: str, place: ast.AST, **parts: Any) -> Any:
    return _filled(f"_ = {template}", place, **parts)[0].value


def _is_pinned(node: ast.AST) -> bool:
    """Whether it would mean something else inside a lambda."""
    kinds = ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await
    return any(isinstance(x, kinds) for x in own_nodes(node))


def _called_name(node: ast.AST) -> str | None:
    function = getattr(node, "func", None)
    return getattr(function, "id", getattr(function, "attr", None))


class _Expressions(ast.NodeTransformer):
    def __init__(self) -> None:
        # Functions to define before the statement at hand. None where they would miss variables.
        self.hoisted: list[ast.stmt] | None = []

    def _in_own_scope(self, node: ast.AST) -> Any:
        outer, self.hoisted = self.hoisted, None
        self.generic_visit(node)
        self.hoisted = outer
        return node

    visit_Lambda = visit_GeneratorExp = _in_own_scope

    def _display(self, node: ast.expr, name: str, parts: Iterable[ast.expr]) -> Any:
        call = _expression(f"C.display(C.{name})", node)
        call.args += map(self.visit, parts)
        return call

    def visit_List(self, node: ast.List) -> Any:
        is_target = not isinstance(node.ctx, ast.Load)
        return self.generic_visit(node) if is_target else self._display(node, "list", node.elts)

    def visit_Set(self, node: ast.Set) -> Any:
        return self._display(node, "set", node.elts)

    def visit_Dict(self, node: ast.Dict) -> Any:
        if None in node.keys:
            return self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        return self._display(
            node, "dict", (_expression("(K, X)", node, K=k, X=x) for k, x in pairs)
        )

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> Any:
        if self.hoisted is None or _is_pinned(node) or any(x.is_async for x in node.generators):
            return self._in_own_scope(node)
        loop = self._as_loop(_GROWN[type(node)], copy.deepcopy(node), node)
        return _expression(f"{loop}() if C.may_grow() else X", node, X=self._in_own_scope(node))

    visit_ListComp = visit_SetComp = visit_DictComp = _comprehension

    def visit_Call(self, node: ast.Call) -> Any:
        """`sum`, `list` and their kin become the loops that they stand for."""
        name = getattr(node.func, "id", "")
        is_plain = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
        is_plain &= not node.keywords or name == "sorted"
        if name not in _FOLDS or not is_plain or self.hoisted is None or _is_pinned(node):
            return self.generic_visit(node)
        items: Any = copy.deepcopy(node.args[0])
        is_listed = isinstance(items, ast.ListComp) and name not in ("any", "all")
        if not isinstance(items, ast.GeneratorExp) and not is_listed:
            if name in _UNORDERED and _called_name(items) not in _LOOP_HEADS:
                items = _expression("C.unordered(X)", node, X=items)
            items = _expression("(_opsmith_x for _opsmith_x in X)", node, X=items)
        loop = _expression(f"{self._as_loop(name, items, node)}()", node)
        if name == "sorted":
            loop = ast.Call(
                node.func, [loop], [self.visit(x) for x in copy.deepcopy(node.keywords)]
            )
        test = "may_grow" if name in ("list", "set", "sorted") else "is_builtin"
        chosen = f"LOOP if C.{test}({name}, {name!r}) else X"
        return _expression(chosen, node, LOOP=loop, X=self.generic_visit(node))

    def _as_loop(self, name: str, items: Any, node: ast.expr) -> str:
        """Gives the name of a new function, which folds a comprehension."""
        start, step, end = _FOLDS.get(name, _DICT_FOLD)
        if isinstance(items, ast.DictComp):
            body = _filled(step, node, K=items.key, X=items.value)
        else:
            body = _filled(step, node, X=items.elt)
        for clause in reversed(items.generators):
            for test in reversed(clause.ifs):
                body = _filled("if T: BODY", node, T=test, BODY=body)
            body = _filled("for _ in X: BODY", node, X=clause.iter, BODY=body)
            body[0].target = clause.target
        assert self.hoisted is not None
        own = f"_opsmith_fold{len(self.hoisted)}"
        (function,) = _filled(
            f"def {own}():\n _opsmith_so_far = {start}\n BODY\n return {end}", node, BODY=body
        )
        _Function(function).rewrite()
        self.hoisted.append(function)
        return own

    def test(self, node: ast.expr) -> Any:
        """Where only its truth counts, so that the operands of `and` need not have one type."""
        if isinstance(node, ast.BoolOp) and not _is_pinned(node):
            operands = [_expression("C.truth(X)", x, X=self.test(x)) for x in node.values]
            return self._joined(node, operands)
        return self.visit(node)

    def _joined(self, node: ast.BoolOp, operands: list[ast.expr]) -> Any:
        name, result = "both" if isinstance(node.op, ast.And) else "either", operands[-1]
        for operand in reversed(operands[:-1]):
            result = _expression(f"C.{name}(X, lambda: Y)", node, X=operand, Y=result)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return node if _is_pinned(node) else self._joined(node, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _expression("C.negated(X)", node, X=self.test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _is_pinned(node):
            return node
        parts = {
            "T": self.test(node.test),
            "X": self.visit(node.body),
            "Y": self.visit(node.orelse),
        }
        return _expression("C.branch(T, lambda: X, lambda: Y)", node, **parts)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) < 2 or _is_pinned(node):
            return self.generic_visit(node)
        call = _expression("C.chain(X)", node, X=self.visit(node.left))
        for op, operand in zip(node.ops, node.comparators, strict=True):
            link = _expression("(lambda a, b: a < b, lambda: X)", node, X=self.visit(operand))
            link.elts[0].body.ops = [op]
            call.args.append(link)
        return call

    def iterable(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return self.visit(node)
        inner = (
            self.iterable if _called_name(node) in ("enumerate", "zip", "reversed") else self.visit
        )
        call = _expression("C.called(F)", node, F=self.visit(node.func))
        call.args += map(inner, node.args)
        call.keywords = list(map(self.visit, node.keywords))
        return call


class _Function:
    def __init__(self, node: ast.FunctionDef) -> None:
        self.node, self.expressions = node, _Expressions()
        every = (x for statement in node.body for x in own_nodes(statement))
        outer = [x for x in every if isinstance(x, ast.Global | ast.Nonlocal)]
        self.declarations = list(map(ast.unparse, outer))
        self.variables = assigned(*node.body).difference(*(x.names for x in outer))
        self.always = enclosed(node.body)

    def rewrite(self) -> None:
        node = self.node
        if _is_pinned_function(node):
            return
        body = self.inner("_body()", node, node.body, Live(), self.variables)
        declared = "".join(f"{name} = " for name in sorted(self.variables))
        node.body = [
            *parsed(f"if 0: {declared}None", node),
            *body,
            *_filled("return C.function(_opsmith_body)", node),
        ]

    def inner(
        self, head: str, place: ast.AST, body: Sequence[ast.stmt], live: Live, shared: Names
    ) -> Any:
        statements: list[ast.stmt] = []
        for statement in reversed(body):
            before = live.before_one(statement)
            outer, self.expressions.hoisted = (
                self.expressions.hoisted,
                (hoisted := list[ast.stmt]()),
            )
            own = self.statement(statement, live)
            statements[:0], self.expressions.hoisted = [*hoisted, *own], outer
            live = live.then(before)
        if not head:
            return statements
        declared = f"nonlocal {', '.join(sorted(shared))}" if shared else "pass"
        lines = "\n ".join((f"def _opsmith{head}:", declared, *self.declarations, "BODY"))
        return _filled(lines, place, BODY=statements)

    def call(
        self, template: str, place: ast.AST, own: Names, lives: Iterable[Names], **parts: Any
    ) -> Any:
        """It ends in a function that mentions the variables, and the live ones at each join."""
        reader = _expression("lambda: 0", place)
        reader.body = ast.Tuple([ast.Name(name, ast.Load()) for name in sorted(own)], ast.Load())
        lists = ", ".join(str(tuple(sorted(own & (live | self.always)))) for live in lives)
        return _filled(f"{template}, READER, {lists})", place, READER=reader, **parts)

    def statement(self, node: ast.stmt, live: Live) -> Any:
        own, expressions = assigned(node) & self.variables, self.expressions
        otherwise = "_opsmith_else" if getattr(node, "orelse", None) else None
        match node:
            case ast.If(test, body, orelse):
                return [
                    *self.inner("_yes()", node, body, live, own),
                    *self.inner("_no()", node, orelse, live, own),
                    *self.call(
                        "C.branch(T, _opsmith_yes, _opsmith_no",
                        test,
                        own,
                        [live.after],
                        T=expressions.test(test),
                    ),
                ]
            case ast.For(target, iterable, body, orelse):
                inside, has_jumps = live.in_loop(node), _has_jumps(body)
                take = ast.copy_location(
                    ast.Assign([target], _expression("_opsmith_item", target)), target
                )
                return [
                    *self.inner("_trip(_opsmith_item)", node, [take, *body], inside, own),
                    *self.inner("_else()", node, orelse, live, own),
                    *self.call(
                        f"C.for_loop(X, {has_jumps}, _opsmith_trip, {otherwise}",
                        iterable,
                        own,
                        [inside.after, live.after],
                        X=expressions.iterable(iterable),
                    ),
                ]
            case ast.While(test, body, orelse):
                inside = live.in_loop(node)
                lives = [inside.after, live.after, live.before(orelse)]
                tester = self.inner("_test()", test, [], live, own)
                tester[0].body += _filled("return T", test, T=expressions.test(test))
                return [
                    *tester,
                    *self.inner("_trip()", node, body, inside, own),
                    *self.inner("_else()", node, orelse, live, own),
                    *self.call(
                        f"C.while_loop(_opsmith_test, _opsmith_trip, {otherwise}", test, own, lives
                    ),
                ]
            case ast.Break() | ast.Continue():
                return _filled(f"C.jump({type(node).__name__.lower()!r})", node)
            case ast.Return(value):
                return _filled(
                    "C.jump('return', X)", node, X=expressions.visit(value or ast.Constant(None))
                )
            case ast.Assert(test, message):
                error = _filled("if not T: raise AssertionError()", node, T=test)[0]
                error.body[0].exc.args += filter(None, [message])
                return self.statement(error, live) if __debug__ else []
            case ast.AnnAssign(target, _, value):
                return (
                    self.statement(ast.copy_location(ast.Assign([target], value), node), live)
                    if value
                    else []
                )
            case ast.FunctionDef():
                _Function(node).rewrite()
                return [node]
            case ast.Try() | ast.TryStar():
                (own_try,) = self.compound(node, live)
                if isinstance(node, ast.Try) and node.handlers:
                    node.handlers[:0] = _filled("try: pass\nexcept C.signal: raise", node)[
                        0
                    ].handlers
                return [*_filled("C.before_finally()" if node.finalbody else "", node), own_try]
            case ast.With() | ast.Match():
                return self.compound(node, live)
            case ast.ClassDef() | ast.AsyncFunctionDef():
                return [node]
            case ast.Global() | ast.Nonlocal():
                return parsed("pass", node)
            case ast.Assign() | ast.AugAssign() if _picks(node):
                (block,) = self.inner("_yes()", node, [], live, own)
                block.body.append(expressions.visit(node))
                return [block, *self.call("C.statement(_opsmith_yes", node, own, [live.after])]
        return [expressions.visit(node)]

    def compound(self, node: ast.Try | ast.TryStar | ast.With | ast.Match, live: Live) -> Any:
        live = live if isinstance(node, ast.With) else live.then(live.before_one(node))
        holders = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        for holder, field in ((x, f) for x in holders for f in ("body", "orelse", "finalbody")):
            if body := getattr(holder, field, None):
                setattr(
                    holder,
                    field,
                    self.inner("", node, body, live, frozenset()) or parsed("pass", node),
                )
        return [node]


def _picks(statement: ast.stmt) -> bool:
    return any(isinstance(x, ast.IfExp | ast.BoolOp) for x in own_nodes(statement))


def _has_jumps(body: Sequence[ast.stmt]) -> bool:
    every = (x for statement in body for x in own_nodes(statement))
    return any(isinstance(x, ast.Break | ast.Return) for x in every)


def _is_pinned_function(function: ast.FunctionDef) -> bool:
    every = (x for statement in function.body for x in own_nodes(statement))
    return any(isinstance(x, ast.Yield | ast.YieldFrom | ast.Await) for x in every)


@lru_cache(maxsize=1024)
def staged(code: CodeType, filename: str) -> CodeType | None:
    """None if its source is not at hand."""
    if (function := tree_of(code)) is None or _is_pinned_function(function):
        return None
    _Function(function).rewrite()
    result = compiled(function, code)
    return result if result.co_freevars == code.co_freevars else None


def is_block(code: CodeType) -> bool:
    """Whether it is a part of a rewritten function."""
    return code.co_name.startswith(PREFIX)


def is_staged(code: CodeType) -> bool:
    return f"{PREFIX}function" in code.co_names
