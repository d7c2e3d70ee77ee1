"""A GPU for machines that have none. The real launcher drives a stand-in driver, which runs the
very source that was compiled: CUDA C++ on fibers, and Triton's kernels in its interpreter."""

import ctypes
import re
import sys
import traceback
from collections import namedtuple
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
from support import run

from opsmith.backends.cuda import compilers

HERE = Path(__file__).parent
STREAM = 0x5EED
Launch = namedtuple("Launch", "name blocks threads shared source stream")


class Pointer(namedtuple("Pointer", "mem ptr")):
    def __add__(self, offset):
        return Pointer(self.mem, self.ptr + offset)


class ndarray:
    """As much of CuPy's array as opsmith uses."""

    __module__ = "cupy"
    device = SimpleNamespace(id=0)

    def __init__(self, array, dtype=None, memptr=None, strides=None):
        """Of NumPy's array, or as CuPy's is made of a shape."""
        if memptr is not None:
            interface = {"version": 3, "data": (memptr.ptr, False), "shape": array}
            interface |= {"typestr": f"|V{np.dtype(dtype).itemsize}", "strides": strides}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=memptr.mem))
            array = array.view(dtype)
        self._array, self.data = array, Pointer(array, array.ctypes.data)

    def __getattr__(self, name):
        if name not in ("shape", "strides", "dtype", "itemsize", "ndim", "item"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __getitem__(self, key):
        return ndarray(self._array[key])

    def transpose(self, order):
        return ndarray(self._array.transpose(order))

    def get(self):
        return self._array.copy()


def aligned(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 256, 0xA5, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


def asarray(array, blocking=True):
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return ndarray(copy)


@contextmanager
def silent(gpu):
    """Launches reach no Python, and do nothing."""
    hook = gpu and ctypes.c_void_p.in_dll(gpu.driver, "on_launch")
    before = hook and hook.value
    try:
        if gpu:
            hook.value = None
        yield
    finally:
        if gpu:
            hook.value = before


class Emulator:
    def __init__(self, folder):
        self.folder, self.launches, self.sources, self.runs_kernels = folder, [], {}, True
        run(
            "cc",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            HERE / "driver.c",
            "-o",
            folder / "libcuda.so.1",
        )
        self.driver = ctypes.CDLL(folder / "libcuda.so.1")
        words = (
            ctypes.c_void_p,
            ctypes.c_char_p,
            *[ctypes.c_uint] * 3,
            ctypes.c_void_p,
            ctypes.POINTER(ctypes.c_void_p),
        )
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, *words)(self._launch)
        ctypes.c_void_p.in_dll(self.driver, "on_launch").value = ctypes.cast(
            self._callback, ctypes.c_void_p
        ).value
        for name in ("compile_cuda", "compile_triton"):
            setattr(compilers, name, self._noting(getattr(compilers, name)))
        cupy = sys.modules["cupy"] = ModuleType("cupy")
        cupy.__spec__ = ModuleSpec("cupy", None)
        cupy.ndarray, cupy.asarray, cupy.empty = (
            ndarray,
            asarray,
            lambda *args: ndarray(aligned(*args)),
        )
        cupy.cuda = SimpleNamespace(
            Device=nullcontext, get_current_stream=lambda: SimpleNamespace(ptr=STREAM)
        )

    def counter(self, name):
        return ctypes.c_int.in_dll(self.driver, name)

    @contextmanager
    def posing(self):
        """PyTorch's tensors are on the GPU, as far as the native core can tell."""
        from opsmith.frameworks.torch import tensors

        python = ctypes.PyDLL(None)
        python.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
        python.PyCapsule_New.restype = ctypes.py_object
        real, name = tensors.EXCHANGE, b"dlpack_exchange_api"
        entries = python.PyCapsule_GetPointer(ctypes.py_object(real), name)
        ctypes.c_void_p.in_dll(self.driver, "describe_really").value = entries[5]
        own = python.PyCapsule_New(ctypes.byref(self.counter("exchange")), name, None)
        tensors.connect(own, tensors.ALLOCATORS[:1] * 2, int)
        self.counter("posing").value = 1
        try:
            yield
        finally:
            self.counter("posing").value = 0
            tensors.connect(real, tensors.ALLOCATORS, tensors.CURRENT_GPU)

    def _noting(self, compile):
        def noted(source, *args, **options):
            cubin = compile(source, *args, **options)
            self.sources[cubin.image] = source
            return cubin

        return noted

    @cache  # noqa: B019
    def _built(self, text):
        path = self.folder / f"{hash(text) % 2**63}.cpp"
        (cluster,) = re.findall(r"__cluster_dims__\((\d)", text) or [1]
        entries = (
            f'extern "C" bool run_{name}(unsigned blocks, int threads, unsigned shared, void** p) '
            f"{{ return run_grid(opsmith::{name}, blocks, threads, shared, {cluster}, p); }}\n"
            for name in re.findall(r"(\w+)\(const __grid_constant__ \w+ p\b", text)
        )
        path.write_text(f'#include "{HERE}/hopper.h"\n{text}\n{"".join(entries)}')
        checks = ("-fsanitize=alignment,signed-integer-overflow,shift", "-fno-sanitize-recover=all")
        flags = (
            "-std=c++17",
            "-w",
            "-ffp-contract=off",
            "-shared",
            "-fPIC",
            "-fvisibility-inlines-hidden",
            "-fno-gnu-unique",
            *checks,
        )
        run("g++", *flags, path, "-o", path.with_suffix(".so"))
        return ctypes.CDLL(path.with_suffix(".so"))

    def _launch(self, image, name, blocks, threads, shared, stream, arguments):
        try:
            candidates = sorted(self.sources, key=len)
            source = self.sources[
                next(
                    c
                    for c in candidates
                    if ctypes.string_at(image, 64) == c[:64]
                    and ctypes.string_at(image, len(c)) == c
                )
            ]
            self.launches.append(Launch(name.decode(), blocks, threads, shared, source, stream))
            if not self.runs_kernels:
                return 0
            if not isinstance(source, str):
                from emulator.triton_kernels import interpret

                assert threads == 32 * source.tile.warps
                interpret(source, blocks, arguments, self.folder)
                return 0
            entry = self._built(source)[f"run_{name.decode()}"]
            entry.restype = ctypes.c_bool
            return 719 * entry(blocks, threads, shared, arguments)
        except BaseException:
            traceback.print_exc()
            return 1
