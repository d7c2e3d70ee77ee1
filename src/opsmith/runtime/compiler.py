"""Finds a C++ compiler and runs it."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from opsmith.errors import CompilerError
from opsmith.runtime.targets import Target

CODE_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-ffp-contract=off", "-w"),
    *("-fno-math-errno", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"),
    *("-fno-tree-vectorize", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def is_zig(self) -> bool:
        return Path(self.command[0]).name == "zig" or "ziglang" in self.command

    def identity(self) -> str:
        """Changes when the compiler does. Running it to ask would slow every warm start."""
        programs = filter(None, (shutil.which(word) for word in self.command))
        stats = ((os.path.realpath(program), os.stat(program)) for program in programs)
        return repr((self.command, [(path, s.st_size, s.st_mtime_ns) for path, s in stats]))

    def flags(self, target: Target) -> tuple[str, ...]:
        if self.is_zig:  # it assumes this very processor, and debug information, unless told
            return (*CODE_FLAGS, "-mcpu=baseline", *target.flags, "-shared", "-s")
        # The process has the C and math libraries loaded already, and linking them takes time.
        link = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib",)
        return (*CODE_FLAGS, *target.flags, "-shared", "-pipe", *link)

    def run(self, *arguments: str, folder: Path | None = None) -> str:
        command = [*self.command, *arguments]
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise CompilerError(f"cannot run {shlex.join(self.command)}: {error}") from None
        if done.returncode:
            raise CompilerError(
                f"{shlex.join(self.command)} failed with status {done.returncode}. opsmith needs "
                f"g++ 11, clang++ 14 or later; CXX names another.\n{done.stderr.strip()[:4000]}"
            )
        return done.stdout

    def shared_library(self, source: str, target: Target) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="opsmith-") as folder:
                code, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
                code.write_text(source, encoding="utf-8")
                self.run(*self.flags(target), str(code), "-o", str(library))
                return library.read_bytes()
        except OSError as error:
            raise CompilerError(f"cannot build a kernel: {error}") from None


def zig() -> Compiler | None:
    spec = find_spec("ziglang")
    return (
        Compiler((str(Path(spec.origin).with_name("zig")), "cc")) if spec and spec.origin else None
    )


def find_compiler() -> Compiler:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = (chosen,) if shutil.which(chosen) else tuple(shlex.split(chosen))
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
    for name in ("g++", "clang++"):
        if shutil.which(name):
            return Compiler((name,))
    if found := zig():
        return found
    raise CompilerError(
        "no C++ compiler was found. Install g++ or clang++, or run `pip install ziglang` "
        "(the `opsmith[ziglang]` extra), or set CXX"
    )
