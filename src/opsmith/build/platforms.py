"""The machines that a library can be built for, and the commands that build for each."""

import os
import re
import shutil
from dataclasses import dataclass
from typing import Literal

from opsmith.backends.cpu import targets
from opsmith.backends.cpu.compiler import Compiler, find_compiler, zig
from opsmith.backends.cpu.targets import NEON, X86, Target
from opsmith.errors import CompilerError, InvalidValueError, suggestion

Device = Literal["cpu", "cuda", "bare"]  # which back end writes the code

OLDEST_GLIBC = "2.17"
# As zig names them. Its models have no FPU, and without one it passes floats in core registers,
# even as it tags the object with the hard-float ABI.
_CORTEX = {"cortex-m4": "cortex_m4+vfp4d16sp", "cortex-m55": "cortex_m55+fp_armv8d16"}
_SIMD128 = Target("simd128", ("-msimd128",))
_NAMES: dict[str, tuple[str, tuple[Target, ...]]] = {
    "x86_64": ("x86_64", X86),
    **{target.name: ("x86_64", (target,)) for target in X86},
    "baseline": ("x86_64", X86[:1]),
    "aarch64": ("aarch64", (NEON,)),
    "neon": ("aarch64", (NEON,)),
    "wasm32": ("wasm32", (_SIMD128,)),
    **{name: (name, (Target("thumb"),)) for name in _CORTEX},
}


@dataclass(frozen=True)
class Platform:
    machine: str
    isas: tuple[Target, ...]  # narrowest first
    gpus: tuple[int, ...] = ()  # CUDA architectures, oldest first; 90 is sm_90
    musl: bool = False

    def __str__(self) -> str:
        names = [f"sm_{gpu}" for gpu in self.gpus] or [isa.name for isa in self.isas]
        return f"{self.machine} ({', '.join(names + ['musl'] * self.musl)})"

    @property
    def device(self) -> Device:
        return "cuda" if self.gpus else "bare" if self.machine in _CORTEX else "cpu"

    @property
    def is_bare(self) -> bool:
        return self.device == "bare"

    @property
    def is_linux(self) -> bool:
        return not (self.is_bare or self.is_wasm)

    @property
    def is_wasm(self) -> bool:
        return self.machine == "wasm32"

    @property
    def levels(self) -> list[int]:
        """The `cpu_level` that each instruction set needs."""
        return [X86.index(isa) if isa in X86 else 0 for isa in self.isas]

    def library_name(self, name: str) -> str:
        return f"{name}.wasm" if self.is_wasm else f"lib{name}.{'a' if self.is_bare else 'so'}"

    def compiler(self) -> Compiler:
        is_host = self.machine == os.uname().machine and not self.musl
        compiler = find_compiler() if is_host else zig()
        if compiler is None:
            raise CompilerError(f"building for {self} needs `pip install ziglang`")
        if not compiler.is_zig:
            return compiler
        system = (
            "wasi" if self.is_wasm else "linux-musl" if self.musl else f"linux-gnu.{OLDEST_GLIBC}"
        )
        triple = "thumb-freestanding-eabihf" if self.is_bare else f"{self.machine}-{system}"
        cpu = _CORTEX.get(self.machine, "baseline")
        return Compiler((*compiler.command, "-target", triple, f"-mcpu={cpu}", "-g0"))


def archiver(compiler: Compiler) -> Compiler:
    if compiler.is_zig:
        return Compiler((*compiler.command[: compiler.command.index("-target") - 1], "ar"))
    if not shutil.which("ar"):
        raise CompilerError("a static library needs `ar`; install binutils")
    return Compiler(("ar",))


def _cuda_platform(text: str) -> Platform:
    gpus: set[int] = set()
    for word in map(str.strip, text.lower().split(",")):
        if not (found := re.fullmatch(r"cuda|(?:cuda-)?sm_(\d{2,3})", word, re.ASCII)):
            raise InvalidValueError(f"a CUDA target is cuda, or such as cuda-sm_89, not {word!r}")
        gpus |= {int(found[1])} if found[1] else {80, 90}
    machine = os.uname().machine
    return Platform(machine, _NAMES[machine][1][:1], tuple(sorted(gpus)))


def find_platform(text: str | None) -> Platform:
    """By default, this architecture with all of its instruction sets."""
    if text and re.search("cuda|sm_", text, re.IGNORECASE):
        return _cuda_platform(text)
    machine, found = os.uname().machine, list[tuple[str, tuple[Target, ...]]]()
    musl = False
    for word in (text or machine).lower().replace("x86-64", "x86_64").split(","):
        # A triple such as aarch64-linux-gnu, or x86_64-avx2.
        parts = [{"arm64": "aarch64", "wasm": "wasm32"}.get(p, p) for p in word.strip().split("-")]
        musl |= "musl" in parts
        parts = [x for x in parts if x not in ("linux", "gnu", "musl", "unknown", "wasi")]
        parts = [name] if (name := "-".join(parts)) in _CORTEX else parts or [machine] * musl
        if parts in (["native"], ["host"]):
            found.append((machine, (targets.host(),)))
        elif parts and all(part in _NAMES for part in parts):
            found.append(_NAMES[parts[-1]])
        else:
            hint = suggestion(word, _NAMES) or f" Known: native, cuda, musl, {', '.join(_NAMES)}."
            raise InvalidValueError(f"unknown target {word!r}.{hint}")
    if len({machine for machine, _ in found}) > 1:
        raise InvalidValueError(f"one library is for one architecture, unlike {text!r}")
    wanted = {isa for _, isas in found for isa in isas}
    machine = found[0][0]
    platform = Platform(machine, tuple(x for x in _NAMES[machine][1] if x in wanted), musl=musl)
    if musl and not platform.is_linux:
        raise InvalidValueError(f"musl is for Linux, unlike {text!r}")
    return platform
