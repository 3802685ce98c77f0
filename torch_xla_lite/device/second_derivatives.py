"""Lets the gradient of fused attention be differentiated, by computing it unfused when asked to."""

import math
from typing import Any

import torch
from torch import Tensor

from ..planner.procedures import arguments_by_name, call_by_schema
from ..support import torch_internals

_BACKWARD = "_scaled_dot_product_fused_attention_overrideable_backward"


def _kept_by_dropout(arguments: dict[str, Any]) -> Tensor:
    """With equal weights and a one-hot gradient per query, the values' gradient is the mask."""
    query, key = arguments["query"], arguments["key"]
    (*heads, queries, _), keys = query.shape, key.shape[2]

    def zeros(*shape: int) -> Tensor:
        return query.new_zeros(*heads, *shape)

    probe = {
        "grad_out": zeros(queries, queries)
        + torch.eye(queries, dtype=query.dtype, device=query.device),
        "query": zeros(queries, 1),
        "key": zeros(keys, 1),
        "value": zeros(keys, queries),
        "out": zeros(queries, queries),
        "logsumexp": torch.full_like(arguments["logsumexp"], math.log(keys)),
        "attn_bias": None,
        "grad_input_mask": [False, False, True, False],
        "is_causal": False,
    }
    op = torch_internals.find_op(f"aten::{_BACKWARD}")
    with torch.no_grad():
        return call_by_schema(op, op, arguments | probe)[2].mT != 0


def _unfused(query: Tensor, key: Tensor, value: Tensor, bias: Any, arguments: Any) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    shared = query.shape[1] // key.shape[1]
    key, value = (x.to(wide).repeat_interleave(shared, 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if arguments["scale"] is None else arguments["scale"]
    scores = query.to(wide) @ key.mT * scale
    if bias is not None:
        scores = scores + (torch.where(bias, 0, -math.inf) if bias.dtype == torch.bool else bias)
    if arguments["is_causal"]:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if (p := arguments["dropout_p"]) > 0:
        weights = weights * _kept_by_dropout(arguments) * (1 / (1 - p) if p < 1 else 0)
    return (weights @ value).to(query.dtype)


@torch_internals.hidden_from_dynamo
def _attention_backward(keys: Any, *args: Any, **kwargs: Any) -> Any:
    op = torch_internals.find_op(f"aten::{_BACKWARD}")
    if not torch.is_grad_enabled():
        return torch_internals.redispatch_below_autograd(op, keys, *args, **kwargs)
    grad, *inputs = args[:5]
    # Each is a tensor of its own, since self-attention passes one three times.
    given = [
        x.view_as(x).requires_grad_() for x in inputs if x is not None and x.is_floating_point()
    ]
    inputs[: len(given)] = given
    with torch.autocast(grad.device.type, enabled=False):
        out = _unfused(*inputs, arguments_by_name(op, args, kwargs))  # type: ignore[call-arg]
    gradients = torch.autograd.grad(out, given, grad, create_graph=True)
    return *gradients[:3], gradients[3] if len(given) == 4 and args[5][3] else None


def register() -> None:
    torch_internals.aten.impl(
        _BACKWARD, _attention_backward, "AutogradPrivateUse1", with_keyset=True
    )
