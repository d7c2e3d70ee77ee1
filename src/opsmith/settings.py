"""The environment variables that opsmith reads."""

import os
from pathlib import Path

from opsmith.errors import InvalidValueError

MAX_THREADS = 256


def cache_dir() -> Path:
    if chosen := os.environ.get("OPSMITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "opsmith").absolute()


def num_threads() -> int:
    chosen = os.environ.get("OPSMITH_NUM_THREADS", "").strip()
    if not chosen:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        # Dask and other launchers set this, so that their workers do not crowd the cores.
        shared = os.environ.get("OMP_NUM_THREADS", "")
        limit = int(shared) if shared.isdecimal() and int(shared) else MAX_THREADS
        return min(usable or 1, limit, MAX_THREADS)
    if not chosen.isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
        raise InvalidValueError(
            f"OPSMITH_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {chosen!r}"
        )
    return int(chosen)


def debug() -> bool:
    return os.environ.get("OPSMITH_DEBUG", "") not in ("", "0")
