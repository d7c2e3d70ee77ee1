"""The instruction sets that kernels are compiled for."""

from dataclasses import dataclass

from opsmith import _core, system


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...] = ()


# GCC may spill to the MMX registers and not free them, which makes the caller's long doubles NaN.
_SSE2 = ("-mno-mmx",)
_AVX2 = (*_SSE2, "-mavx2", "-mfma", "-mf16c", "-mbmi2")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")
# In the order of `cpu_level` in native/platform/cpu.h.
X86 = (Target("sse2", _SSE2), Target("avx2", _AVX2), Target("avx512", _AVX2 + _AVX512))
NEON = Target("neon")


def runnable() -> tuple[Target, ...]:
    """The targets that this processor runs, widest last."""
    return X86[: _core.cpu_level() + 1] if system.MACHINE == "x86_64" else (NEON,)


def host() -> Target:
    return runnable()[-1]
