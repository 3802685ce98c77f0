"""What keeps XLA from changing an op's result because of the ops around it.

docs/numerics.md states the contract. Each measure that could slow a program has a constant here,
to turn it off for a benchmark. This file's text is part of every executable's key.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import registry
from .context import current
from .lazy import Array, jax, jit, jnp, lax
from .registry import Function

FENCE_RESULTS = True  # Of 32 and 64 bits.
FENCE_NARROW_PRODUCTS = True  # LLVM turns these back into 16-bit ones, and then contracts them.
MULTIPLY_BY_MASKS = True  # XLA would make a selection of that, which removes NaN.
REFINE_MEANS = True  # In layer and group norm.
MEND_TANH = True  # XLA's reaches 1 too soon.
WIDEN_SCANS = True  # The CPU keeps float32's running sums and products in float64.


@jit(static_argnums=0)
def _hidden_zero(dtype: np.dtype) -> Array:
    """-0.0, which changes no sum. A kernel would see a scalar constant, but loads a vector's."""
    pair = lax.optimization_barrier(np.array([-0.0, -7], dtype))
    return lax.index_in_dim(pair, 0, keepdims=False)


def fence(x: Array) -> Array:
    """`x`, such that neither XLA nor LLVM sees which op made it. Unlike a barrier, it fuses.

    They would contract a product with the next sum, cancel `log(exp(x))`, and reassociate.
    """
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(fence(lax.real(x)), fence(lax.imag(x)))
    is_on = FENCE_RESULTS if x.dtype.itemsize >= 4 else FENCE_NARROW_PRODUCTS
    if not (is_on and jnp.issubdtype(x.dtype, jnp.floating)):
        return x
    if current().platform == "cpu":  # There XLA stores a costly result that is read twice.
        return lax.add(x, _hidden_zero(x.dtype))
    return lax.select(lax.ne(x, x), lax.full_like(x, jnp.nan), x)


def computed_once(x: Array) -> Array:
    """`x`, such that a CPU stores it if several kernels read it.

    There XLA copies cheap ops into each kernel that needs them. With rows of up to 32 elements
    nothing ends the chain of norms and residual sums, so each layer would compute all earlier ones.
    A quotient is not cheap, if its divisor is no broadcast: see `CpuInstructionFusion`.
    """
    if current().platform != "cpu":
        return x
    return x / jnp.where(jnp.isnan(x), x, 1)


_UNFENCED: set[Callable[..., Any]] = set()


def unfenced(function: Function) -> Function:
    """For a function that ends in a sum or only chooses, which no rewrite reaches into."""
    _UNFENCED.add(function)
    return function


def lowering(*ops: str, **facts: Any) -> Callable[[Function], Function]:
    """The registry's `lowering`, for the families that compute: it fences their results."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def fenced(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            # The rounding to a narrow dtype is a fence already.
            if all(out is None or out.dtype.itemsize < 4 for out in current().outputs[:1]):
                return results
            return jax.tree.map(lambda x: fence(x) if isinstance(x, Array) else x, results)

        is_plain = getattr(function, "__wrapped__", None) in _UNFENCED or function in _UNFENCED
        registry.lowering(*ops, **facts)(function if is_plain else fenced)
        return function

    return register
