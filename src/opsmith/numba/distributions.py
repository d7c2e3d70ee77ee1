"""The distributions for which Numba uses other methods than NumPy does. They are traced."""

import math
from typing import Any

import numpy as np

from opsmith.frontend.capture import streams
from opsmith.frontend.capture.distributions import Legacy


def _by_cheng(stream: Any, shape: Any) -> Any:
    """Cheng's rejection from a log-logistic distribution (1977), for a shape above 1."""
    root = np.sqrt(2 * shape - 1)
    while True:
        first = streams.uniform(stream)
        if 1e-7 < first < 0.9999999:
            second = 1 - streams.uniform(stream)
            logit = np.log(first / (1 - first)) / root
            x, z = shape * np.exp(logit), first * first * second
            bound = shape - math.log(4) + (shape + root) * logit - x
            if bound + 1 + math.log(4.5) >= 4.5 * z or bound >= np.log(z):
                return x


def _by_ahrens_and_dieter(stream: Any, shape: Any) -> Any:
    """Their algorithm GS (1974), for a shape below 1."""
    top = (math.e + shape) / math.e
    while True:
        p = top * streams.uniform(stream)
        x = p ** (1 / shape) if p <= 1 else -np.log((top - p) / shape)
        if streams.uniform(stream) <= (np.exp(-x) if p <= 1 else x ** (shape - 1)):
            return x


class Gammas:
    def standard_gamma(stream: Any, shape: Any) -> Any:
        if not (shape := np.float64(shape)) > 0:
            raise ValueError("a gamma distribution's parameters must be above 0")
        if shape == 1:
            return np.float64(Legacy.standard_exponential(stream))
        return _by_cheng(stream, shape) if shape > 1 else _by_ahrens_and_dieter(stream, shape)

    def gamma(stream: Any, shape: Any, scale: Any = 1.0) -> Any:
        if scale <= 0:
            raise ValueError("a gamma distribution's parameters must be above 0")
        return Gammas.standard_gamma(stream, shape) * np.float64(scale)

    def beta(stream: Any, a: Any, b: Any) -> Any:
        first = Gammas.standard_gamma(stream, a)
        return first / (first + Gammas.standard_gamma(stream, b)) if first else first

    def chisquare(stream: Any, df: Any) -> Any:
        return 2 * Gammas.standard_gamma(stream, df / 2)

    def f(stream: Any, dfnum: Any, dfden: Any) -> Any:
        return Gammas.chisquare(stream, dfnum) * dfden / (Gammas.chisquare(stream, dfden) * dfnum)

    def standard_t(stream: Any, df: Any) -> Any:
        normal = Legacy.standard_normal(stream)
        return np.sqrt(df / 2) * normal / np.sqrt(Gammas.standard_gamma(stream, df / 2))

    def negative_binomial(stream: Any, n: Any, p: Any) -> Any:
        return Legacy.poisson(stream, Gammas.gamma(stream, n, (1 - p) / p))
