"""Pointwise arithmetic on two or more operands."""

import math
from collections.abc import Callable
from typing import cast as assume

from . import full_range
from .context import check, current
from .exactness import fence, lowering, unfenced
from .lazy import Array, function_of, jnp, lax
from .promotion import (
    Operand,
    cast,
    elementwise,
    equals,
    is_complex,
    is_exact,
    operands,
    rounded,
    to_compute,
)


def scaled(x: Array, factor: Operand) -> Array:
    return x if equals(factor, 1) else x * cast(factor, x.dtype)


def _rounded_operands(*xs: Operand) -> list[Array]:
    """`operands` for the CPU kernels that round even a scalar to a narrow float."""
    dtype = current().out.dtype
    return [to_compute(x, dtype) if jnp.ndim(x) else rounded(x, dtype) for x in xs]


def _sum(combine: Callable[..., Array], self: Operand, other: Operand, alpha: Operand) -> Array:
    dtype = current().out.dtype
    x, y = _rounded_operands(self, other)
    total = combine(x, y if equals(alpha, 1) else y * rounded(alpha, dtype))
    # In a capture numbers are constants, and XLA would add two of those first.
    return fence(total) if 0 in (x.ndim, y.ndim) and dtype.itemsize >= 4 else total


@lowering("add.Tensor", dynamic=("alpha",))
@lowering("add.Scalar", dynamic=("other", "alpha"))
@unfenced
def add(self: Operand, other: Operand, alpha: Operand = 1) -> Array:
    return _sum(jnp.add, self, other, alpha)


@lowering("sub.Tensor", dynamic=("alpha",))
@lowering("sub.Scalar", dynamic=("other", "alpha"))
@unfenced
def sub(self: Operand, other: Operand, alpha: Operand = 1) -> Array:
    return _sum(jnp.subtract, self, other, alpha)


@lowering("rsub.Tensor", dynamic=("alpha",))
@lowering("rsub.Scalar", dynamic=("other", "alpha"))
@unfenced
def rsub(self: Operand, other: Operand, alpha: Operand = 1) -> Array:
    return sub(other, self, alpha)


@lowering("_add_relu.Tensor", dynamic=("alpha",))
@lowering("_add_relu.Scalar", dynamic=("other", "alpha"))
def add_relu(self: Array, other: Operand, alpha: Operand = 1) -> Array:
    return jnp.maximum(add(self, other, alpha), 0)


@elementwise("mul.Tensor")
@elementwise("mul.Scalar", dynamic=("other",))
def mul(self: Array, other: Array) -> Array:
    return _product(self * other)


def _product(x: Array) -> Array:
    dtype = current().out.dtype
    return fence(cast(x, dtype)) if dtype.itemsize == 2 else x


@elementwise("div.Tensor")
@elementwise("div.Scalar", dynamic=("other",))
def div(x: Array, y: Array) -> Array:
    if is_complex(x) or current().out.dtype.itemsize < 4:  # A narrow result rounds errors away.
        return x / y
    return quotient(x, y)


def quotient(x: Array, y: Array) -> Array:
    """XLA multiplies by the inverse of a broadcast divisor, and on a GPU by that of any divisor,
    which makes 41 / 41 less than 1."""
    if current().platform == "cuda" and x.dtype == jnp.float32:
        # In float64 that product rounds to the right quotient.
        return cast(cast(x, jnp.float64) * (1 / cast(y, jnp.float64)), x.dtype)
    return x / jnp.where(jnp.isnan(x), x, y)  # No longer a broadcast, and the same quotient.


def _check_divisor(divisor: Array) -> None:
    if is_exact(divisor) and current().out.size:
        check(divisor != 0, RuntimeError, "ZeroDivisionError: integer division or modulo by zero")


@lowering("floor_divide", precondition="divisor")
@lowering("floor_divide.Scalar", dynamic=("other",), precondition="divisor")
def floor_divide(self: Operand, other: Operand) -> Array:
    x, y = operands(self, other)
    _check_divisor(y)
    if is_exact(x):
        return jnp.floor_divide(x, y)
    # Python's rule: the quotient agrees with the remainder, so 1 // 0.1 is 9.
    rest = jnp.fmod(x, y)
    whole = jnp.round((x - rest) / y) - ((rest != 0) & ((y < 0) != (rest < 0)))
    return jnp.where(y == 0, x / y, jnp.where(whole == 0, jnp.copysign(whole, x / y), whole))


