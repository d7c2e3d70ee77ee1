"""How operators are found and called, whether they come from a schema file or a built library."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import getitem
from textwrap import shorten
from typing import Any

from opsmith.errors import ArgumentError, UnknownOperatorError, suggestion
from opsmith.frontend.registry import BORROWED, is_installed
from opsmith.frontend.tracing.trace import Frozen
from opsmith.frontend.tracing.value import has_values
from opsmith.library.binding import Binder, Mismatch
from opsmith.schema.model import Schema


class Runner:
    """What runs one variant of an operator."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.name = schema, schema.name.qualified

    @cached_property
    def binder(self) -> Binder:
        return Binder(self.schema)

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            return self.binder.bind(args, kwargs, lenient=True)
        except Mismatch as reason:
            raise ArgumentError(f"{self.schema.name}: {reason}\n  {self.schema}") from None

    @abstractmethod
    def run(self, values: list[Any]) -> Any:
        """Takes a value for each of the schema's arguments."""

    def _returned(self, results: list[Any], values: list[Any]) -> Any:
        """`results` are those that were not written to an argument."""
        fresh = iter(results)
        returned = []
        for wanted in self.schema.returns:
            if wanted.writes:
                arguments = zip(self.schema.arguments, values, strict=True)
                returned.append(next(v for a, v in arguments if a.alias == wanted.alias))
            elif wanted.type.has_tensors or has_values(results):
                returned.append(next(fresh))
            else:
                returned.append(_python_value(next(fresh), wanted.type.base))
        return returned[0] if len(returned) == 1 else tuple(returned) or None


def _python_value(result: Any, kind: str) -> Any:
    if isinstance(result, list):
        return [_python_value(item, kind) for item in result]
    number = result.item()
    return {"int": int, "SymInt": int, "float": float, "bool": bool}.get(kind, type(number))(number)


class Overload(Frozen):
    """One variant of an operator. Its arguments are its schema's."""

    def __init__(self, library: Any, runner: Runner) -> None:
        self.schema, self._library, self._runner = runner.schema, library, runner

    def __repr__(self) -> str:
        return f"<operator {self.schema}>"

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._runner.name
        return getitem, (self._library, name if "." in name else f"{name}.default")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(self._runner.bound(args, kwargs))


class Overloads(Frozen):
    """The schemas that share a name. A call runs the first that takes its arguments."""

    def __init__(self, library: Any, name: str, runners: Sequence[Runner]) -> None:
        self._library, self._name = library, name
        self._runners = {x.schema.name.overload or "default": x for x in runners}
        self._chosen: dict[tuple[Any, ...], tuple[Runner, bool]] = {}

    def __repr__(self) -> str:
        return f"<operator {self._name}: {', '.join(self._runners)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self._library, self._name)

    def __dir__(self) -> list[str]:
        return ["schemas", *self._runners]

    @property
    def schemas(self) -> list[Schema]:
        """Of every variant of every operator."""
        return [runner.schema for runner in self._runners.values()]

    @cached_property
    def _borrowed(self) -> dict[str, Runner]:
        found = borrowed_runners(self._library, self._name).values()
        return {x.schema.name.overload or "default": x for x in found}

    def _candidates(self) -> Iterator[tuple[Runner, bool]]:
        """Each with whether a number may stand for a tensor."""
        yield from ((x, lenient) for lenient in (False, True) for x in self._runners.values())
        others = [x for name, x in self._borrowed.items() if name not in self._runners]
        yield from ((x, lenient) for lenient in (False, True) for x in others)

    def __getattr__(self, name: str) -> Overload:
        known: dict[str, Runner] = vars(self).get("_runners", {})
        if name == "inplace" and name not in known:
            return self._library[f"{self._name}_"]  # type: ignore[no-any-return]
        if name not in known and not (known and name in self._borrowed):
            hint = suggestion(name, known) or f" It has: {', '.join(known)}."
            raise UnknownOperatorError(f"{vars(self).get('_name')} has no overload {name}.{hint}")
        found: Overload = self._library[f"{self._name}.{name}"]
        vars(self)[name] = found
        return found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        if known := self._chosen.get(key):
            try:
                values = known[0].binder.bind(args, kwargs, known[1])
            except Mismatch:
                pass
            else:
                return known[0].run(values)
        reasons = {}
        for runner, lenient in self._candidates():
            try:
                values = runner.binder.bind(args, kwargs, lenient)
            except Mismatch as reason:
                reasons[runner.schema] = reason
                continue
            # What is inside a list or a traced value may pick another overload next time.
            if not {list, tuple} & set(key) and not has_values(values):
                self._chosen[key] = runner, lenient
            return runner.run(values)
        tried = "".join(f"\n  {shorten(str(x), 300)}\n    {why}" for x, why in reasons.items())
        raise ArgumentError(f"no overload of {self._name} takes these arguments:{tried}")


