"""Which of a function's variables a statement assigns to, and which may be read after it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

Names = frozenset[str]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Those that are in its own scope."""
    yield node
    if not isinstance(node, _FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.comprehension) and child is node.target):
                yield from own_nodes(child)


def assigned(*nodes: ast.AST) -> Names:
    found: set[str | None] = set()
    for x in (x for node in nodes for x in own_nodes(node)):
        match x:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.MatchMapping(rest=name):
                found.add(name)
            case ast.alias(module, name):
                found.add(name or module.partition(".")[0])
            case (
                ast.FunctionDef()
                | ast.ClassDef()
                | ast.ExceptHandler()
                | ast.MatchAs()
                | ast.MatchStar()
            ):
                found.add(x.name)
    return frozenset(filter(None, found))


def read(*nodes: ast.AST) -> Names:
    every = [x for node in nodes for x in ast.walk(node)]
    updated = (x.target for x in every if isinstance(x, ast.AugAssign))
    loaded = (x for x in every if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store))
    return frozenset(x.id for x in (*loaded, *updated) if isinstance(x, ast.Name))


def enclosed(body: Sequence[ast.stmt]) -> Names:
    """Those that its inner functions may read at any time."""
    inner = (x for statement in body for x in own_nodes(statement) if isinstance(x, _FUNCTIONS))
    found: Names = frozenset()
    for function in inner:
        own = {x.arg for x in ast.walk(function) if isinstance(x, ast.arg)}
        own |= assigned(*function.body) if isinstance(function, ast.FunctionDef) else set()
        found |= read(function) - own
    return found


def _targets(target: ast.expr) -> Names:
    return assigned(target) - read(target)


@dataclass(frozen=True)
class Live:
    """The names that may be read after a statement, and after a `break` or a `continue` in it."""

    after: Names = frozenset()
    at_break: Names = frozenset()
    at_continue: Names = frozenset()

    def before(self, body: Sequence[ast.stmt]) -> Names:
        live = self
        for statement in reversed(body):
            live = live.then(live.before_one(statement))
        return live.after

    def then(self, names: Names) -> "Live":
        return replace(self, after=names)

    def in_loop(self, loop: ast.For | ast.While) -> "Live":
        """For its body."""
        first = Live(at_break=self.after).before(loop.body)
        first = (
            first - _targets(loop.target) | read(loop.target)
            if isinstance(loop, ast.For)
            else first | read(loop.test)
        )
        top = first | self.before(loop.orelse)
        return Live(top, self.after, top)

    def before_one(self, statement: ast.stmt) -> Names:
        match statement:
            case ast.If(test, body, orelse):
                return read(test) | self.before(body) | self.before(orelse)
            case ast.For():
                return read(statement.iter) | self.in_loop(statement).after
            case ast.While():
                return self.in_loop(statement).after
            case ast.Break():
                return self.at_break
            case ast.Continue():
                return self.at_continue
            case ast.Return() | ast.Raise():
                return read(statement)
            case ast.Assign(targets):
                return self.after.difference(*map(_targets, targets)) | read(statement)
            case ast.AnnAssign(target, value=ast.expr()):
                return self.after - _targets(target) | read(statement)
            case ast.With(items, body):
                return read(*items) | self.before(body)
        jumps = any(isinstance(x, ast.Break | ast.Continue) for x in own_nodes(statement))
        return self.after | read(statement) | (self.at_break | self.at_continue if jumps else set())