@lowering("div.Tensor_mode", precondition="divisor")
@lowering("div.Scalar_mode", dynamic=("other",), precondition="divisor")
def div_mode(self: Operand, other: Operand, *, rounding_mode: str | None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(self, other)
    x, y = operands(self, other)
    if rounding_mode is None:
        return div(x, y)
    _check_divisor(y)
    if is_exact(x):
        return lax.div(*jnp.broadcast_arrays(x, y))
    return jnp.trunc(quotient(x, y) if y.size == 1 else rounded(div(x, y), current().out.dtype))


@lowering("remainder.Tensor", precondition="divisor")
@lowering("remainder.Scalar", dynamic=("other",), precondition="divisor")
@lowering("remainder.Scalar_Tensor", dynamic=("self",), precondition="divisor")
def remainder(self: Operand, other: Operand) -> Array:
    x, y = _rounded_operands(self, other)
    _check_divisor(y)
    return jnp.remainder(x, y)


@lowering("fmod.Tensor", precondition="divisor")
@lowering("fmod.Scalar", dynamic=("other",), precondition="divisor")
def fmod(self: Operand, other: Operand) -> Array:
    x, y = _rounded_operands(self, other)
    _check_divisor(y)
    return jnp.fmod(x, y)


def _integer_power(base: Array, exponent: Array) -> Array:
    """Squares and multiplies, wrapping on overflow. `jnp.power` reads only six exponent bits."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    ones = jnp.ones(jnp.broadcast_shapes(base.shape, exponent.shape), base.dtype)
    bits = jnp.where(exponent < 0, exponent & 1, exponent)
    result, _, _ = lax.while_loop(lambda state: jnp.any(state[2] > 0), step, (ones, base, bits))
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@lowering("pow.Tensor_Tensor")
@lowering("pow.Scalar", dynamic=("self",))
def power(self: Operand, exponent: Operand) -> Array:
    x, y = _rounded_operands(self, exponent)
    if is_exact(x):
        return _integer_power(x, y)
    if is_complex(x):
        return jnp.where(y == 0, 1, jnp.where((x == 0) & (y.real > 0), 0, jnp.power(x, y)))
    return jnp.power(x, y)


_WHOLE_EXPONENTS = (0, 1, 2, 3, -1, -2)


@lowering("pow.Tensor_Scalar", dynamic=("exponent",), constants=(*_WHOLE_EXPONENTS, 0.5, -0.5))
def power_of_number(self: Array, exponent: Operand) -> Array:
    (x,) = operands(self)
    if equals(exponent, 0):
        return jnp.ones_like(x)
    if equals(exponent, 1):
        return x
    if any(equals(exponent, whole) for whole in _WHOLE_EXPONENTS):
        return _product(lax.integer_pow(x, int(assume(complex, exponent).real)))
    if equals(exponent, 0.5):
        return lax.sqrt(x)
    return full_range.rsqrt(x) if equals(exponent, -0.5) else power(self, exponent)


@lowering("addcmul", dynamic=("value",))
@unfenced
def addcmul(self: Array, tensor1: Array, tensor2: Array, *, value: Operand = 1) -> Array:
    x, a, b = operands(self, tensor1, tensor2)
    return x + scaled(a, value) * b


@lowering("addcdiv", dynamic=("value",))
@unfenced
def addcdiv(self: Array, tensor1: Array, tensor2: Array, *, value: Operand = 1) -> Array:
    x, a, b = operands(self, tensor1, tensor2)
    return x + scaled(a, value) / b


@elementwise("lerp.Tensor")
@elementwise("lerp.Scalar", dynamic=("weight",))
@unfenced
def lerp(self: Array, end: Array, weight: Array) -> Array:
    """Steps from the nearer end, so that weights 0 and 1 are exact."""
    near = jnp.abs(weight) < 0.5
    return jnp.where(near, self, end) + jnp.where(near, weight, weight - 1) * (end - self)


@elementwise("copysign.Tensor")
@elementwise("copysign.Scalar", dynamic=("other",))
@unfenced
def copysign(self: Array, other: Array) -> Array:
    return jnp.copysign(self, other)


@lowering("nextafter")
@unfenced
def nextafter(self: Array, other: Array) -> Array:
    dtype = current().out.dtype
    return jnp.nextafter(cast(self, dtype), cast(other, dtype))


@lowering("ldexp.Tensor")
def ldexp(self: Array, other: Array) -> Array:
    x, exponent = operands(self, other)
    if is_exact(other) and not is_complex(x):
        return jnp.ldexp(x, cast(other, jnp.int32))
    return x * jnp.power(2, exponent)


@elementwise("heaviside")
def heaviside(self: Array, values: Array) -> Array:
    return jnp.where(self == 0, values, cast(self > 0, self.dtype))


@elementwise("logaddexp2")
def logaddexp2(self: Array, other: Array) -> Array:
    rest = jnp.log1p(jnp.power(2, -jnp.abs(self - other))) / math.log(2)
    return jnp.where(jnp.isinf(self) & (self == other), self, jnp.maximum(self, other) + rest)


@elementwise("logaddexp")
def logaddexp(self: Array, other: Array) -> Array:
    if not is_complex(self):
        total = jnp.maximum(self, other) + full_range.log1p_exp(-jnp.abs(self - other))
        return jnp.where(jnp.isinf(self) & (self == other), self, total)
    # Unlike JAX, PyTorch keeps the larger operand's phase unwrapped.
    rising = self.real < other.real
    low, high = jnp.where(rising, self, other), jnp.where(rising, other, self)
    return jnp.where(low.real == -jnp.inf, high, high + full_range.log1p_exp(low - high))


elementwise("atan2")(function_of(jnp, "arctan2"))
elementwise("hypot")(function_of(jnp, "hypot"))


@elementwise("gcd")
def gcd(self: Array, other: Array) -> Array:
    """Unsigned, because `jnp.gcd` never ends on the most negative integer."""
    unsigned = f"uint{8 * self.dtype.itemsize}"
    return jnp.gcd(jnp.abs(self).astype(unsigned), jnp.abs(other).astype(unsigned)).astype(
        self.dtype
    )


@elementwise("lcm")
def lcm(self: Array, other: Array) -> Array:
    divisor = gcd(self, other)
    if self.dtype.itemsize < 4:  # The CPU multiplies these as int32, and wraps afterwards.
        self, other, divisor = (cast(x, jnp.int32) for x in (self, other, divisor))
    return jnp.where(divisor == 0, 0, jnp.abs(self // divisor * other))