class Namespace(Frozen):
    """Operators by name: `lib.axpby`, `lib.axpby.out` or `lib["ns::axpby.out"]`."""

    _borrows = False  # PyTorch's operators that it lacks

    def __init__(self, runners: Iterable[Runner]) -> None:
        self._borrowed: dict[str, Any] = {}
        self._runners = {runner.name: runner for runner in runners}
        self._overloads = {name: Overload(self, x) for name, x in self._runners.items()}
        by_name = defaultdict(list)
        for name, runner in self._runners.items():
            by_name[name.partition(".")[0]].append(runner)
        self._named = {name: Overloads(self, name, found) for name, found in by_name.items()}

    def __repr__(self) -> str:
        return f"<library of {len(self._overloads)} schemas>"

    @property
    def schemas(self) -> list[Schema]:
        return [overload.schema for overload in self._overloads.values()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._overloads)

    def __len__(self) -> int:
        return len(self._overloads)

    def __dir__(self) -> list[str]:
        return sorted({"schemas", *(name.partition("::")[2] for name in self._named)})

    def _matches(self, name: str) -> list[str]:
        table: dict[str, Any] = self._overloads if "." in name else self._named
        name = name.removesuffix(".default")
        if "::" in name:
            return [name] * (name in table)
        return [known for known in table if known.partition("::")[2] == name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._matches(name))

    def __getitem__(self, name: str) -> Any:
        found = self._matches(name := str(name))
        if len(found) > 1:
            raise UnknownOperatorError(
                f"{name} could be {' or '.join(found)}; write lib[{found[0]!r}]"
            )
        if not found and (runners := borrowed_runners(self, name)):
            qualified = next(iter(runners)).partition(".")[0]
            if "." not in name:
                return self._borrowed.setdefault(
                    qualified, Overloads(self, qualified, [*runners.values()])
                )
            if runner := runners.get(
                f"{qualified}.{name.partition('.')[2]}".removesuffix(".default")
            ):
                return self._borrowed.setdefault(name, Overload(self, runner))
        if not found:
            known = (n if "::" in name else n.partition("::")[2] for n in (*self._named, *self))
            raise UnknownOperatorError(f"there is no operator {name}.{suggestion(name, known)}")
        return (self._overloads if "." in name else self._named)[found[0]]

    def __getattr__(self, name: str) -> Any:
        if "_named" not in vars(self) or (name.startswith("__") and name not in self):
            raise AttributeError(name)
        found = vars(self)[name] = self[name]
        return found


def runners_of(namespace: Namespace) -> Mapping[str, Any]:
    """A method would hide an operator of its name."""
    return namespace._runners  # noqa: SLF001 (a public member would hide an operator's name)


def borrowed_runners(namespace: Namespace, name: str) -> Mapping[str, Any]:
    """For `ops.aten`, each overload that PyTorch has of this operator, if PyTorch is installed."""
    operator = name.removeprefix("aten::").partition(".")[0]
    is_lent = namespace._borrows and operator.isidentifier() and is_installed("torch")  # noqa: SLF001
    return BORROWED["torch"](operator) if is_lent else {}


def runner_named(namespace: Namespace, name: str) -> Any:
    """Of an overload's qualified name. None if there is no such."""
    return runners_of(namespace).get(name) or borrowed_runners(namespace, name).get(name)
