"""Notices what a body does to the objects that it captures. A trace runs once, a call many times.

Keeping count of traces, or filling a cache, does no harm. Drawing random numbers does, and so does
a change under a branch on the data, or one that the results depend on.
"""

import collections
import contextlib
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np

from opsmith.errors import TraceError
from opsmith.frontend.frames import LIBRARIES, is_users, location_of, outwards, user_location
from opsmith.ir.graph import Location

_DEPTH, _MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 6, 2000, 1000, 1 << 16
_NUMBERS = (bool, int, float, complex, str, np.generic)
_SEQUENCES = (list, set, collections.deque, bytearray)

Snapshot = dict[int, Any]
T = TypeVar("T")


def _home(thing: Any) -> str:
    kind = thing if isinstance(thing, type | FunctionType) else type(thing)
    return str(kind.__module__).partition(".")[0]


def _stream(thing: Any) -> Any:
    """The state of a source of random numbers or an iterator, and None for anything else."""
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return thing.getstate()
    if _home(thing) == "numpy" and ".random." in type(thing).__module__:
        state = getattr(getattr(thing, "bit_generator", thing), "state", None)
        state = thing.get_state(legacy=False) if hasattr(thing, "get_state") else state
        inner = state.get("state", {}) if isinstance(state, dict) else {}
        return [np.asarray(x).tolist() for x in (*inner.values(), *_numbers(state).values())]
    if _home(thing) == "torch" and type(thing).__name__ == "Generator":
        torch = sys.modules["torch"]
        with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
            return thing.get_state().numpy().tobytes()
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return frame and (frame.f_lasti, list(map(id, frame.f_locals.values())))
    if isinstance(thing, itertools.count):
        return repr(thing)
    return thing.__length_hint__() if hasattr(type(thing), "__length_hint__") else None


def _shared_generators() -> Iterator[Any]:
    yield random.random.__self__  # type: ignore[attr-defined]
    yield np.random.random.__self__  # type: ignore[attr-defined]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        yield generator


def _numbers(state: Any) -> dict[Any, Any]:
    items = state.items() if isinstance(state, dict) else enumerate(state or ())
    return {key: x for key, x in items if isinstance(x, _NUMBERS)}


def _state(thing: Any) -> Any:
    """A shallow copy of what can change in it."""
    if isinstance(thing, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [thing.cell_contents]
        return []
    if isinstance(thing, np.ndarray):
        return thing.tobytes() if thing.nbytes <= _MOST_BYTES else None
    if _home(thing) == "torch":
        return None if thing.is_inference() else thing._version
    if len(thing) > _MOST_ITEMS:
        return len(thing)
    return dict(thing) if isinstance(thing, Mapping) else list(thing)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = [*a, *a.values()], [*b, *b.values()]
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same_item, a, b))
    return bool(a == b)


def _is_same_item(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _NUMBERS) and type(a) is type(b) and repr(a) == repr(b))


def _restore(thing: Any, state: Any) -> None:
    if isinstance(thing, CellType) and state:
        thing.cell_contents = state[0]
    elif isinstance(thing, np.ndarray):
        thing[...] = np.frombuffer(state, thing.dtype).reshape(thing.shape)
    elif isinstance(state, dict | list) and not isinstance(thing, CellType):
        thing.clear()
        (thing.update if isinstance(thing, dict | set) else thing.extend)(state)


