"""Patches to PyTorch's modules and functions for attention."""

import copy
import functools
import types
from typing import Any

import torch

from ..import_hooks import on_import
from ..torch_internals import aten

_DEVICE = "xla_lite"


def _would_nest(encoder: Any, src: Any, mask: Any, padding: Any) -> bool:
    """PyTorch's conditions, but for the one that reads the mask."""
    if src.device.type != _DEVICE or padding is None or mask is not None or src.dim() != 3:
        return False
    first = encoder.layers[0]
    tensors = (src, *first.parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (first.training or torch.is_autocast_enabled())
        and not (getattr(encoder, "mask_check", True) and torch.compiler.is_compiling())
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


def _encode_padded(forward: Any, encoder: Any, src: Any, padding: Any, is_causal: Any) -> Any:
    """What the nested path gives: zeros for the padding, if all of it trails."""
    is_padding = padding != 0
    lengths = (~is_padding).sum(1, keepdim=True)
    trailing = torch.arange(src.shape[1], device=src.device) >= lengths
    if not getattr(encoder, "mask_check", True):
        padding = is_padding = trailing
    layers_only = copy.copy(encoder)
    vars(layers_only).update(use_nested_tensor=False, norm=None)
    output = forward(layers_only, src, None, padding, is_causal)
    if not torch.overrides.has_torch_function((src, *encoder.layers[0].parameters())):
        output = output.masked_fill((trailing & (trailing == is_padding).all())[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _encode_without_nested_tensors() -> None:
    """In evaluation `TransformerEncoder` reads its padding mask, and makes a nested tensor, whose
    sizes would be new in every batch."""
    original: Any = torch.nn.TransformerEncoder.forward
    would_nest, encode_padded = _would_nest, _encode_padded

    def forward(
        self: Any,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: Any = None,
    ) -> Any:
        if would_nest(self, src, mask, src_key_padding_mask):
            return encode_padded(original, self, src, src_key_padding_mask, is_causal)
        return original(self, src, mask, src_key_padding_mask, is_causal)

    # TorchScript reads the original's source, and looks its names up in the wrapper's globals.
    moved = types.FunctionType(
        forward.__code__, original.__globals__, None, forward.__defaults__, forward.__closure__
    )
    torch.nn.TransformerEncoder.forward = functools.wraps(original)(moved)  # type: ignore[method-assign]


def _accept_the_device_in_flex_attention(module: Any) -> None:
    """It refuses a device that is not on its list, though its unfused form needs only plain ops."""
    validate, op = module._validate_device, module.flex_attention_hop

    def validate_device(query: Any, key: Any, value: Any) -> None:
        if query.device.type != _DEVICE:
            validate(query, key, value)

    def autocast(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        dtype = torch.get_autocast_dtype(_DEVICE)
        cast = [x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)]
        with torch.autocast(_DEVICE, enabled=False):
            return op(*cast, *rest)

    module._validate_device = validate_device
    key: Any = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    op.py_impl(key)(autocast)
    torch.ops.higher_order.flex_attention_backward.fallthrough(key)


def _trace_the_gradient_of_fused_attention() -> None:
    """torch 2.11 has no fake kernel for it, and so fails to trace it with symbolic sizes."""
    name = "_scaled_dot_product_fused_attention_overrideable_backward"

    def fake(grad: Any, query: Any, key: Any, value: Any, bias: Any, *_: Any, **__: Any) -> Any:
        return tuple(x if x is None else torch.empty_like(x) for x in (query, key, value, bias))

    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
        aten.impl(name, fake, "Meta")


def apply() -> None:
    _trace_the_gradient_of_fused_attention()
    _encode_without_nested_tensors()
    on_import("torch.nn.attention.flex_attention", _accept_the_device_in_flex_attention)
