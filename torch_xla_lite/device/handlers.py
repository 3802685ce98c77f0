"""The procedures that the planner can send any op to, besides the fallback."""

import functools
import warnings
from typing import Any

import torch

from ..planner import tables
from ..planner.call import leaves, map_leaves
from ..planner.procedures import Handler, call_by_schema
from ..planner.variants import OVERLAP, functional_arguments, keeps_shape
from ..support.torch_internals import OpOverload, find_op, schema_of
from .transfers import DEVICE, on_device


def move_to_device(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """Calls the op again with its CPU tensors uploaded."""

    def move(value: Any) -> Any:
        return value.to(DEVICE) if isinstance(value, torch.Tensor) else value

    return call_by_schema(op, op, {name: map_leaves(move, x) for name, x in arguments.items()})


@functools.cache
def variant_of(functional: Handler) -> Handler:
    """The in-place or `out=` form of a procedure."""

    def variant_handler(op: OpOverload, arguments: dict[str, Any]) -> Any:
        variant = tables.current().variants[op.name()]
        targets = [arguments[name] for name in variant.targets if name]
        inputs = functional_arguments(variant, arguments)
        if "dtype" in inputs and "dtype" not in arguments:  # A factory takes it from `out`.
            inputs["dtype"] = targets[0].dtype
        if variant.resizes:
            _refuse_overlap(targets, list(leaves(list(inputs.values()))))
        results = functional(find_op(variant.functional), inputs)
        for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
            if keeps_shape(op.name(), target.shape, result.shape):
                result = result.view(target.shape)
            if variant.resizes:
                _resize(op, target, result)
            target.copy_(result)
        return tuple(targets) if len(schema_of(op).returns) > 1 else targets[0]

    return variant_handler


def _refuse_overlap(outs: list[torch.Tensor], inputs: list[Any]) -> None:
    """As the CPU does, for tensors without gaps."""

    def spans(values: list[Any]) -> list[tuple[int, int]]:
        tensors = (x for x in values if on_device(x) and x.numel() and x.is_contiguous())
        return [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    if any(a < d and c < b for a, b in spans(outs) for c, d in spans(inputs)):
        raise RuntimeError(OVERLAP)


def _resize(op: OpOverload, out: torch.Tensor, result: torch.Tensor) -> None:
    if out.dtype != result.dtype or out.device != result.device:
        raise RuntimeError(
            f"{op.name()}: expected out to be a {result.dtype} tensor on {result.device}, but got "
            f"{out.dtype} on {out.device}."
        )
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(
                "An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape "
                f"{list(result.shape)}. Resize it to zero elements first.",
                stacklevel=2,
            )
        out.resize_(result.shape)
