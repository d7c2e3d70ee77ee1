"""What an operator's author declared: its function, its parameters and its options."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from opsmith.errors import ArgumentError, InvalidValueError, own_errors
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.versions import IMPERATIVE, PURE, Folding, Policy
from opsmith.frontend.frames import is_ours
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.frontend.tracing.rewrites import Rewrite
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.operators.engine.retracing import Concession

RESERVED = ("out", "where", "dtype", "casting")
MAX_OPERANDS = 64  # of one kernel, and so of an elementwise operator
MAX_ARGUMENTS = 250  # of a function, with its results
_NAME = re.compile(r"(?:([A-Za-z_]\w*)::)?([A-Za-z_]\w*)", re.ASCII)
_OF_VERSION = "tensors", "signature", "captured", "fixed", "promotion"  # fields of a definition

Names = str | Iterable[str]


@dataclass(eq=False)
class CustomGradient:
    """What `defvjp` set. All the forms of an operator share one."""

    function: Callable[..., Any] | None = None
    changes: ClassVar[int] = 0  # to any of them, as an operator may be part of another


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    namespace: str
    name: str
    signature: inspect.Signature
    tensors: tuple[str, ...]
    keywords: tuple[str, ...]
    defaults: dict[str, Any]  # of the keywords
    dtypes: tuple[DType, ...] | None
    mutates: tuple[str, ...]
    static: tuple[str, ...]
    strict: bool
    elementwise: bool  # its body sees one element at a time, and its tensors broadcast
    annotations: Mapping[str, Tensor] = field(default_factory=dict)
    rewrites: tuple[Rewrite, ...] = ()
    promotion: Promotion | None = None  # if it is not the caller's
    recorded: bool = True  # False if it runs under a schema's name
    framework: str | None = None  # that the body is written in
    allow_tf32: bool = False
    on_gpu: bool = False  # which picks among a schema's inner loops
    is_bare: bool = False  # it is traced for a microcontroller
    # Whose order in memory a function's result takes, for PyTorch's tensors and on a GPU.
    result_order: Literal["its operands", "all tensors", "C"] = "its operands"
    gradient: CustomGradient = field(default_factory=CustomGradient)
    is_users: bool = False  # its body may read objects that change
    omits_gradients: bool = False  # a tensor that a call has not used gets None, and not zeros
    # The ways to its last tensors, which the body captures. None if a call passes none in.
    captured: tuple[Path, ...] | None = None
    fixed: frozenset[str] = frozenset()  # tensors whose shapes seldom change, and are compiled in
    most_folding: Folding = Folding.ALL
    concessions: tuple[Concession, ...] = ()  # that its tracer may make, after the usual ones
    policy: Policy = PURE
    # Gives what a `jit` body sees of an argument, if that is not what it sees of any other object.
    sees: Callable[[Path], Any] | None = None

    @property
    def identity(self) -> list[Any]:
        """What all of its versions share, for a warm start's key."""
        return [x for name, x in vars(self).items() if name not in _OF_VERSION]

    def taking(self, captured: Iterable[Path]) -> "Definition":
        paths = tuple(captured)
        names = tuple(f"_captured{k}" for k in range(len(paths)))
        parameters = self.signature.parameters
        tensors = (*self.tensors, *names)
        signature = _signature(tensors, map(parameters.__getitem__, self.keywords))
        fixed = frozenset(x for x, path in zip(names, paths, strict=True) if not path.is_argument)
        return replace(self, tensors=tensors, signature=signature, captured=paths, fixed=fixed)

    def unrecorded(self, **changes: Any) -> "Definition":
        return replace(self, recorded=False, **changes)

    @property
    def qualified_name(self) -> str:
        return f"{self.namespace}::{self.name}"

    @property
    def twin_name(self) -> str:
        """Of the functional form of an operator that mutates."""
        return self.name.removesuffix("_") + "_functional" * (not self.name.endswith("_"))

    @property
    def mutated(self) -> tuple[int, ...]:
        return tuple(map(self.tensors.index, self.mutates))

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call's tensors and keywords, in order and with their defaults."""
        with own_errors(self.name):
            bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments
        return [values[name] for name in self.tensors], {k: values[k] for k in self.keywords}

    def check_dtype(self, parameter: str, dtype: DType) -> None:
        if self.dtypes is not None and dtype not in self.dtypes:
            allowed = ", ".join(map(str, self.dtypes))
            raise ArgumentError(f"{self.name}: {parameter} is {dtype}; allowed dtypes: {allowed}")


