"""The methods of NumPy's generators, for one draw. They are traced as a user's functions are.

Each has its parameters' own names, and checks them as NumPy does.
"""

import math
from typing import Any

import numpy as np

from opsmith.frontend.capture import streams


def _not_negative(name: str, x: Any) -> float:
    if x < 0:
        raise ValueError(f"{name} < 0")
    return float(x)


def _positive(name: str, x: Any) -> float:
    if x <= 0:
        raise ValueError(f"{name} <= 0")
    return float(x)


def _last(low: Any, high: Any) -> Any:
    """Of the integers to draw from, less the first."""
    if high <= low:
        raise ValueError("low >= high")
    return np.int64(high) - 1 - np.int64(low)


def repeated(draw: Any, size: Any, dtype: Any, args: tuple[Any, ...]) -> Any:
    found = np.empty(size, dtype)
    flat = found.reshape(-1)
    for k in range(len(flat)):
        flat[k] = draw(*args)
    return found


class _Both:
    def random(stream: Any) -> Any:
        return streams.uniform(stream)

    def uniform(stream: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
        if not math.isfinite(span := float(high) - float(low)):
            raise OverflowError("high - low is out of range")
        return float(low) + span * streams.uniform(stream)

    def laplace(stream: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return streams.draw(stream, "laplace", loc, _not_negative("scale", scale))

    def gumbel(stream: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return streams.draw(stream, "gumbel", loc, _not_negative("scale", scale))

    def logistic(stream: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return streams.draw(stream, "logistic", loc, _not_negative("scale", scale))

    def poisson(stream: Any, lam: Any = 1.0) -> Any:
        if not 0 <= lam <= 9.2e18:
            raise ValueError("lam is negative, too large or NaN")
        return streams.draw(stream, "poisson", lam)

    def shuffle(stream: Any, x: Any) -> None:
        for k in range(len(x) - 1, 0, -1):
            other = streams.draw(stream, "interval", k)
            if isinstance(x, np.ndarray) and x.ndim > 1:
                x[k], x[other] = x[other].copy(), x[k].copy()
            else:
                x[k], x[other] = x[other], x[k]

    def permutation(stream: Any, x: Any) -> Any:
        _Both.shuffle(stream, found := np.array(x) if np.ndim(x) else np.arange(x))
        return found


class Modern(_Both):
    """`Generator`."""

    def uniform(stream: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
        _not_negative("high - low", float(high) - float(low))
        return _Both.uniform(stream, low, high)

    def integers(stream: Any, low: Any, high: Any = None) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return np.int64(streams.draw(stream, "bounded_uint64", low, _last(low, high), 0, 0))

    def choice(stream: Any, a: Any) -> Any:
        return a[Modern.integers(stream, len(a))] if np.ndim(a) else int(Modern.integers(stream, a))

    def standard_normal(stream: Any) -> Any:
        return streams.draw(stream, "standard_normal")

    def normal(stream: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return float(loc) + _not_negative("scale", scale) * Modern.standard_normal(stream)

    def lognormal(stream: Any, mean: Any = 0.0, sigma: Any = 1.0) -> Any:
        return float(np.exp(Modern.normal(stream, mean, sigma)))

    def standard_exponential(stream: Any) -> Any:
        return streams.draw(stream, "standard_exponential")

    def exponential(stream: Any, scale: Any = 1.0) -> Any:
        return _not_negative("scale", scale) * Modern.standard_exponential(stream)

    def standard_gamma(stream: Any, shape: Any) -> Any:
        return streams.draw(stream, "standard_gamma", _not_negative("shape", shape))

    def gamma(stream: Any, shape: Any, scale: Any = 1.0) -> Any:
        return _not_negative("scale", scale) * Modern.standard_gamma(stream, shape)

    def beta(stream: Any, a: Any, b: Any) -> Any:
        return streams.draw(stream, "beta", _positive("a", a), _positive("b", b))

    def chisquare(stream: Any, df: Any) -> Any:
        return streams.draw(stream, "chisquare", _positive("df", df))

    def standard_t(stream: Any, df: Any) -> Any:
        return streams.draw(stream, "standard_t", _positive("df", df))

    def geometric(stream: Any, p: Any) -> Any:
        if not 0 < p <= 1:
            raise ValueError("p <= 0, p > 1 or p is NaN")
        return streams.draw(stream, "geometric", p)

    def binomial(stream: Any, n: Any, p: Any) -> Any:
        if not (0 <= p <= 1 and n >= 0):
            raise ValueError("n < 0, p < 0, p > 1 or p is NaN")
        return streams.draw(stream, "binomial", p, n)


class Legacy(_Both):
    """`RandomState`, which is behind `np.random`'s own functions. NumPy exports no C function for
    those of its methods that differ from a `Generator`'s."""

    random_sample = rand = _Both.random

    def randint(stream: Any, low: Any, high: Any = None) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return int(np.int64(low) + np.int64(streams.draw(stream, "interval", _last(low, high))))

    def choice(stream: Any, a: Any) -> Any:
        return a[Legacy.randint(stream, len(a))] if np.ndim(a) else Legacy.randint(stream, a)

    def standard_normal(stream: Any) -> Any:
        """By Marsaglia's polar method."""
        has_spare, spare = streams.swap_spare_normal(stream, False, 0.0)
        if has_spare:
            return spare
        while True:
            x, y = 2 * streams.uniform(stream) - 1, 2 * streams.uniform(stream) - 1
            square = np.float64(x * x + y * y)
            if 0 < square < 1:
                scale = float(np.sqrt(-2 * np.log(square) / square))
                streams.swap_spare_normal(stream, True, scale * x)
                return scale * y

    randn = standard_normal

    def normal(stream: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return float(loc) + _not_negative("scale", scale) * Legacy.standard_normal(stream)

    def lognormal(stream: Any, mean: Any = 0.0, sigma: Any = 1.0) -> Any:
        return float(np.exp(Legacy.normal(stream, mean, sigma)))

    def standard_exponential(stream: Any) -> Any:
        return float(-np.log(1 - streams.uniform(stream)))

    def exponential(stream: Any, scale: Any = 1.0) -> Any:
        return _not_negative("scale", scale) * Legacy.standard_exponential(stream)
