"""Compiles CUDA C++ with NVRTC, and matmuls with Triton. Neither needs a GPU."""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

from opsmith import settings
from opsmith.cuda.triton_source import Source
from opsmith.errors import CompilerError
from opsmith.runtime import cache as disk

# NVRTC's own cache would start the driver, which compiling must not need.
_NVRTC_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--no-cache", "-w")


class Cubin(NamedTuple):
    image: bytes
    shared_bytes: int = 0


@cache
def _version(package: str, purpose: str, remedy: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise CompilerError(f"{purpose} needs {package}: pip install {remedy}") from None


def _cached(parts: tuple[str, ...], build: Callable[[], Cubin]) -> Cubin:
    name = disk.key(*parts)
    if (entry := disk.read(name)) is None:
        if settings.debug():
            print(parts[0].rpartition("namespace opsmith {")[2], file=sys.stderr)
        image, shared_bytes = build()
        disk.write(name, entry := shared_bytes.to_bytes(8, "little") + image)
    return Cubin(entry[8:], int.from_bytes(entry[:8], "little"))


def run_nvrtc(source: str, architecture: int, form: str = "CUBIN") -> bytes:
    """`form` is "CUBIN" or "PTX"."""
    nvrtc = import_module("cuda.bindings.nvrtc")

    def call(name: str, *args: Any) -> Any:
        try:
            status, *results = getattr(nvrtc, f"nvrtc{name}")(*args)
        except RuntimeError as error:
            raise CompilerError(f"cannot load NVRTC; install opsmith[cuda]: {error}") from None
        if status:
            log = fetch("ProgramLog").decode(errors="replace") if name == "CompileProgram" else ""
            raise CompilerError(f"NVRTC failed with {status.name}\n{log[:4000]}")
        return results[0] if results else None

    def fetch(what: str) -> bytes:
        call(f"Get{what}", program, content := bytes(call(f"Get{what}Size", program)))
        return content

    program = call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        flags = [flag.encode() for flag in (*_NVRTC_FLAGS, f"--gpu-architecture=sm_{architecture}")]
        call("CompileProgram", program, len(flags), flags)
        return fetch(form)
    finally:
        call("DestroyProgram", program)


def compile_cuda(source: str, architecture: int) -> Cubin:
    version = _version("cuda-bindings", "a CUDA kernel", "'opsmith[cuda]'")
    parts = (source, "nvrtc", version, str(architecture), *_NVRTC_FLAGS)
    return _cached(parts, lambda: Cubin(run_nvrtc(source, architecture)))


def run_triton(source: Source, architecture: int) -> Any:
    triton = import_module("triton")
    target = import_module("triton.backends.compiler").GPUTarget("cuda", architecture, 32)
    known = {
        (k,): [["tt.divisibility", n]] for k, (_, _, n) in enumerate(source.signature) if n > 1
    }
    options = {
        "num_warps": source.tile.warps,
        "num_stages": source.tile.stages,
        "enable_reflect_ftz": False,
    }
    with tempfile.TemporaryDirectory(prefix="opsmith-") as folder:
        (path := Path(folder, "matmul.py")).write_text(source.text)  # Triton reads its source again
        scope: dict[str, Any] = {"__name__": "matmul"}
        exec(compile(source.text, str(path), "exec"), scope)
        types = {name: kind for name, kind, _ in source.signature}
        # Line numbers would put the folder's name in the code.
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True
            try:
                return triton.compile(
                    triton.compiler.ASTSource(scope["matmul"], types, {}, known), target, options
                )
            except triton.TritonError as error:
                raise CompilerError(f"Triton failed: {error}") from error


def compile_matmul(source: Source, architecture: int) -> Cubin:
    def build() -> Cubin:
        compiled = run_triton(source, architecture)
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise CompilerError("Triton wants scratch memory, which opsmith does not pass it")
        return Cubin(compiled.asm["cubin"], compiled.metadata.shared)

    version = _version("triton", "a matmul on CUDA", "triton")
    return _cached(
        (
            source.text,
            "triton",
            version,
            str(architecture),
            json.dumps([source.signature, source.tile]),
        ),
        build,
    )
