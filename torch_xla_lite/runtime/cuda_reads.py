"""Waits for and downloads a GPU's arrays through CUDA's driver, on the calling thread.

JAX hears that a program has ended from a chain of sleeping threads, and downloads through another.
In a virtual machine that takes a millisecond, which is as long as many a forward pass.
"""

import ctypes
import functools
import sys
from typing import Any

import jax
import numpy as np
from jax.dlpack import is_supported_dtype

from ..compiler import backend

_NON_BLOCKING = 1


class Reader:
    """A stream of our own, which DLPack's protocol orders behind the work that makes an array."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        self._driver = driver
        self._context, self._stream, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)

    def wait(self, array: Any) -> None:
        """Spins until the array has its value. Raises if its run has failed."""
        self._call("cuCtxSetCurrent", self._context)
        # An array that found no memory is ready from the start, and DLPack would crash on it.
        if array.is_ready():
            array.block_until_ready()
        else:
            array.__dlpack__(stream=self._stream.value)
            self._call("cuStreamSynchronize", self._stream)

    def copy(self, target: np.ndarray, array: jax.Array) -> None:
        assert target.flags.c_contiguous and target.shape == array.shape
        self.wait(array)
        addresses = map(ctypes.c_void_p, (target.ctypes.data, array.unsafe_buffer_pointer()))
        self._call("cuMemcpyDtoHAsync_v2", *addresses, ctypes.c_size_t(target.nbytes), self._stream)
        self._call("cuStreamSynchronize", self._stream)

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(code, ctypes.byref(text))
            raise RuntimeError(f"CUDA's {name} failed: {(text.value or b'').decode()} ({code})")


@functools.cache
def _reader() -> Reader | None:
    device = backend.device()
    if "cuda" not in device.client.platform_version:
        return None
    try:
        return Reader(ctypes.CDLL("libcuda.so.1"), device.local_hardware_id)
    except (OSError, RuntimeError):
        return None  # Say, a full GPU has no room for a stream. JAX's way is only slower.


def is_available() -> bool:
    return _reader() is not None


def reader_of(array: Any) -> Reader | None:
    """None unless the array's bytes are all on our GPU, in NumPy's order."""
    # JAX's DLPack code imports a module, which it cannot do once the interpreter is exiting.
    if sys.is_finalizing() or (reader := _reader()) is None:
        return None
    if isinstance(array, np.ndarray) or not is_supported_dtype(array.dtype):
        return None
    if array.sharding.device_set != {backend.device()}:
        return None
    rank = len(array.shape)
    return reader if rank < 2 or array.format.layout.major_to_minor == tuple(range(rank)) else None
