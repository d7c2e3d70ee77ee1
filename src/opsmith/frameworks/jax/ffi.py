"""Hands a compiled program to XLA, which then runs it without Python."""

import ctypes
import itertools
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opsmith import _core
from opsmith.backends.cpu.loader import load
from opsmith.backends.protocol import Compiled
from opsmith.errors import error_like
from opsmith.ir.dtypes import DType

TARGET = "opsmith"
Buffer = tuple[tuple[int, ...], DType]
_MOST_CALLS = 1 << 20
_numbers = itertools.count()
_held: list[object] = []  # XLA does not say when it has dropped an executable


@cache
def _calls() -> Any:
    """The handler's table."""
    source = Path(__file__).with_name("handler.cpp").read_text(encoding="utf-8")
    flags = f"-I{jax.ffi.include_dir()}", f"-DOPSMITH_MOST_CALLS={_MOST_CALLS}"
    address = load(f"// for JAX {jax.__version__}\n{source}", flags)
    entry: Any = (ctypes.c_void_p * 3).from_address(address)
    entry[2] = _core.buffer_runner()
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(entry[0]), platform="cpu")
    return (ctypes.c_void_p * _MOST_CALLS).from_address(entry[1])


def key_for(compiled: Compiled, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> int:
    """What the handler knows this call by. Another process that traces the same calls gets the
    same keys, so JAX's disk cache works, and a key from elsewhere finds nothing."""
    layouts = []
    for shape, dtype in (*inputs, *outputs):
        strides = (dtype.size * int(np.prod(shape[d + 1 :])) for d in range(len(shape)))
        layouts += [len(shape), dtype.size, *shape, *strides]
    if (number := next(_numbers)) >= _MOST_CALLS:
        raise error_like(RuntimeError, f"JAX has compiled {_MOST_CALLS} calls, which is the limit")
    key = zlib.crc32(repr((compiled.name, inputs, outputs)).encode()) * _MOST_CALLS + number
    words = np.array([compiled.address, len(inputs), len(outputs), *layouts], np.int64)
    texts = ["there is not enough memory", *(message for _, message in compiled.errors)]
    messages = (ctypes.c_char_p * len(texts))(*(f"{compiled.name}: {x}".encode() for x in texts))
    call = np.array([key, words.ctypes.data, ctypes.addressof(messages)], np.int64)
    _held.append((compiled, words, messages, call))
    _calls()[number] = call.ctypes.data
    return key
