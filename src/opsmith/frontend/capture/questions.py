"""Questions that only the caller's own tensor can answer: its class, the attributes that were set
on it, and its place in autograd's graph. Each call asks them again, as guards."""

import sys
from typing import Any

import numpy as np

from opsmith.frontend import frames
from opsmith.frontend.capture import lookups
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.frontend.tracing import callers, identity
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.lineage import is_detached
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value

OF_AUTOGRAD = frozenset("is_leaf grad_fn retains_grad output_nr".split())


def candidates(x: Any) -> list[Path]:
    """The caller's arrays that it is, or may be."""
    reads = current().reads
    if reads.is_operand(x):
        return list(filter(None, [reads.origin(x)]))
    if not (isinstance(x, Value) and x.place) or x.is_distinct:
        return []
    return list(filter(None, map(reads.owner, identity.memories(x))))


def _tensors(x: Any) -> list[Path]:
    """NumPy's and JAX's arrays have no state of their own."""
    if callers.framework() not in TENSOR_FRAMEWORKS:
        return []
    if element := current().reads.elements.get(id(x)):
        return [element[1]]
    memory = x.place.memory if isinstance(x, Value) and x.place and not x.place.steps else None
    if memory and (memory.is_choice or (memory.buffer and memory.buffer.sources is not None)):
        return current().reads.named_paths()
    return candidates(x)


def _is_frameworks_question() -> bool:
    frame = next(filter(frames.is_traced, frames.outwards(sys._getframe())), None)
    return not frame or frame.f_globals.get("__name__", "").partition(".")[0] in TENSOR_FRAMEWORKS


def _answer(x: Any, name: str, usual: Any) -> Any:
    """`usual` is the answer of a tensor that the body has made."""
    trace = current()
    for path in _tensors(x):
        own = path.attribute(name)
        if not path.is_argument or trace.captures.policy.fetches_arguments:
            found = trace.stores.read(path, name, own)
        elif trace.reads.has_call or not _is_frameworks_question():
            found = trace.reads.answer(own, usual)
        else:  # which it asks about subclasses of its own, and those do not get here
            found = usual
        if trace.reads.is_operand(x) or id(x) in trace.reads.elements:
            return found
        if found is not usual:
            raise refusal(f"this tensor may or may not be `{path}`, so its `{name}` is not known")
    return usual


def exact_class(thing: Any) -> type:
    """`lookups.class_of` may give only a base class of a tensor's."""
    usual = lookups.class_of(thing)
    if current().reads.class_of(thing):
        return usual
    return _numpys_class(thing) if usual is np.ndarray else _answer(thing, "__class__", usual)


def _numpys_class(x: Any) -> type:
    """A view of a subclass's array, such as a memmap, is of that class too."""
    reads = current().reads
    if not (isinstance(x, Value) and x.place) or is_detached(x) is True:
        return np.ndarray
    if not (path := reads.owner(x.place.memory)):
        return np.ndarray
    if not path.is_argument or current().captures.policy.fetches_arguments:
        return type(reads.fetch(path))  # which has its guard already
    own = path.attribute("__class__")
    found: type = reads.answer(own, np.ndarray) if reads.has_call else np.ndarray
    return found if hasattr(found, "__array_ufunc__") else np.ndarray  # it may be a list


@traced()
def is_plain_array(x: Value) -> bool | None:
    """Whether `np.asarray` would give this very object. None if there is no call to go by."""
    trace = current()
    if not issubclass(lookups.class_of(x), np.ndarray):
        return True
    is_known = trace.reads.has_call or trace.procedure or not trace.reads.owner(x.placed().memory)
    return exact_class(x) is np.ndarray if is_known else None


def own_attribute(thing: Any, name: str) -> Any:
    """ABSENT if it has none, or if the traced tensor can answer."""
    if not (paths := _tensors(thing)):
        return ABSENT
    trace = current()
    if not hasattr(sys.modules[callers.framework()].Tensor, name):
        return _answer(thing, name, ABSENT)
    if not trace.reads.is_operand(thing):
        return ABSENT
    if isinstance(thing, Value) and thing.placed().memory.is_changed and not trace.recorder:
        return ABSENT
    is_asked = name in OF_AUTOGRAD or (name == "requires_grad" and not paths[0].is_argument)
    return _answer(thing, name, None) if is_asked else ABSENT
