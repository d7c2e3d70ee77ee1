"""Finds a C++ compiler and runs it."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opsmith import _core, settings, system
from opsmith.backends.cpu.targets import Target
from opsmith.errors import CompilerError

CODE_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-w"),
    *(
        "-fno-fast-math",
        "-fno-unsafe-math-optimizations",
        "-fno-finite-math-only",
    ),  # whatever CXX says
    "-ffp-contract=off",
    *("-fno-math-errno", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"),
    *("-fno-tree-vectorize", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
)
# The process has the C and math libraries loaded already, and linking them takes time.
_NO_LIBRARIES = {
    # Arm's atomics would call helpers that only the static libgcc has.
    "linux": ("-nostdlib", *["-mno-outline-atomics"] * (system.MACHINE == "aarch64")),
    "macos": ("-undefined", "dynamic_lookup"),
    "windows": (),
}
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def in_parallel(job: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Gives the jobs' results in order. Leaving the block stops the compilers that still run."""
    abandoned = threading.Event()

    def prepare() -> None:
        _abandoned.set(abandoned)
        _core.unbind_thread()  # or the compilers would all inherit the core that OpenMP chose

    pool = ThreadPoolExecutor(settings.num_threads(), "opsmith", prepare)
    try:
        yield map(_awaited, [pool.submit(job, item) for item in items])
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _awaited(future: Future[Any]) -> Any:
    """In short waits: Ctrl-C does not end a wait if it reaches another thread."""
    while not wait([future], 0.2).done:
        pass
    return future.result()


def _output(process: subprocess.Popen[str]) -> tuple[str, str]:
    abandoned = _abandoned.get()
    while not (abandoned and abandoned.is_set()):
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.1 if abandoned else None)
    raise CancelledError


def _stop(process: subprocess.Popen[str]) -> None:
    """Ends a compiler and the programs that it started. Their pipes close once all are gone."""
    if process.returncode is None:
        system.kill_group(process)
        process.communicate()


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def is_zig(self) -> bool:
        return Path(self.command[0]).stem == "zig" or "ziglang" in self.command

    def identity(self) -> str:
        """Changes when the compiler does. Running it to ask would slow every warm start."""
        programs = filter(None, (shutil.which(word) for word in self.command))
        stats = ((os.path.realpath(program), os.stat(program)) for program in programs)
        return repr((self.command, [(path, s.st_size, s.st_mtime_ns) for path, s in stats]))

    def flags(self, target: Target) -> tuple[str, ...]:
        if self.is_zig:  # it assumes this very processor, and debug information, unless told
            return (*CODE_FLAGS, "-mcpu=baseline", *target.flags, "-shared", "-s")
        return (*CODE_FLAGS, *target.flags, "-shared", "-pipe", *_NO_LIBRARIES[system.NAME])

    def run(self, *arguments: str, folder: Path | None = None) -> str:
        name = shlex.join(self.command)
        with ExitStack() as stack:
            try:
                # A compiler that is stopped may leave its temporary files, so they get a folder.
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="opsmith-"))
                process = subprocess.Popen(
                    [*self.command, *arguments],
                    cwd=folder,
                    env={**os.environ, "TMPDIR": scratch, "TMP": scratch},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="replace",
                    **system.OWN_GROUP,
                )
            except OSError as error:
                raise CompilerError(f"cannot run {name}: {error}") from None
            stack.callback(_stop, process)
            printed, complaint = _output(process)
        if process.returncode < 0:
            raise CompilerError(f"{name} was killed: {signal.strsignal(-process.returncode)}")
        if process.returncode:
            raise CompilerError(
                f"{name} failed with status {process.returncode}:\n{complaint.strip()[:4000]}\n"
                "opsmith needs g++ 11, clang++ 14 or later; CXX names another."
            )
        return printed

    def shared_library(self, source: str, target: Target, flags: Iterable[str] = ()) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="opsmith-") as folder:
                code, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
                # GCC puts the file's name in its assembly, and does not escape a quote there.
                code.write_text(f'#line 1 "kernel.cpp"\n{source}', encoding="utf-8")
                self.run(*self.flags(target), *flags, str(code), "-o", str(library))
                return library.read_bytes()
        except OSError as error:
            raise CompilerError(
                f"cannot build a kernel in {tempfile.gettempdir()}: {error}"
            ) from None


def zig() -> Compiler | None:
    if not ((spec := find_spec("ziglang")) and spec.origin):
        return None
    return Compiler((str(Path(spec.origin).with_name(f"zig{system.PROGRAM_SUFFIX}")), "cc"))


def find_compiler() -> Compiler:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            quoted = chosen.replace("\\", "\\\\") if system.NAME == "windows" else chosen
            command = (chosen,) if shutil.which(chosen) else tuple(shlex.split(quoted))
        except ValueError as error:
            raise CompilerError(f"CXX is {chosen!r}, which is not a command: {error}") from None
        if not shutil.which(command[0]):
            raise CompilerError(
                f"CXX is {chosen!r}, but there is no such program. Unset it, or install g++, "
                "clang++ or the ziglang extra"
            )
        return Compiler(
            (os.path.abspath(command[0]) if os.sep in command[0] else command[0], *command[1:])
        )
    if system.NAME != "linux":
        # A Mac's g++ may be a stub, and MinGW's does not align the stack for AVX.
        if not (found := zig()):
            raise CompilerError("no C++ compiler was found. Run `pip install ziglang`, or set CXX")
        triple = f"{system.MACHINE}-{system.ZIG_TARGETS[system.NAME]}"
        return Compiler((*found.command, "-target", triple))
    for name in ("g++", "clang++"):
        if shutil.which(name):
            return Compiler((name,))
    if found := zig():
        return found
    raise CompilerError(
        "no C++ compiler was found. Install g++ or clang++, or run `pip install ziglang` "
        "(the `opsmith[ziglang]` extra), or set CXX"
    )
