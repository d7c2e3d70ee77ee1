"""`ops.record()`: notes the operators that a run uses."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opsmith.frontend.registry import WATCHERS
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.operators import observers
from opsmith.operators.engine.arguments import describe_scalar, is_number
from opsmith.operators.observers import ObservedCall, Role
from opsmith.schema.parser import parse_name
from opsmith.selection.imports import when_imported
from opsmith.selection.jit_calls import DistinctCalls, described
from opsmith.selection.keys import DEFAULT, call_feature, encode_value, format_key
from opsmith.selection.reading import SelectedOperator
from opsmith.selection.selection import Selection


def _layout(tensor: Any) -> tuple[DType, Sequence[int]]:
    """Its dtype, and its dimensions from the outermost in memory."""
    if is_number(tensor):
        return describe_scalar(tensor).dtype, ()
    shape, strides = tensor.shape, getattr(tensor, "strides", None)
    strides = tensor.stride() if hasattr(tensor, "stride") else strides
    order = list(range(len(shape)))
    # Where a dimension is short or broadcast, its stride says nothing.
    moving = [d for d in order if strides and shape[d] > 1 and strides[d]]
    for place, d in zip(moving, sorted(moving, key=lambda d: -abs(strides[d])), strict=True):  # type: ignore[index]
        order[place] = d
    return as_dtype(tensor.dtype), order


def _form(tensor: Any) -> Any:
    if isinstance(tensor, list):
        return list(map(_form, tensor))
    return None if tensor is None else "number" if is_number(tensor) else "tensor"


def _details(call: ObservedCall) -> dict[str, Any]:
    """What a build must know of a call besides its kernel key."""
    details: dict[str, Any] = {}
    for name, role, value, optional in call.arguments:
        if role is Role.TENSOR and (optional or _form(value) != "tensor"):
            details[name] = _form(value)
        elif role is Role.NUMBER and isinstance(value, complex | np.complexfloating):
            details[name] = "complex"
        elif role is Role.NUMBER and optional:
            details[name] = "number"
        elif role is Role.STATIC:
            try:
                details[name] = {"is": encode_value(value)}
            except TypeError:
                details[name] = "unknown"
    return details


@dataclass
class _Use:
    root: bool = False
    training: bool = False
    keys: set[str] = field(default_factory=set)
    calls: dict[tuple[str, str], None] = field(default_factory=dict)  # key and feature


class _Recorder:
    def __init__(self, name: str | None) -> None:
        self._debug_info = None if name is None else (str(name),)
        self._uses: dict[str, _Use] = defaultdict(_Use)
        self._lock, self._jit_calls = threading.Lock(), DistinctCalls()

    @property
    def selection(self) -> Selection:
        with self._lock:
            uses = self._uses.items()
            # A key with no details needs a feature only beside one that has some.
            detailed = {
                (n, k) for n, use in uses for k, text in use.calls if not text.endswith(" {}")
            }
            return Selection(
                {n: SelectedOperator(u.root, u.training, False, self._debug_info) for n, u in uses},
                et_kernel_metadata={name: tuple(use.keys) for name, use in uses if use.keys},
                build_features=frozenset(
                    t for n, u in uses for k, t in u.calls if (n, k) in detailed
                ),
                debug_info=self._debug_info,
            )

    def _note_training(self, name: str) -> None:
        root = parse_name(name).root
        with self._lock:
            for known, use in self._uses.items():
                same = known.partition("::")[0] == name.partition("::")[0]
                use.training |= same and parse_name(known).root == root

    def observe(self, call: ObservedCall) -> None:
        if not call.runs:
            self._note_training(call.name)
            return
        if call.jit:
            if self._jit_calls.is_new(*call.jit):
                self._note(call, *described(*call.jit[1:]))
            return
        tensors = [x for a in call.arguments if a.role is Role.TENSOR for x in _items(a.value)]
        try:
            key, details = format_key(map(_layout, tensors)), _details(call)
        except (TypeError, RuntimeError):  # one of PyTorch's calls, on what we cannot describe
            key, details = DEFAULT, {}
        reached: Iterable[str] = ()
        if engine := call.engine:
            traced = engine.traced_for(call.tensors, call.keywords)
            reached = traced.graph.reached
            if traced.examples:
                details["@shapes"] = traced.examples
            if engine.promotion.name == TORCH.name and not call.name.startswith("aten::"):
                details["@promotion"] = TORCH.name
        self._note(call, key, details, reached)

    def _note(
        self, call: ObservedCall, key: str, details: dict[str, Any], reached: Iterable[str] = ()
    ) -> None:
        with self._lock:
            for name in reached:
                self._uses[name].training |= call.training
            use = self._uses[call.name]
            use.root = True
            use.training |= call.training
            use.keys.add(key)
            use.calls[key, call_feature(call.name, key, details)] = None


class Recording:
    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    @property
    def selection(self) -> Selection:
        """What has run so far."""
        return self._recorder.selection


def _items(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    known = (x for x in items if x is not None)
    return [x if is_number(x) or hasattr(x, "dtype") else np.asarray(x) for x in known]


@contextmanager
def record(name: str | None = None) -> Iterator[Recording]:
    """Records the calls of every thread while the block runs. `name` is the model's."""
    recorder = _Recorder(name)
    thread = threading.current_thread()
    with ExitStack() as stack:

        def watch_torch() -> None:
            if threading.current_thread() is thread:
                stack.enter_context(WATCHERS["torch"](recorder.observe))

        stack.enter_context(observers.observing(recorder.observe))
        stack.enter_context(when_imported("torch", watch_torch))
        yield Recording(recorder)