def listed(option: Any) -> tuple[Any, ...]:
    return tuple(option) if isinstance(option, list | tuple | set | frozenset) else (option,)


def with_parameters(
    function: Callable[..., Any],
    tensors: Iterable[str],
    keywords: Iterable[str | inspect.Parameter],
) -> Callable[..., Any]:
    """Gives a function of `*args, **kwargs` the signature that `define` needs."""
    function.__signature__ = _signature(tensors, keywords)  # type: ignore[attr-defined]
    return function


def _signature(
    tensors: Iterable[str], keywords: Iterable[str | inspect.Parameter]
) -> inspect.Signature:
    kinds = inspect.Parameter
    return inspect.Signature(
        [kinds(name, kinds.POSITIONAL_ONLY) for name in tensors]
        + [kinds(x, kinds.KEYWORD_ONLY) if isinstance(x, str) else x for x in keywords]
    )


def names_of(function: Callable[..., Any], name: str | None) -> tuple[str, str]:
    """Its namespace, and its name in that."""
    if not callable(function):
        raise ArgumentError(f"expected a function, not {function!r:.60}; options go by keyword")
    own_name = re.sub(r"\W", "", getattr(function, "__name__", "operator"), flags=re.ASCII)
    match = _NAME.fullmatch(name if isinstance(name, str) else own_name or "operator")
    if match is None or not isinstance(name, str | None):
        raise InvalidValueError(f"an operator's name is like 'op' or 'ns::op', not {name!r}")
    return match[1] or "opsmith", match[2]


def allowed_dtypes(name: str, dtypes: Any) -> tuple[DType, ...] | None:
    allowed = None if dtypes is None else tuple(map(as_dtype, listed(dtypes)))
    if allowed == ():
        raise InvalidValueError(f"{name}: dtypes= must name at least one dtype")
    return allowed


def define(
    function: Callable[..., Any],
    name: str | None = None,
    dtypes: Any = None,
    mutates: Names = (),
    static: Names = (),
    strict: bool = False,
    elementwise: bool = False,
) -> Definition:
    namespace, name = names_of(function, name)
    with own_errors(name):
        signature = inspect.signature(function)
    parameters = signature.parameters.values()
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ArgumentError(f"{name}: name each parameter; `{parameter}` is not supported")
        if parameter.name in RESERVED:
            raise ArgumentError(f"{name}: `{parameter.name}` is reserved; rename that parameter")
    keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    tensors = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
    most = MAX_OPERANDS if elementwise else MAX_ARGUMENTS
    if not tensors or len(parameters) >= most:
        raise ArgumentError(f"{name}: an operator takes 1 to {most - 1} arguments")

    mutates, static = listed(mutates), listed(static)
    for option, given, known in (("mutates", mutates, tensors), ("static", static, keywords)):
        for item in given:
            if item not in known or given.count(item) > 1:
                raise InvalidValueError(
                    f"{name}: {option}= names {item!r}, but takes each of these at most once: "
                    f"{', '.join(known) or '(no keyword-only parameters)'}"
                )
    allowed = allowed_dtypes(name, dtypes)
    defaults = {
        p.name: p.default for p in parameters if p.name in keywords and p.default is not p.empty
    }
    return Definition(
        function,
        namespace,
        name,
        signature,
        tensors,
        keywords,
        defaults,
        allowed,
        mutates,
        static,
        bool(strict),
        elementwise,
        is_users=not is_ours(function),
        omits_gradients=not is_ours(function),
    )


def define_procedure(
    function: Callable[..., Any],
    name: str | None = None,
    dtypes: Any = None,
    static: Names = (),
    strict: bool = True,
) -> Definition:
    """It has no tensors of its own: each version fetches the arguments that its trace has read."""
    namespace, name = names_of(function, name)
    with own_errors(name):
        signature = inspect.signature(function)
    for item in set(listed(static)) - signature.parameters.keys():
        raise InvalidValueError(f"{name}: static= names {item!r}, which is no parameter")
    return Definition(
        function,
        namespace,
        name,
        signature,
        tensors=(),
        keywords=(),
        defaults={},
        dtypes=allowed_dtypes(name, dtypes),
        mutates=(),
        static=listed(static),
        strict=bool(strict),
        elementwise=False,
        is_users=True,
        policy=IMPERATIVE,
    )
