"""NVIDIA's run-time compiler, of CUDA 12.6 or later."""

import ctypes
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from typing import Any

from opsmith.errors import CompilerError

_REMEDY = "pip install 'opsmith[cuda]', or 'opsmith[cuda12]' for a driver before version 580"
_INCLUDED = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<([^>\n]+)>", re.MULTILINE)


def driver_version() -> int | None:
    """Such as 12080, for a driver that serves CUDA 12.8."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(found := ctypes.c_int()))
    except OSError:
        return None
    return found.value


def _path() -> str:
    """One that is loaded already, or else the newest, unless the driver would refuse its code."""
    if (driver_version() or 13000) < 13000:
        with suppress(metadata.PackageNotFoundError):
            wheel = metadata.distribution("nvidia-cuda-nvrtc-cu12")
            return str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"))
    try:
        return str(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ModuleNotFoundError, RuntimeError) as error:
        raise CompilerError(f"a CUDA kernel needs NVRTC: {_REMEDY}") from error


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_path())
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := _library()[f"nvrtc{name}"](*args):
        raise CompilerError(f"NVRTC failed with {_library().nvrtcGetErrorString(status).decode()}")


@cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    if (major.value, minor.value) < (12, 6):
        raise CompilerError(f"NVRTC {major.value}.{minor.value} is older than 12.6: {_REMEDY}")
    return major.value, minor.value


def flags(architecture: int, is_exact: bool = False) -> list[str]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    _call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
    if architecture not in known:
        raise CompilerError(
            "NVRTC {}.{} cannot compile for sm_{}, only for sm_{} to sm_{}; CUDA 12's serves older "
            "GPUs, and CUDA 13's newer ones".format(*version(), architecture, known[0], known[-1])
        )
    return [
        *("--std=c++17", "--device-as-default-execution-space", "-w"),
        "--fmad=false",  # only the graph says where a product fuses into a sum
        *["--no-cache"] * (version() >= (12, 9)),  # its cache would start the driver
        f"--gpu-architecture=sm_{architecture}{'a' * is_exact}",
    ]


def _strings(items: Iterable[str]) -> Any:
    encoded = [item.encode() for item in items]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def run(source: str, arguments: Iterable[str], form: str = "CUBIN") -> bytes:
    """`form` is "CUBIN" or "PTX"."""

    def fetch(what: str) -> bytes:
        _call(f"Get{what}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        _call(f"Get{what}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    # It has no standard headers. gpu_bodies.h stands in for those that users' bodies include.
    names, options = set(_INCLUDED.findall(source)), _strings(arguments)
    headers = len(names), _strings([""] * len(names)), _strings(names)
    _call(
        "CreateProgram", ctypes.byref(program := ctypes.c_void_p()), source.encode(), None, *headers
    )
    try:
        _call("CompileProgram", program, len(options), options)
        return fetch(form)
    except CompilerError as error:
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise CompilerError(f"{error}\n{log[:4000]}") from None
    finally:
        _call("DestroyProgram", ctypes.byref(program))
