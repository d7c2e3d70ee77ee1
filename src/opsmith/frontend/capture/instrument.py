"""Changes a function's bytecode so that each use of an object calls one of our hooks.

A body therefore holds the real functions, classes and containers, and no stand-in for them. This
needs no source, so it serves lambdas, the REPL and generated code alike.

A hook is called as `(operands) @ hook`, which unlike a call is the same in every Python. An
instruction that is not listed here is refused when it is reached.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from opsmith.frontend.capture import (
    attributes,
    calls,
    containers,
    items,
    iteration,
    managers,
    protocols,
    special_methods,
    text,
    variables,
)
from opsmith.frontend.capture.bytecode import (
    Instruction,
    Original,
    assemble,
    decode,
    exception_entries,
)
from opsmith.frontend.staging import control
from opsmith.frontend.staging.rewriting import is_block
from opsmith.frontend.tracing.trace import refusal

_MATMUL = next(
    x.instruction for x in decode((lambda a: a @ a).__code__) if x.instruction.name == "BINARY_OP"
)
_POP = Instruction("POP_TOP")
_NULL_IS_ABOVE = sys.version_info >= (3, 13)  # the callable, on the stack
_PUSH_NULL = [Instruction("PUSH_NULL"), *[Instruction("SWAP", 2)] * (not _NULL_IS_ABOVE)]
_COMPARISON_SHIFT = {11: 0, 12: 4}.get(sys.version_info.minor, 5)
_POSITIVE = 5  # an argument of CALL_INTRINSIC_1
_CALLS = ("KW_NAMES", "PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD")

# These only move references, or jump.
_PLAIN = frozenset(
    """BUILD_SLICE BUILD_TUPLE CALL_INTRINSIC_1 CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH
    CLEANUP_THROW COPY COPY_FREE_VARS DELETE_DEREF DELETE_FAST DELETE_NAME END_FOR END_SEND FOR_ITER
    GET_LEN IMPORT_NAME JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND
    LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW
    LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_LOCALS LOAD_NAME LOAD_SMALL_INT
    LOAD_SPECIAL MAKE_CELL MATCH_KEYS NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_TOP PREP_RERAISE_STAR PUSH_EXC_INFO PUSH_NULL
    RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SETUP_ANNOTATIONS
    SET_FUNCTION_ATTRIBUTE STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST
    STORE_NAME SWAP WITH_EXCEPT_START YIELD_VALUE""".split()
)


class _Hook:
    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __rmatmul__(self, operands: tuple[Any, ...]) -> Any:
        return self.function(*operands)


def _refuse(what: str) -> None:
    raise refusal(f"{what} cannot be compiled")


def _pushes_null(x: Instruction) -> bool:
    """Under the callable, as it lies before Python 3.13."""
    flagged = ("LOAD_GLOBAL", "LOAD_SUPER_ATTR", *["LOAD_ATTR"] * (sys.version_info >= (3, 12)))
    return x.name == "LOAD_METHOD" or (x.name in flagged and bool(x.arg & 1))


def _nulls(code: CodeType, originals: list[Original]) -> dict[int, tuple[bool, ...]]:
    """For each offset, which places on the stack hold NULL. Before Python 3.13, the compiler's own
    calls, as of a decorator, have their callable in its place."""
    places = {x.offset: k for k, x in enumerate(originals)}
    starts = [
        (0, (False,)),
        *((e.target // 2, (False,) * (e.depth + 2)) for e in exception_entries(code)),
    ]
    found: dict[int, tuple[bool, ...]] = {}

    def after(x: Instruction, stack: tuple[bool, ...], jumps: bool) -> tuple[bool, ...]:
        opcode = dis.opmap[x.name]
        arg = x.arg if opcode >= dis.HAVE_ARGUMENT else None
        depth = len(stack) + dis.stack_effect(opcode, arg, jump=jumps)
        top = (True,) if x.name == "PUSH_NULL" else (True, False) * _pushes_null(x)
        top = (False,) if x.name in _CALLS[2:] else top
        return (*stack, *[False] * depth)[: depth - len(top)] + top

    while starts:
        offset, stack = starts.pop()
        for own in originals[places[offset] :]:
            if own.offset in found:
                break
            found[own.offset], x = stack, own.instruction
            if x.target is not None:
                starts.append((x.target, after(x, stack, True)))
            if x.name in _ENDS or x.name.startswith("JUMP_BACKWARD"):
                break
            stack = after(x, stack, False)
    return found


class _Instrumenter:
    """`captured` names the variables whose cells were there before the trace, and `enclosing` those
    that belong to a function round the user's. In a dialect, `owner` names the user's function."""

    def __init__(
        self, code: CodeType, captured: frozenset[str], enclosing: frozenset[str], owner: str | None
    ) -> None:
        self.code, self.originals = code, decode(code)
        self.owner = owner if is_block(code) else owner and code.co_name
        self.captured = captured.intersection(code.co_freevars) - {"__class__"}
        free = frozenset(code.co_freevars)
        self.enclosing = enclosing & free if is_block(code) else free
        self.constants = [
            _Instrumenter(x, self.captured, self.enclosing, self.owner).result()
            if isinstance(x, CodeType)
            else x
            for x in code.co_consts
        ]
        self.locals = [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]
        self.nulls = {} if _NULL_IS_ABOVE else _nulls(code, self.originals)

    def result(self) -> CodeType:
        for k, original in enumerate(self.originals):
            x = original.instruction
            original.replacement = [*self._before_store(x), *self._replacement(k, x)]
        code, constants = self.code, tuple(self.constants)
        return assemble(
            code, self.originals, co_consts=constants, co_stacksize=code.co_stacksize + 3
        )

    def _hook(self, count: int, function: Any, *first: Any, **last: Any) -> list[Instruction]:
        """Puts the function's result in place of the top `count` objects."""
        self.constants.append(_Hook(partial(function, *first, **last)))
        load = Instruction("LOAD_CONST", len(self.constants) - 1)
        return [Instruction("BUILD_TUPLE", count), load, _MATMUL]

    def _hook_at(self, depth: int, function: Any, *first: Any) -> list[Instruction]:
        swap = [Instruction("SWAP", depth)] * (depth > 1)
        return [*swap, *self._hook(1, function, *first), *swap]

    def _ends_update(self, k: int) -> bool:
        """Whether a store is that of a statement like `a.b += c`."""
        earlier = (x.instruction for x in reversed(self.originals[max(k - 3, 0) : k]))
        last = next((x for x in earlier if x.name != "SWAP"), _POP)
        return last.name == "BINARY_OP" and len(protocols.BINARY) <= last.arg < 2 * len(
            protocols.BINARY
        )

    def _before_store(self, x: Instruction) -> list[Instruction]:
        if not self.owner or x.name not in ("STORE_FAST", "STORE_DEREF"):
            return []
        return self._hook(1, variables.assigned, self.owner, self.locals[x.arg])

    def _before_call(self, k: int) -> Iterator[Instruction]:
        if self.originals[k - 1].instruction.name in _CALLS[:2]:
            return
        x = next(
            x.instruction for x in self.originals[k : k + 2] if x.instruction.name != "KW_NAMES"
        )
        depth = x.arg + 2 + (x.name == "CALL_KW")
        if x.name == "CALL_FUNCTION_EX":
            depth = 1 - dis.stack_effect(dis.opmap[x.name], x.arg)
            yield from self._hook_at(depth - 2, iteration.iterated)
        nulls = self.nulls.get(self.originals[k].offset)
        yield from self._hook_at(depth - bool(nulls and nulls[-depth]), partial, calls.call)

    def _replacement(self, k: int, x: Instruction) -> list[Instruction]:
        hook, names, arg = self._hook, self.code.co_names, x.arg
        match x.name:
            case name if name in _CALLS:
                return [*self._before_call(k), x]

            case "LOAD_ATTR" | "LOAD_METHOD":
                is_flagged = sys.version_info >= (3, 12)
                is_called = x.name == "LOAD_METHOD" or (is_flagged and bool(arg & 1))
                get = attributes.method if is_called else attributes.attribute
                return hook(1, get, name=names[arg >> is_flagged]) + _PUSH_NULL * is_called
            case "LOAD_SUPER_ATTR":
                own = hook(3, calls.call) + hook(1, attributes.attribute, name=names[arg >> 2])
                return own + _PUSH_NULL * (arg & 1)
            case "IMPORT_FROM":
                return [Instruction("COPY", 1), *hook(1, attributes.imported, name=names[arg])]
            case "STORE_ATTR":
                return [*hook(2, attributes.store, names[arg], self._ends_update(k)), _POP]
            case "DELETE_ATTR":
                return [*hook(1, attributes.delete, name=names[arg]), _POP]

            case "LOAD_DEREF" if self.locals[arg] in self.captured:
                return [x, *hook(1, variables.load)]
            case "STORE_DEREF" if self.locals[arg] in self.captured:
                load = Instruction("LOAD_DEREF", arg)
                return [load, *hook(2, variables.store, self._ends_update(k)), _POP]
            case "STORE_DEREF" if self.locals[arg] in self.enclosing:
                return [*hook(0, variables.store_enclosing, self.locals[arg]), _POP, x]
            case "STORE_GLOBAL":
                return [*hook(1, variables.store_global, names[arg], self._ends_update(k)), _POP]
            case "DELETE_DEREF" if self.locals[arg] in self.enclosing:
                return [*hook(0, _refuse, "`del` of another function's variable"), _POP, x]

            case "BINARY_OP" if arg < 2 * len(protocols.BINARY):
                operate = protocols.binary if arg < len(protocols.BINARY) else protocols.update
                return hook(2, operate, protocols.BINARY[arg % len(protocols.BINARY)])
            case "COMPARE_OP":
                return hook(2, protocols.compare, protocols.COMPARISONS[arg >> _COMPARISON_SHIFT])
            case "IS_OP" | "CONTAINS_OP":
                test = hook(2, protocols.identical if x.name == "IS_OP" else items.is_in)
                return test + hook(1, control.negated) * arg
            case "UNARY_NEGATIVE" | "UNARY_INVERT" | "UNARY_POSITIVE":
                return hook(1, protocols.unary, {"N": "neg", "I": "invert", "P": "pos"}[x.name[6]])
            case "CALL_INTRINSIC_1" if arg == _POSITIVE:
                return hook(1, protocols.unary, "pos")
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                jump = x._replace(name=f"POP_JUMP_FORWARD_IF_{x.name.split('_')[2]}")
                return [Instruction("COPY", 1), *hook(1, special_methods.truth), jump, _POP]
            case name if name in ("TO_BOOL", "UNARY_NOT") or name.endswith(("IF_TRUE", "IF_FALSE")):
                return [*hook(1, special_methods.truth), x]

            case "BINARY_SUBSCR" | "BINARY_OP":
                return hook(2, items.item)
            case "BINARY_SLICE":
                return [Instruction("BUILD_SLICE", 2), *hook(2, items.item)]
            case "STORE_SUBSCR" | "STORE_SLICE":
                key = [Instruction("BUILD_SLICE", 2)] * (x.name == "STORE_SLICE")
                return [*key, *hook(3, containers.store_item, self._ends_update(k)), _POP]
            case "DELETE_SUBSCR":
                return [*hook(2, items.delete), _POP]
            case "GET_ITER" | "GET_YIELD_FROM_ITER" if arg or "YIELD" in x.name:
                return [*hook(1, iteration.delegated), x]
            case "GET_ITER" | "UNPACK_SEQUENCE" | "UNPACK_EX" | "LIST_EXTEND":
                return [*hook(1, iteration.iterated), x]
            case "SET_UPDATE":
                return [*hook(1, items.keys_in), x]
            case "SET_ADD" | "MAP_ADD":
                return [*self._hook_at(1 + (x.name == "MAP_ADD"), items.key_of), x]
            case "DICT_UPDATE" | "DICT_MERGE":
                return [*hook(1, items.as_dict), x]
            case "BUILD_SET" | "BUILD_MAP":
                return hook(arg << (x.name == "BUILD_MAP"), items.literal, x.name == "BUILD_MAP")
            case "BUILD_LIST" | "BUILD_CONST_KEY_MAP" | "MAKE_FUNCTION":
                return [x, *hook(1, calls.born)]

            case "COPY" if self.originals[k + 1].instruction.name == "LOAD_SPECIAL":
                return [*hook(1, managers.Managed), x]  # a `with`, from Python 3.14
            case "BEFORE_WITH":
                return [*hook(1, managers.Managed), x]
            case "MATCH_SEQUENCE" | "MATCH_MAPPING":
                return [*hook(1, protocols.subject), x]
            case "MATCH_CLASS":
                return hook(3, protocols.match_class, arg)

            case "FORMAT_VALUE":
                depth = 1 + bool(arg & 4)
                conversion = self._hook_at(depth, text.converted, arg & 3) if arg & 3 else []
                return conversion + hook(depth, calls.call, format)
            case "CONVERT_VALUE":
                return hook(1, text.converted, arg)
            case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                return hook(1 + (x.name == "FORMAT_WITH_SPEC"), calls.call, format)
            case "BUILD_STRING":
                return hook(arg, text.joined)
        return [x] if x.name in _PLAIN else [*hook(0, _refuse, f"Python's {x.name}"), _POP, x]


@lru_cache(maxsize=1024)
def instrumented(code: CodeType, filename: str, in_dialect: bool = False) -> CodeType:
    """The file's name is part of the key, since code from two files may compare equal."""
    owner = code.co_name if in_dialect else None
    return _Instrumenter(code, frozenset(code.co_freevars), frozenset(), owner).result()
