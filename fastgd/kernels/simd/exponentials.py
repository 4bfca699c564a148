"""The exponential and the logarithm of tile rows."""

import functools
import math
from collections.abc import Iterable

import numpy as np
from llvmlite import ir

from fastgd.kernels.compiler.emitter import INT32, Emitter, Value
from fastgd.kernels.simd.lanes import register_elementwise

_LN2_HIGH = 0.693145751953125  # its product with an exponent is exact
_LN2_LOW = 1.4286068203094173e-06


@register_elementwise
def compute_exp(emitter: Emitter, x: Value) -> Value:
    """Return e ** x for x <= 0, within 2 ULP. Subnormal results are flushed to zero."""
    builder = emitter.builder
    float_type = x.type
    info = _get_float_info(x)

    # x = n ln 2 + r. Adding `rounder` rounds n and leaves it in the low bits, with the exponent bias added.
    rounder = float_type(1.5 * 2.0**info.nmant + info.maxexp - 1)
    biased_exponent = emitter.multiply_add(x, float_type(math.log2(math.e)), rounder)
    n = builder.fsub(biased_exponent, rounder)
    r = emitter.multiply_add(n, float_type(-_LN2_LOW), emitter.multiply_add(n, float_type(-_LN2_HIGH), x))

    # Separate sums for odd and even powers halve the dependency chain.
    square = builder.fmul(r, r)
    coefficients = _compute_exp_coefficients(6 if info.bits == 32 else 11)
    even_terms = _evaluate_polynomial(emitter, reversed(coefficients[0::2]), square)
    odd_terms = _evaluate_polynomial(emitter, reversed(coefficients[1::2]), square)
    series = emitter.multiply_add(odd_terms, r, even_terms)

    integer_type = ir.VectorType(ir.IntType(info.bits), float_type.count)
    exponent_bits = builder.shl(builder.bitcast(biased_exponent, integer_type), integer_type(info.nmant))
    is_normal = builder.fcmp_ordered(">", x, float_type(float(math.ceil(math.log(info.smallest_normal)))))
    return builder.select(is_normal, builder.fmul(series, builder.bitcast(exponent_bits, float_type)), float_type(0.0))


def _compute_exp_coefficients(degree: int) -> list[float]:
    """Return the ascending coefficients of a polynomial of `degree` that approximates e ** r for |r| <= ln(2) / 2.

    Chebyshev economization saves one or two Taylor terms.
    """
    taylor = np.polynomial.Polynomial([1 / math.factorial(power) for power in range(2, 20)])
    truncated = taylor.convert(domain=[-0.35, 0.35], kind=np.polynomial.Chebyshev).cutdeg(degree - 2)
    return [1.0, 1.0, *map(float, truncated.convert(kind=np.polynomial.Polynomial).coef)]


@register_elementwise
def compute_log1p(emitter: Emitter, x: Value) -> Value:
    """Return log(1 + x) for x >= 0, within a few ULP."""
    builder = emitter.builder
    float_type = x.type
    info = _get_float_info(x)
    integer_type = ir.VectorType(ir.IntType(info.bits), float_type.count)

    # 1 + x = 2^n m, with sqrt(1/2) <= m < sqrt(2).
    bits = builder.bitcast(builder.fadd(x, float_type(1.0)), integer_type)
    sqrt_half_bits = int(info.dtype.type(0.5**0.5).view(f"i{info.bits // 8}"))
    n = builder.ashr(builder.sub(bits, integer_type(sqrt_half_bits)), integer_type(info.nmant))
    m = builder.bitcast(builder.sub(bits, builder.shl(n, integer_type(info.nmant))), float_type)

    # log m = 2 atanh s. For n = 0, x is more precise than m - 1.
    m_minus_one = builder.select(builder.icmp_signed("==", n, integer_type(0)), x, builder.fsub(m, float_type(1.0)))
    s = builder.fdiv(m_minus_one, builder.fadd(m_minus_one, float_type(2.0)))
    coefficients = (2 / power for power in range(9 if info.bits == 32 else 21, 0, -2))
    series = _evaluate_polynomial(emitter, coefficients, builder.fmul(s, s))
    exponent = n if info.bits == 32 else builder.trunc(n, ir.VectorType(INT32, float_type.count))
    result = emitter.multiply_add(
        builder.sitofp(exponent, float_type), float_type(math.log(2)), builder.fmul(series, s)
    )
    return builder.select(builder.fcmp_ordered("<", x, float_type(math.inf)), result, x)


def _get_float_info(vector: Value) -> np.finfo:
    return np.finfo(np.float32 if isinstance(vector.type.element, ir.FloatType) else np.float64)


def _evaluate_polynomial(emitter: Emitter, coefficients: Iterable[float], x: Value) -> Value:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` start at the highest power."""
    return functools.reduce(lambda total, constant: emitter.multiply_add(total, x, constant), map(x.type, coefficients))
