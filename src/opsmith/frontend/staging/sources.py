"""A function's syntax tree, and new code for a tree that was changed."""

import __future__

import ast
import dis
import inspect
import linecache
from types import CodeType
from typing import Any

_NO_COLUMN = 9999


def parsed(source: str, place: ast.AST) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        locate(node, place)
    return tree.body


def locate(node: ast.AST, place: Any) -> None:
    """On the same line, but in no column of the user's: frames.py goes by where code starts."""
    vars(node).update(lineno=place.lineno, end_lineno=place.lineno)
    vars(node).update(col_offset=_NO_COLUMN, end_col_offset=_NO_COLUMN)


def compiled(function: ast.FunctionDef, like: CodeType) -> CodeType:
    (scope,) = parsed(f"def scope({', '.join(like.co_freevars)}): pass", function)
    assert isinstance(scope, ast.FunctionDef)
    # A function that calls itself must find its name where it did.
    is_global = like.co_name not in like.co_freevars and like.co_name.isidentifier()
    scope.body = [*parsed(f"global {like.co_name}" if is_global else "", function), function]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(
        ast.Module([scope], []), like.co_filename, "exec", flags, dont_inherit=True
    )
    for name in ("scope", like.co_name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _meaning(code: CodeType) -> list[Any]:
    """What the code does, less how it loads methods, which depends on the module around it."""
    meaning: list[Any] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            meaning.append(_meaning(step.argval))
        elif step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            meaning.append(step.argval)
        elif step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            operand = None if step.opcode in dis.hasjrel else repr(step.argval)
            meaning.append((step.opname, operand, step.positions and step.positions.lineno))
    return meaning


def tree_of(code: CodeType) -> ast.FunctionDef | None:
    """None if its source is not at hand."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        block = "".join(inspect.getblock(lines))
        indented = block[:1].isspace()
        tree = ast.parse("if 1:\n" + block if indented else block)
        function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        ast.increment_lineno(function, code.co_firstlineno - 1 - indented)
        # The file may have been edited since it was imported.
        return function if _meaning(compiled(function, code)) == _meaning(code) else None
    except Exception:  # no source, or not this function's
        return None
