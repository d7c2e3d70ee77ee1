"""Rules for special functions. Each works in float64, and rounds once."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from opsmith.frameworks.torch.rules.table import Rule, aten, require, rule

_SHIFT = 10  # terms that are summed before an asymptotic series takes over
_TERMS = 8  # of that series, whose next is then under 1e-16


def _in_doubles(*targets: Any) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        @wraps(function)
        def rounded(*args: Any) -> Any:
            tensors = [x for x in args if isinstance(x, Tensor)]
            dtype = torch.result_type(*(args if len(tensors) == 2 else (tensors[0], 1.0)))
            dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
            return function(*(x.double() if isinstance(x, Tensor) else x for x in args)).to(dtype)

        rule(*targets, in_backend=False)(rounded)
        return function

    return add


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = (math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -sum(earlier, Fraction()) / (n + 1) if n else Fraction(1)


def _polynomial(x: Tensor, coefficients: list[float]) -> Any:
    """From the constant term up."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _from_nearest(x: Tensor) -> Tensor:
    """pi times the distance from an integer, for the reflection formulas."""
    return math.pi * (x - x.round())


@_in_doubles(aten.digamma.default)
def _digamma(x: Tensor) -> Any:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = [0, *(float(_bernoulli(2 * k) / (2 * k)) for k in range(1, _TERMS))]
    total = z.log() - 0.5 / z - _polynomial(1 / (z * z), series)
    total = total - sum(1 / (y + k if k else y) for k in range(_SHIFT))
    reflected = torch.where(x == x.round(), math.nan, total - math.pi / _from_nearest(x).tan())
    return torch.where(x < 0, reflected, total)


def _hurwitz(s: Any, q: Any) -> Any:
    """By Euler and Maclaurin's formula, for a positive q."""
    z = q + _SHIFT
    series, term = z / (s - 1) + 0.5, s / z
    for k in range(1, _TERMS + 1):
        series = series + term * float(_bernoulli(2 * k) / math.factorial(2 * k))
        term = term * ((s + 2 * k - 1) * (s + 2 * k)) / (z * z)
    rest = torch.where(z == math.inf, 0, series * z**-s)
    return rest + sum((q + k) ** -s for k in range(_SHIFT))


@_in_doubles(aten.polygamma.default)
def _polygamma(n: int, x: Tensor) -> Any:
    require(n >= 0, "polygamma's order cannot be negative")
    if n == 0:
        return _digamma(x)
    sign, slope = (-1) ** n, [0.0, 1.0]
    for _ in range(n):  # the derivatives of a cotangent c are polynomials in it: c' = -1 - c * c
        own = [k * c for k, c in enumerate(slope)][1:]
        slope = [-a - b for a, b in zip([*own, 0, 0], [0, 0, *own], strict=True)]
    total = -sign * float(math.factorial(n)) * _hurwitz(n + 1, torch.where(x < 0, 1 - x, x))
    poles = math.pi ** (n + 1) * _polynomial(1 / _from_nearest(x).tan(), slope)
    total = torch.where(x < 0, sign * total - poles, total)
    return torch.where((x <= 0) & (x == x.round()), -sign * math.inf, total)


@_in_doubles(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Any:
    """Far out, by Laplace's continued fraction."""
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x > 6, 1 / math.sqrt(math.pi) / fraction, (x * x).exp() * x.erfc())


def _inverse_erf(p: Tensor, rest: Tensor) -> Any:
    """Of p >= 0, given 1 - p exactly. Halley's steps start from Winitzki's approximation."""
    log = torch.where(p < 0.5, (-p * p).log1p(), (rest * (2 - rest)).log())
    middle = 2 / (math.pi * 0.147) + log / 2
    x = (-log / 0.147 / ((middle * middle - log / 0.147).sqrt() + middle)).sqrt()
    for _ in range(3):
        step = torch.where(p < 0.5, x.erf() - p, rest - x.erfc())
        step = step * (half := (x * x / 2).exp()) * half * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return torch.where(rest == 0, math.inf, x)


@_in_doubles(aten.erfinv.default)
def _erfinv(x: Tensor) -> Any:
    return _inverse_erf(x.abs(), 1 - x.abs()).copysign(x)


@_in_doubles(aten.special_ndtri.default)
def _ndtri(p: Tensor) -> Any:
    centred = 2 * p - 1
    return math.sqrt(2) * _inverse_erf(centred.abs(), 2 * p.minimum(1 - p)).copysign(centred)


def _scaled_bessel(order: int, x: Tensor) -> Any:
    """exp(-|x|) times the modified Bessel function, by its power series or its asymptotic one."""
    size, far = x.abs(), [1.0]
    near = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    for k in range(1, 24):
        far.append(far[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    small = _polynomial(x * x / 4, near) * (-size).exp() * (size / 2) ** order
    total = torch.where(size < 20, small, _polynomial(1 / size, far) / (2 * math.pi * size).sqrt())
    return total.copysign(x) if order else total


def _bessel(order: int, is_scaled: bool) -> Rule:
    return lambda x: _scaled_bessel(order, x) * (1 if is_scaled else x.abs().exp())


_in_doubles(aten.special_i0e.default)(_bessel(0, True))
_in_doubles(aten.special_i1e.default)(_bessel(1, True))
_in_doubles(aten.i0.default, aten.special_modified_bessel_i0.default)(_bessel(0, False))
_in_doubles(aten.special_i1.default, aten.special_modified_bessel_i1.default)(_bessel(1, False))


@rule(aten.ldexp.Tensor, in_backend=False)
def _ldexp(x: Tensor, exponent: Tensor) -> Any:
    if exponent.is_floating_point() or exponent.is_complex() or not x.is_floating_point():
        return x * torch.pow(2.0, exponent)
    # In three factors, so that none overflows where the product does not.
    whole = exponent.double().clamp(-2400, 2400)
    third = (whole / 3).trunc()
    return (x.double() * (whole - 2 * third).exp2() * third.exp2() * third.exp2()).to(x.dtype)


@rule(aten.frexp.Tensor, in_backend=False)
def _frexp(x: Tensor) -> Any:
    is_plain = x.isfinite() & (x != 0)
    guess = torch.where(is_plain, x.double().abs().log2().floor() + 1, 0).int()
    size = _ldexp(x.double(), -guess).abs()  # the logarithm may have rounded to an integer
    exponent = guess + (is_plain & (size >= 1)).int() - (is_plain & (size < 0.5)).int()
    return _ldexp(x, -exponent), exponent
