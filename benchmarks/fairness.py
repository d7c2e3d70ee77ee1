"""The environment variables that give each library its best speed."""

import os
import re
import sys
import tempfile

THREAD_SETTINGS = ("OPSMITH", "OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")
# opsmith keeps freed memory for its next results. With these, so does every peer that uses malloc.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}
# What holds each library to AVX2. The first is for our own worker and the floor's.
AVX2 = {
    "BENCHMARK_AVX2": "1",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "skylake",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2",
    # XLA's own kernel library cannot be held back, so it is turned off.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
    # Inductor's cache does not tell the widths apart.
    "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/inductor-avx2-{os.getuid()}",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F",
}


def environment(library: str, threads: int) -> dict[str, str]:
    kept = os.environ | {f"{prefix}_NUM_THREADS": str(threads) for prefix in THREAD_SETTINGS}
    kept |= KEEP_MEMORY
    if "BENCHMARK_AVX2" not in kept:  # they hold OpenBLAS to older kernels
        kept = {name: x for name, x in kept.items() if not re.match("OPENBLAS_(CORE|L2)", name)}
    if library in ("torch", "inductor", "numba", "floor"):
        kept["OMP_PROC_BIND"] = "true"
    return kept


def restart_keeping_memory() -> None:
    """For a script that times its peers in its own process. malloc reads these at the start."""
    if not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
