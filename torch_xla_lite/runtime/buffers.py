"""The device buffers, by the ids that the core's cells hold, and their copies on the host."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Sharding

from ..compiler import backend
from ..counters import totals
from ..ir.layout import NUMPY_DTYPES, TORCH_DTYPES, Layout
from . import cuda_reads
from .failures import Failure

# A JAX array of the held layout's shape, a Failure, or a loaded storage's bytes as a CPU tensor.
table: dict[int, Any] = {}
# The ids of the last two kinds, so that the usual launch need not look at each input.
irregular: set[int] = set()
# Buffers that something else can see, which must not be donated.
shared: set[int] = set()
# Buffers that hold what their tensor held before, because its update did not take place.
not_updated: set[int] = set()
# Arrays whose memory was donated, for the user's thread to drop. Dropping an array releases the
# GIL, and hundreds of handovers between the worker and that thread cost a quarter of a small step.
husks: list[list[jax.Array]] = []

_ids = itertools.count(-1, -1)  # The core counts upwards, for the outputs of programs.
_SMALL_BYTES = 1 << 16
_SAME_SIZE = {1: torch.uint8, 2: torch.int16}


def add(value: Any, is_shared: bool = False) -> int:
    buffer = next(_ids)
    put(buffer, value, is_shared)
    return buffer


def put(buffer: int, value: Any, is_shared: bool = False) -> None:
    if isinstance(value, Failure | torch.Tensor):
        irregular.add(buffer)
    if is_shared:
        shared.add(buffer)
    table[buffer] = value


def drop(buffers: Iterable[int]) -> None:
    for buffer in buffers:
        table.pop(buffer, None)
    for marked in (irregular, shared, not_updated):
        if marked:
            marked.difference_update(buffers)


def typed(buffer: int, held: Layout) -> Any:
    """The buffer's value. Raw bytes go to the device now that their type is known."""
    value = table[buffer]
    if isinstance(value, torch.Tensor):
        elements = value.view(held.dtype).as_strided(held.shape, held.strides)
        value = table[buffer] = to_device(as_numpy(elements.contiguous()))
        irregular.discard(buffer)
    return value


def shardings(buffers: Iterable[int]) -> tuple[Sharding | None, ...]:
    """None for what is not on the device."""
    return tuple([getattr(table.get(buffer), "sharding", None) for buffer in buffers])


def to_device(array: np.ndarray, sharding: Sharding | None = None) -> jax.Array:
    """JAX may keep or alias `array`, so nothing else may write it afterwards."""
    totals.uploads += 1
    totals.uploaded_bytes += array.nbytes
    try:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            result: jax.Array = jax.device_put(array, sharding or backend.device())
    except Exception as error:
        if backend.is_out_of_memory(error):
            raise torch.OutOfMemoryError(
                f"xla_lite is out of memory for an upload of {array.nbytes:,} bytes. Free some "
                "tensors, or use a smaller batch."
            ) from error
        raise
    return result


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor, also for the dtypes that `Tensor.numpy` does not know."""
    carrier = _SAME_SIZE.get(tensor.itemsize, tensor.dtype)
    return tensor.detach().view(carrier).numpy().view(NUMPY_DTYPES[tensor.dtype])


def start_download(array: Any) -> None:
    """Queues the copy of a small array behind the program that computes it, which saves a wait."""
    if cuda_reads.is_available() or not isinstance(array, jax.Array) or array.is_deleted():
        return
    if array.nbytes <= _SMALL_BYTES:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its launch reports the failure.
            array.copy_to_host_async()


def wait_for(array: jax.Array, is_urgent: bool) -> None:
    """Unless it is urgent, the thread sleeps, and wakes a little late."""
    if is_urgent and (reader := cuda_reads.reader_of(array)):
        reader.wait(array)
    else:
        array.block_until_ready()


def on_host(array: jax.Array) -> np.ndarray:
    """The array's value, once it has one. It must not be written."""
    if reader := cuda_reads.reader_of(array):
        reader.copy(value := np.empty(array.shape, array.dtype), array)
        return value
    if array.nbytes > _SMALL_BYTES and array.is_fully_addressable:
        # An array keeps its host copy for as long as it lives, so a short-lived twin is read.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def as_number(array: jax.Array) -> Any:
    """Downloads an array of one element."""
    totals.downloads += 1
    totals.downloaded_bytes += array.dtype.itemsize
    return on_host(array).item()


def copy_into(tensor: torch.Tensor, array: jax.Array) -> None:
    """Downloads into a CPU tensor of the array's shape and dtype."""
    assert TORCH_DTYPES[array.dtype] == tensor.dtype
    totals.downloads += 1
    totals.downloaded_bytes += tensor.nbytes
    if tensor.is_contiguous() and (reader := cuda_reads.reader_of(array)):
        reader.copy(as_numpy(tensor), array)
    else:
        np.copyto(as_numpy(tensor), on_host(array))