def _names(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else [constant]


@dataclass(eq=False)
class _Watched:
    thing: Any
    name: str
    first: Any  # its state when this trace met it


class Effects:
    """Those of one trace. `earlier` has the states that the operator's other traces left."""

    def __init__(self, earlier: dict[int, Any]) -> None:
        self._earlier = earlier
        self._objects: dict[int, _Watched] = {}
        self._streams: dict[int, _Watched] = {}
        self._seen: dict[int, Any] = {}
        self._read: set[Any] = set()  # the names and constants in the code that was met

    def reads(self, code: CodeType) -> None:
        self._read.update(_names(code))

    def watch(self, thing: Any, name: str, depth: int = _DEPTH) -> None:
        """Adds an object, and those that it leads to."""
        if isinstance(thing, (*_NUMBERS, ModuleType)) or thing is None or id(thing) in self._seen:
            return
        if (
            (_home(thing) == "opsmith" and not isinstance(thing, dict))
            or depth < 0
            or len(self._seen) >= _MOST_OBJECTS
        ):
            return
        self._seen[id(thing)] = thing
        if (stream := _stream(thing)) is not None:
            self._streams[id(thing)] = _Watched(thing, name, stream)
            return
        is_tensor = _home(thing) == "torch" and hasattr(type(thing), "_version")
        is_tensor &= hasattr(type(thing), "is_inference")
        if is_tensor or isinstance(thing, (dict, CellType, np.ndarray, *_SEQUENCES)):
            self._objects[id(thing)] = _Watched(thing, name, _state(thing))
        for part in itertools.islice(self._parts(thing), _MOST_ITEMS):
            self.watch(part, name, depth - 1)

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, dict):
            return list(thing.values())
        if isinstance(thing, (tuple, CellType, *_SEQUENCES)):
            return _state(thing) if isinstance(thing, CellType) else list(thing)
        if isinstance(thing, MethodType | BuiltinMethodType | MethodWrapperType):
            return [thing.__self__, getattr(thing, "__func__", None)]
        is_layer = hasattr(type(thing), "forward")
        if _home(thing) in (*LIBRARIES, "builtins", "logging") and not is_layer:
            return []
        if isinstance(thing, FunctionType):
            self.reads(thing.__code__)
            used = (thing.__globals__.get(name) for name in thing.__code__.co_names)
            return [*(thing.__closure__ or ()), *(thing.__defaults__ or ()), *used]
        if isinstance(thing, type):
            return list(vars(thing).values())
        return [getattr(thing, "__dict__", None), type(thing)]

    def snapshot(self) -> Snapshot:
        return {key: _state(x.thing) for key, x in self._objects.items()}

    def changed(self, since: Snapshot) -> list[_Watched]:
        objects = self._objects.items()
        return [x for k, x in objects if not _is_same(since.get(k, x.first), _state(x.thing))]

    def undo(self) -> str | None:
        """Restores what can be, and gives the name of something that had changed."""
        changed = self.changed({})
        for x in changed:
            _restore(x.thing, x.first)
        drawn = (x for x in self._streams.values() if x.first != _stream(x.thing))
        if x := next(drawn, None):  # type: ignore[assignment]
            raise TraceError(
                f"{user_location()}: this draws from `{x.name}` under a loop or a branch that only "
                "goes its way as the function runs"
            )
        return changed[0].name if changed else None

    def refuse_under_branch(self, since: Snapshot, run: Callable[[], Any], branch: Any) -> None:
        """`run` repeats the path that was just followed."""
        for x in self.changed(since):
            _, line = _observed(run, lambda x=x: _state(x.thing), last=True)  # type: ignore[misc]
            raise TraceError(
                f"{line or branch}: this changes `{x.name}` under the branch on the data at "
                f"{branch}, but both sides of such a branch run, and only once. Return a value "
                "that says which way it went"
            )

    def checked(self, run: Callable[[], T], outcome: Callable[[T], Any], place: str) -> T:
        """The result of `run`, unless another run would give another. `outcome` compares them."""
        for generator in _shared_generators():
            self.watch(generator, "the shared generator")
        result = run()
        self._refuse_outside_changes(place)
        drawn = [x for x in self._streams.values() if x.first != _stream(x.thing)]
        changed = self.changed({})
        if drawn or changed:
            after = self.snapshot()
            streams = [_stream(x.thing) for x in drawn]
            try:
                again, line = _observed(
                    run, lambda: tuple(_stream(x.thing) for x in drawn) or _state(changed[0].thing)
                )
            finally:
                for x in self.changed(after):
                    _restore(x.thing, after.get(id(x.thing), x.first))
            differs = outcome(again) != outcome(result)
            for x, stream in zip(drawn, streams, strict=True):
                is_seeded = stream == _stream(x.thing)
                if not is_seeded and (differs or (line and not _is_in_use(x.thing))):
                    raise TraceError(
                        f"{f'{line}: ' if line else place}this draws from {x.name}, but a body "
                        "runs once, so every call would get the same draw. Pass the draw in"
                    )
            if differs and changed:
                raise TraceError(
                    f"{f'{line}: ' if line else place}this changes `{changed[0].name}`, which the "
                    "results depend on, but a body runs once. Pass that value in as an argument"
                )
        for key, x in self._objects.items():
            state = _state(x.thing)
            kept = isinstance(state, dict | list) and x not in changed
            self._earlier[key] = x.thing, _numbers(state) if kept else {}
        return result

    def _refuse_outside_changes(self, place: str) -> None:
        for key, x in self._objects.items():
            _, before = self._earlier.get(key, (None, {}))
            now = _numbers(x.first) if isinstance(x.first, dict | list) else {}
            for item in before.keys() & now.keys():
                is_read = item in self._read or not isinstance(item, str)
                if is_read and not _is_same_item(before[item], now[item]):
                    raise TraceError(
                        f"{place}`{x.name}` held {before[item]!r:.40} when this operator was first "
                        f"traced and holds {now[item]!r:.40} now, so its calls would disagree. "
                        "Pass the value in as an argument"
                    )


def _is_in_use(generator: Any) -> bool:
    """Whether another thread is drawing from it."""
    before = _stream(generator)
    time.sleep(0.02)
    return bool(before != _stream(generator))


def _observed(
    run: Callable[[], Any], state: Callable[[], Any], last: bool = False
) -> tuple[Any, Location | None]:
    """The result, and the first or the last of the user's lines that changed the state."""
    lines: list[Location | None] = []
    before, line = state(), None

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal before, line
        if not is_users(frame):
            return None
        if (last or not lines) and not _is_same(before, before := state()):
            lines.append(line)
        line = (
            next(map(location_of, filter(is_users, outwards(frame.f_back))), None)
            if event == "return"
            else location_of(frame)
        )
        return on_event

    tracer = sys.gettrace()
    sys.settrace(on_event)
    try:
        return run(), lines[-1] if lines else None
    finally:
        sys.settrace(tracer)
