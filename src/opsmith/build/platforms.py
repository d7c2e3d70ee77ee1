"""The machines that a library can be built for, and the commands that build for each."""

import re
import shutil
from dataclasses import dataclass
from typing import Literal

from opsmith import system as host
from opsmith.backends.cpu import targets
from opsmith.backends.cpu.compiler import Compiler, find_compiler, zig
from opsmith.backends.cpu.targets import NEON, X86, Target
from opsmith.errors import CompilerError, InvalidValueError, suggestion

Device = Literal["cpu", "cuda", "bare"]  # which back end writes the code

# As zig names them. Its models have no FPU, and without one it passes floats in core registers,
# even as it tags the object with the hard-float ABI.
_CORTEX = {"cortex-m4": "cortex_m4+vfp4d16sp", "cortex-m55": "cortex_m55+mve_fp+fp_armv8d16"}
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
_SYSTEMS = {"linux": "linux", "musl": "linux", "macos": "macos", "darwin": "macos"}
_SYSTEMS |= {"windows": "windows", "mingw32": "windows"}
_IDLE_WORDS = ("gnu", "unknown", "wasi", "apple", "pc", "w64")  # of a triple
_LIBRARIES = {"linux": "lib{}.so", "macos": "lib{}.dylib", "windows": "{}.dll"}


@dataclass(frozen=True)
class Platform:
    machine: str
    isas: tuple[Target, ...]  # narrowest first
    gpus: tuple[int, ...] = ()  # CUDA architectures, oldest first; 90 is sm_90
    musl: bool = False
    system: str = ""  # linux, macos or windows; WebAssembly and microcontrollers have none

    def __str__(self) -> str:
        names = [f"sm_{gpu}" for gpu in self.gpus] or [isa.name for isa in self.isas]
        system = f"-{self.system}" * (self.system not in ("", "linux"))
        return f"{self.machine}{system} ({', '.join(names + ['musl'] * self.musl)})"

    @property
    def device(self) -> Device:
        return "cuda" if self.gpus else "bare" if self.machine in _CORTEX else "cpu"

    @property
    def is_bare(self) -> bool:
        return self.device == "bare"

    @property
    def is_linux(self) -> bool:
        return self.system == "linux"

    @property
    def is_host(self) -> bool:
        return (self.machine, self.system) == (host.MACHINE, host.NAME) and not self.musl

    @property
    def is_wasm(self) -> bool:
        return self.machine == "wasm32"

    @property
    def levels(self) -> list[int]:
        """The `cpu_level` that each instruction set needs."""
        return [X86.index(isa) if isa in X86 else 0 for isa in self.isas]

    def library_name(self, name: str) -> str:
        return _LIBRARIES.get(self.system, "{}.wasm" if self.is_wasm else "lib{}.a").format(name)

    def compiler(self) -> Compiler:
        compiler = find_compiler() if self.is_host and self.is_linux else zig()
        if compiler is None:
            raise CompilerError(f"building for {self} needs `pip install ziglang`")
        if not compiler.is_zig:
            return compiler
        system = "linux-musl" if self.musl else host.ZIG_TARGETS.get(self.system, "wasi")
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
    return Platform(host.MACHINE, _NAMES[host.MACHINE][1][:1], tuple(sorted(gpus)), system="linux")


def _system(text: str | None, machine: str, named: set[str]) -> str:
    """One that is not named is this machine's, or Linux for another architecture."""
    if len(named) > 1:
        raise InvalidValueError(f"one library is for one operating system, unlike {text!r}")
    if machine not in ("x86_64", "aarch64"):
        if named:
            raise InvalidValueError(
                f"{machine} is not for Linux, macOS or Windows, unlike {text!r}"
            )
        return ""
    if named == {"windows"} and machine != "x86_64":
        raise InvalidValueError(f"Windows' libraries are for x86_64, unlike {text!r}")
    return min(named, default=host.NAME if machine == host.MACHINE else "linux")


def find_platform(text: str | None) -> Platform:
    """By default, this architecture with all of its instruction sets."""
    if text and re.search("cuda|sm_", text, re.IGNORECASE):
        return _cuda_platform(text)
    found, systems = list[tuple[str, tuple[Target, ...]]](), set[str]()
    for word in (text or host.MACHINE).lower().replace("x86-64", "x86_64").split(","):
        # A triple such as aarch64-linux-gnu, or x86_64-avx2.
        parts = [{"arm64": "aarch64", "wasm": "wasm32"}.get(p, p) for p in word.strip().split("-")]
        systems |= _SYSTEMS.keys() & parts
        implied = [host.MACHINE] * ("musl" in parts)
        parts = [x for x in parts if x not in _SYSTEMS and x not in _IDLE_WORDS]
        parts = [name] if (name := "-".join(parts)) in _CORTEX else parts or implied
        if parts in (["native"], ["host"]):
            found.append((host.MACHINE, (targets.host(),)))
        elif parts and all(part in _NAMES for part in parts):
            found.append(_NAMES[parts[-1]])
        else:
            known = "native", "cuda", "musl", "x86_64-windows", "aarch64-macos", *_NAMES
            hint = suggestion(word, known) or f" Known: {', '.join(known)}."
            raise InvalidValueError(f"unknown target {word!r}.{hint}")
    if len({machine for machine, _ in found}) > 1:
        raise InvalidValueError(f"one library is for one architecture, unlike {text!r}")
    machine, wanted = found[0][0], {isa for _, isas in found for isa in isas}
    system = _system(text, machine, {_SYSTEMS[x] for x in systems})
    isas = tuple(x for x in _NAMES[machine][1] if x in wanted)
    return Platform(machine, isas, musl="musl" in systems, system=system)
