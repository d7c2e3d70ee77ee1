"""Runs one kernel on the first GPU, with no framework, for `opsmith doctor`."""

import ctypes
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsmith.backends.cuda import nvrtc
from opsmith.backends.cuda.devices import Gpu, architecture
from opsmith.errors import OpsmithError, error_like
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.operators.engine import on_gpu
from opsmith.operators.operator import engine_of
from opsmith.operators.ufuncs.ufunc import ufunc


class _Vector(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    ndim: int = 1


class _Driver(Gpu):
    """Its memory lasts until `cleanup` closes."""

    def __init__(self, library: ctypes.CDLL, cleanup: ExitStack) -> None:
        self._library, self._cleanup = library, cleanup

    def call(self, name: str, *args: Any) -> None:
        if status := self._library[name](*args):
            raise error_like(RuntimeError, f"{name} failed with CUDA error {status}")

    def ask(self, name: str, kind: Any, *args: Any) -> Any:
        self.call(name, ctypes.byref(answer := kind()), *args)
        return answer

    def device_of(self, thing: Any) -> int | None:
        return 0 if isinstance(thing, _Vector) else None

    def placement(self, array: _Vector) -> tuple[int, tuple[int, ...]]:
        return array.address, (array.dtype.itemsize,)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> _Vector:
        address = self.ask("cuMemAlloc_v2", ctypes.c_uint64, ctypes.c_size_t(shape[0] * dtype.size))
        self._cleanup.callback(self._library.cuMemFree_v2, address)
        return _Vector(address.value, shape, dtype.numpy)

    def upload(self, array: NDArray[Any], device: int) -> _Vector:
        vector = self.empty(array.shape, as_dtype(array.dtype), device)
        size = ctypes.c_size_t(array.nbytes)
        self.call("cuMemcpyHtoD_v2", ctypes.c_uint64(vector.address), array.ctypes, size)
        return vector

    def download(self, vector: _Vector) -> NDArray[Any]:
        array = np.empty(vector.shape, vector.dtype)
        size = ctypes.c_size_t(array.nbytes)
        self.call("cuMemcpyDtoH_v2", array.ctypes, ctypes.c_uint64(vector.address), size)
        return array

    def stream(self, device: int) -> int:
        return 0


def report() -> tuple[str, bool]:
    """What was found, and whether all that is installed works."""
    if (version := nvrtc.driver_version()) is None:
        return "no CUDA driver", True
    facts, x = [], np.linspace(-1, 1, 19)
    with ExitStack() as cleanup:
        driver = _Driver(ctypes.CDLL("libcuda.so.1"), cleanup)
        try:
            facts.append(f"driver for CUDA {version // 1000}.{version % 1000 // 10}")
            facts.append(f"sm_{architecture(0)}")
            facts.append("NVRTC {}.{}".format(*nvrtc.version()))
            device = driver.ask("cuDeviceGet", ctypes.c_int, 0)
            driver.call(
                "cuCtxPushCurrent_v2",
                driver.ask("cuDevicePrimaryCtxRetain", ctypes.c_void_p, device),
            )
            cleanup.callback(driver.ask, "cuCtxPopCurrent_v2", ctypes.c_void_p)
            engine = engine_of(ufunc(lambda x: np.exp(x)))
            result = on_gpu.run(engine, driver, [driver.upload(x, 0)], {}, {})
            works = bool(np.allclose(driver.download(result), np.exp(x)))
        except OpsmithError as error:
            # Without a device or NVRTC, nothing is broken: CUDA is an extra.
            return ", ".join([*facts, str(error)]), len(facts) < 3
    return ", ".join([*facts, f"test kernel {'ok' if works else 'wrong'}"]), works
