"""Compiles CUDA C++ with NVRTC, and matmul and attention with Triton. Neither needs a GPU."""

import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from opsmith import settings
from opsmith.backends import cache as disk
from opsmith.backends.cuda import nvrtc
from opsmith.backends.cuda.triton_source import Source
from opsmith.errors import CompilerError

# The most that a block may have, by architecture. Others have the least of those from sm_80 on.
_SHARED_KILOBYTES = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
# Only the graph says where a product fuses into a sum, and subnormals survive.
_TRITON_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


class Cubin(NamedTuple):
    image: bytes
    cuda_major: int  # that the driver must have
    newest: int  # of the architectures that it runs on
    shared_bytes: int = 0


def _cached(parts: tuple[str, ...], build: Callable[[], Cubin]) -> Cubin:
    name = disk.key("cubin", *parts)
    if (entry := disk.read(name)) is None:
        if settings.debug():
            start = parts[0].rfind("using Argument")
            print(parts[0][max(start, 0) :], file=sys.stderr)
        image, *numbers = build()
        disk.write(name, entry := json.dumps(numbers).encode() + b"\n" + image)
    head, _, image = entry.partition(b"\n")
    return Cubin(image, *json.loads(head))


def _last_of_family(architecture: int) -> int:
    return architecture // 10 * 10 + 9


def compile_cuda(source: str, architecture: int, is_exact: bool = False) -> Cubin:
    """Code that `is_exact` may use what only this one architecture has."""
    version, flags = nvrtc.version(), nvrtc.flags(architecture, is_exact)
    newest = architecture if is_exact else _last_of_family(architecture)
    return _cached(
        (source, f"nvrtc {version}", *flags),
        lambda: Cubin(nvrtc.run(source, flags), version[0], newest),
    )


@cache
def triton() -> Any:
    try:
        return import_module("triton")
    except ModuleNotFoundError:
        raise CompilerError("matmul and attention on CUDA need `pip install triton`") from None


@cache
def _assembler(architecture: int) -> Any:
    """Triton has two builds of `ptxas`. A driver for CUDA 12 refuses what CUDA 13's writes."""
    own = import_module("triton.backends.nvidia.compiler").get_ptxas(architecture)
    is_too_new = int(own.version.partition(".")[0]) > nvrtc.version()[0]
    return triton().knobs.nvidia.ptxas if is_too_new else own


def run_triton(source: Source, architecture: int) -> Any:
    """With as many of the tile's stages as the architecture's shared memory holds."""
    target = import_module("triton.backends.compiler").GPUTarget("cuda", architecture, 32)
    known = {
        (k,): [["tt.divisibility", n]] for k, (_, _, n) in enumerate(source.signature) if n > 1
    }
    types = {name: kind for name, kind, _ in source.signature}
    knobs, tools, ptxas = (
        triton().knobs.compilation,
        triton().knobs.nvidia,
        _assembler(architecture),
    )
    ptx_version = import_module("triton.backends.nvidia.compiler").ptx_get_version(ptxas.version)
    with tempfile.TemporaryDirectory(prefix="opsmith-") as folder, knobs.scope(), tools.scope():
        tools.ptxas_blackwell = ptxas.path
        knobs.disable_line_info = True  # it would put the folder's name in the code
        (path := Path(folder, "kernel.py")).write_text(source.text)  # Triton reads its source again
        scope: dict[str, Any] = {"__name__": source.name}
        exec(compile(source.text, str(path), "exec"), scope)
        function = triton().compiler.ASTSource(scope[source.name], types, {}, known)
        for stages in range(source.tile.stages, 0, -1):
            options = {"num_warps": source.tile.warps, "num_stages": stages, **_TRITON_OPTIONS}
            options["ptx_version"] = ptx_version  # which also keeps Triton's cache entries apart
            try:
                compiled = triton().compile(function, target, options)
            except (triton().TritonError, RuntimeError) as error:
                raise CompilerError(f"Triton failed: {error}") from error
            if compiled.metadata.shared <= _SHARED_KILOBYTES.get(architecture, 99) << 10:
                return compiled
    raise CompilerError(f"this {source.name} needs more shared memory than sm_{architecture} has")


def compile_triton(source: Source, architecture: int) -> Cubin:
    def build() -> Cubin:
        compiled = run_triton(source, architecture)
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise CompilerError("Triton wants scratch memory, which opsmith does not pass it")
        ptx = compiled.asm["ptx"]
        # PTX 9 came with CUDA 13. Code for such as sm_90a runs on that one architecture.
        major = 13 if re.search(r"^\.version 9", ptx, re.MULTILINE) else 12
        exact = re.search(r"^\.target sm_\d+a", ptx, re.MULTILINE)
        newest = architecture if exact else _last_of_family(architecture)
        return Cubin(compiled.asm["cubin"], major, newest, compiled.metadata.shared)

    details = json.dumps([source.signature, source.tile[:5], _TRITON_OPTIONS, architecture])
    tools = f"triton {triton().__version__}, ptxas {_assembler(architecture).version}"
    return _cached((source.text, tools, details), build)
