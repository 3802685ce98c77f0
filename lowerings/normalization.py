"""Layer, batch, group and weight normalization. Statistics are always kept in float32 or wider."""

import math
from collections.abc import Sequence
from typing import Any

from . import exactness, full_range
from .context import current
from .exactness import computed_once, fence, lowering
from .lazy import Array, jnp, lax
from .promotion import cast, opmath, widen

Axes = tuple[int, ...]
Grads = tuple[Array, Array, Array]

# Batch statistics are taken around the mean of one part in this many of the batch.
_PILOT_SHARE = 16

# The usual values stay constants, so that a step that has no other numbers need not upload any.
_USUAL = (1e-3, 1e-5, 1e-6, 1e-12)
_EPS: dict[str, Any] = {"dynamic": ("eps",), "constants": _USUAL}
_MOMENTUM_AND_EPS: dict[str, Any] = {"dynamic": ("momentum", "eps"), "constants": (0.1, *_USUAL)}


def _mean(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _moments_around(pilot: Array, x: Array, axes: Axes) -> tuple[Array, Array]:
    """The mean and the variance, in one pass. Little cancels if the pilot is near the mean."""
    centred = x - pilot
    offset = _mean(centred, axes)
    variance = jnp.maximum(_mean(lax.square(centred), axes) - lax.square(offset), 0)
    return pilot + offset, variance


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    """A sum of equal values rounds, and a tiny epsilon would magnify what that leaves of them."""
    mean = _mean(x, axes)
    if exactness.REFINE_MEANS:
        return _moments_around(fence(mean), x, axes)
    return mean, _mean(lax.square(x - mean), axes)


def _batch_moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    """This pilot costs little, and lies within four deviations of the mean whatever the data."""
    pilot = _mean(x[: (x.shape[0] + _PILOT_SHARE - 1) // _PILOT_SHARE], axes)
    return _moments_around(jnp.where(jnp.isfinite(pilot), pilot, 0), x, axes)


def _affine(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    if weight is not None:
        x = x * cast(weight, x.dtype).reshape(shape)
    return x if bias is None else x + cast(bias, x.dtype).reshape(shape)


def _as_planned(*results: Array) -> tuple[Array | None, ...]:
    return tuple(
        None if out is None or out.size != x.size else x.reshape(out.shape)
        for x, out in zip(results, current().outputs, strict=True)
    )


def normalized_layer(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: Any
) -> tuple[Array, Array, Array]:
    """The result, the mean and the reciprocal of the standard deviation."""
    x = widen(x)
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    rstd = full_range.rsqrt(variance + eps)
    return computed_once(_affine((x - mean) * rstd, weight, bias, shape)), mean, rstd


@lowering("native_layer_norm", **_EPS)
def layer_norm(*arguments: Any) -> tuple[Array | None, ...]:
    return _as_planned(*normalized_layer(*arguments))


@lowering("native_layer_norm_backward")
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> Grads:
    grad, x, split = widen(grad), widen(x), x.ndim - len(shape)
    outer, inner = tuple(range(split)), tuple(range(split, x.ndim))
    mean, rstd = (
        cast(s, x.dtype).reshape(x.shape[:split] + (1,) * len(shape)) for s in (mean, rstd)
    )
    normal = (x - mean) * rstd
    scaled = _affine(grad, weight, None, shape)
    grad_input = (scaled - _mean(scaled, inner) - normal * _mean(scaled * normal, inner)) * rstd
    return computed_once(grad_input), (grad * normal).sum(outer), grad.sum(outer)


def _channel_layout(x: Array) -> tuple[Axes, tuple[int, ...]]:
    """The axes that batch statistics run over, and the shape that broadcasts one per channel."""
    return (0, *range(2, x.ndim)), (1, x.shape[1], *[1] * (x.ndim - 2))


@lowering(
    "_native_batch_norm_legit_functional",
    inference="batch_norm",
    reference_kernel="batch_norm",
    **_MOMENTUM_AND_EPS,
)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[Array | None, ...]:
    x = widen(x)
    axes, shape = _channel_layout(x)
    if training:
        mean, variance = (moment.ravel() for moment in _batch_moments(x, axes))
        count = math.prod(x.shape[axis] for axis in axes)
        unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
        running_mean, running_var = (
            None if old is None else (1 - momentum) * widen(old) + momentum * new
            for old, new in ((running_mean, mean), (running_var, unbiased))
        )
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = cast(running_mean, x.dtype), cast(running_var, x.dtype)
    rstd = full_range.rsqrt(variance + eps)
    if training and (isinstance(eps, Array) or eps == 0):
        rstd = jnp.where((variance == 0) & (eps == 0), 0, rstd)
    scale = _affine(rstd, weight, None, rstd.shape)
    y = _affine(x - mean.reshape(shape), scale, bias, shape)
    return y, mean, rstd, running_mean, running_var


@lowering("_native_batch_norm_legit.no_stats", **_MOMENTUM_AND_EPS)
def batch_norm_without_stats(
    x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: Any, eps: Any
) -> tuple[Array | None, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


@lowering("_native_batch_norm_legit_no_training", **_MOMENTUM_AND_EPS)
def batch_norm_in_evaluation(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    momentum: Any,
    eps: Any,
) -> tuple[Array | None, ...]:
    return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)[:3]


@lowering("native_batch_norm_backward", **_EPS)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    save_mean: Array | None,
    save_rstd: Array | None,
    training: bool,
    eps: Any,
    output_mask: Sequence[bool],
) -> Grads:
    grad, x = widen(grad), widen(x)
    axes, shape = _channel_layout(x)
    mean, spread = (save_mean, save_rstd) if training else (running_mean, running_var)
    assert mean is not None and spread is not None
    mean, spread = (cast(s, x.dtype).reshape(shape) for s in (mean, spread))
    rstd = spread if training else full_range.rsqrt(spread + eps)
    centred = x - mean
    grad_bias = grad.sum(axes, keepdims=True)
    grad_weight = (grad * centred).sum(axes, keepdims=True) * rstd
    if training:
        count = max(math.prod(x.shape[axis] for axis in axes), 1)
        grad = grad - grad_bias / count - centred * (grad_weight * rstd / count)
    return grad * _affine(rstd, weight, None, shape), grad_weight.ravel(), grad_bias.ravel()


def _in_groups(x: Array, groups: int) -> Array:
    """`x` as (batch, group, channel in group, everything else)."""
    return widen(x).reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


@lowering("native_group_norm", **_EPS)
def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: Any,
) -> tuple[Array | None, ...]:
    x = _in_groups(x, groups)
    mean, variance = _moments(x, (2, 3))
    rstd = full_range.rsqrt(variance + eps)
    return _as_planned(_affine((x - mean) * rstd, weight, bias, (*x.shape[1:3], 1)), mean, rstd)


@lowering("native_group_norm_backward")
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    grad, x = _in_groups(grad, groups), _in_groups(x, groups)
    mean, rstd = (cast(s, x.dtype).reshape(batch, groups, 1, 1) for s in (mean, rstd))
    normal = (x - mean) * rstd
    # One pass gives two sums per channel, and every gradient follows from those.
    total, projection = grad.sum(3, keepdims=True), (grad * normal).sum(3, keepdims=True)
    scaled, shift, tilt = (
        _affine(g, weight, None, (*x.shape[1:3], 1)) for g in (grad, total, projection)
    )
    correction = (_mean(shift, (2,)) + normal * _mean(tilt, (2,))) / max(area, 1)
    return _as_planned((scaled - correction) * rstd, projection.sum(0), total.sum(0))


def _other_axes(x: Array, dim: int) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)


@lowering("_weight_norm_interface")
def weight_norm(v: Array, g: Array, dim: int) -> tuple[Array | None, ...]:
    v = widen(v)
    norms = jnp.sqrt(lax.square(v).sum(_other_axes(v, dim), keepdims=True))
    return _as_planned(v * (cast(g, v.dtype).reshape(norms.shape) / norms), norms)


@lowering("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Array, v: Array, g: Array, norms: Array, dim: int
) -> tuple[Array | None, ...]:
    projection = (widen(grad) * widen(v)).sum(_other_axes(v, dim), keepdims=True)
    g, norms = (cast(s, opmath(v.dtype)).reshape(projection.shape) for s in (g, norms))
    grad_v = g / norms * (widen(grad) - widen(v) * (projection / lax.square(norms)))
    return _as_planned(grad_v, projection / norms)
