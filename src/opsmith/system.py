"""What differs between Linux, macOS and Windows for this process. C++ has native/platform/."""

import ctypes
import hashlib
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

NAME = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
# As zig names them, after the architecture.
ZIG_TARGETS = {"linux": "linux-gnu.2.17", "macos": "macos.12.0", "windows": "windows-gnu"}

if sys.platform == "win32":
    MACHINE = "x86_64"
    PROGRAM_SUFFIX = ".exe"
    OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

    def user_cache() -> str:
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"

    def is_private(status: os.stat_result) -> bool:
        return True  # `stat` knows no owner here. A user's own folders are closed to others.

    def protect(path: Path) -> None:
        pass  # Windows lets nobody write to a mapped file, and could not delete a read-only one.

    def kill_group(process: subprocess.Popen[str]) -> None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.kill()

    def load_copy(folder: str | Path, name: str, library: bytes) -> ctypes.CDLL:
        # A file that is loaded can be neither changed nor deleted, so processes share one, which
        # a virus scanner then reads only once.
        path = Path(folder, f"{hashlib.sha256(library).hexdigest()}.dll")
        if not (path.is_file() and path.read_bytes() == library):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = path.with_name(f"{name}.{os.urandom(8).hex()}.tmp")
            try:
                draft.write_bytes(library)
                with suppress(PermissionError):  # another process has just loaded its own
                    os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
        return ctypes.CDLL(str(path))

else:
    MACHINE = os.uname().machine.replace("arm64", "aarch64")
    PROGRAM_SUFFIX = ""
    OWN_GROUP: dict[str, Any] = {"process_group": 0}  # `Popen`'s options, for `kill_group`

    def user_cache() -> str:
        return "~/.cache"

    def is_private(status: os.stat_result) -> bool:
        """Whether only this user could have written a file."""
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def protect(path: Path) -> None:
        """Overwriting a file would kill each process that has it mapped."""
        path.chmod(path.stat().st_mode & 0o444)

    def kill_group(process: subprocess.Popen[str]) -> None:
        with suppress(PermissionError):  # what macOS says of a group that has just ended
            os.killpg(process.pid, signal.SIGKILL)

    def load_copy(folder: str | Path, name: str, library: bytes) -> ctypes.CDLL:
        """A private copy: were the file cut short while mapped, the process would die."""
        # `tempfile` takes longer to make a file than the system takes to load it.
        path = f"{folder}/{name}.{os.urandom(8).hex()}.tmp"
        with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
            try:
                file.write(library)
                file.flush()
                return ctypes.CDLL(path)
            finally:
                os.unlink(path)
