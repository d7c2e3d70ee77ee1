"""The environment variables that opsmith reads."""

import os
from functools import lru_cache
from pathlib import Path

from opsmith import _core, system
from opsmith.errors import InvalidValueError

MAX_THREADS = 256


@lru_cache(maxsize=1)
def _path(text: str) -> Path:
    return Path(text)


def cache_dir() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or system.user_cache()
    folder = _path(os.path.expanduser(os.environ.get("OPSMITH_CACHE_DIR") or f"{base}/opsmith"))
    return folder.absolute()


def num_threads() -> int:
    """For kernels and for compilers. native/platform/cores.h has the rule."""
    chosen = os.environ.get("OPSMITH_NUM_THREADS", "").strip()
    if chosen and not (chosen.isascii() and chosen.isdecimal() and 1 <= int(chosen) <= MAX_THREADS):
        raise InvalidValueError(
            f"OPSMITH_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {chosen!r}"
        )
    return _core.default_threads()


def debug() -> bool:
    return os.environ.get("OPSMITH_DEBUG", "") not in ("", "0")
