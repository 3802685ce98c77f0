"""JAX arrays on PyTorch's memory and the reverse. The caller has waited for whoever wrote it."""

import ctypes
from dataclasses import replace
from typing import Any

import jax
import torch
from torch.utils import dlpack

from ..compiler import backend
from ..ir.layout import TORCH_DTYPES, Layout
from ..recorder import bindings
from ..support.jax_internals import from_finished_capsule

_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def _array(capsule: Any) -> jax.Array:
    return from_finished_capsule(capsule, backend.device())


def from_address(managed_tensor: int) -> jax.Array:
    """Takes over a DLManagedTensor."""
    return _array(_new_capsule(managed_tensor, _NAME, None))


def refitted(array: jax.Array, true: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    """A new array of this shape, with zeros behind the `true` elements."""
    elements = replace(Layout.contiguous(TORCH_DTYPES[array.dtype], array.shape), shape=true)
    address = array.unsafe_buffer_pointer()
    return from_address(bindings.refit(backend.gpu_ordinal(), address, elements, shape))


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """JAX reads a layout from the strides, even from those of dimensions of size 1."""
    plain = Layout.contiguous(tensor.dtype, tuple(tensor.shape))
    return tensor.new_empty_strided(plain.shape, plain.strides).copy_(tensor)


def to_array(tensor: torch.Tensor) -> jax.Array:
    if tensor.numel() == 0:
        return jax.numpy.zeros_like(Layout.of(tensor).struct(), device=backend.device())
    return _array(dlpack.to_dlpack(tensor))


def to_tensor(array: Any) -> torch.Tensor:
    return dlpack.from_dlpack(array.__dlpack__())
