"""What a compiled loop runs in place of a call of Python. These are traced as a user's are."""

from typing import Any

import numpy as np

from opsmith.frontend.capture import foreign


def _transposed(a: Any) -> Any:
    """A copy, which LAPACK reads as the matrix itself."""
    if a.shape[0] != a.shape[1]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    return a.T.copy()


def solve(a: Any, b: Any) -> Any:
    factors, found, n = _transposed(a), b.T.copy(), len(a)
    if len(b) != n:
        raise ValueError("solve: the matrix and the right-hand side differ in length")
    count, pivots = 1 if b.ndim == 1 else b.shape[1], np.empty(n, np.int32)
    if foreign.lapack("dgesv", n, count, factors, max(n, 1), pivots, found, max(n, 1)):
        raise np.linalg.LinAlgError("Singular matrix")
    return found.T.copy()


def inv(a: Any) -> Any:
    return solve(a, np.eye(len(a)))


def det(a: Any) -> Any:
    factors, pivots, n = _transposed(a), np.empty(len(a), np.int32), len(a)
    foreign.lapack("dgetrf", n, n, factors, max(n, 1), pivots)
    # By logarithms, so that no partial product overflows.
    sign, logarithm = np.float64(1), np.float64(0)
    for k in range(n):
        sign *= np.sign(factors[k, k]) * (1 if pivots[k] == k + 1 else -1)
        logarithm += np.log(abs(factors[k, k]))
    return sign * np.exp(logarithm) + 0.0


def cholesky(a: Any) -> Any:
    factor = _transposed(a)
    if foreign.lapack("dpotrf", "L", len(a), factor, max(len(a), 1)):
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return np.tril(factor.T)


def power_modulo(base: Any, exponent: Any, modulus: Any) -> Any:
    if modulus == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    if exponent < 0:
        base, exponent = _inverse(base, abs(modulus)), -exponent
    found = 1 % modulus
    while exponent:
        if exponent & 1:
            found = found * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return found


def _inverse(x: Any, modulus: Any) -> Any:
    """By the extended Euclidean algorithm."""
    rest, other, found, later = x % modulus, modulus, 1, 0
    while other:
        quotient = rest // other
        rest, other, found, later = other, rest - quotient * other, later, found - quotient * later
    if rest != 1:
        raise ValueError("base is not invertible for the given modulus")
    return found


def search_times(ticks: Any, wanted: Any, is_right: bool) -> Any:
    """One tick less makes NaT the greatest, as it is in a sort."""
    low, high, key = 0, len(ticks), wanted - 1
    while low < high:
        middle = (low + high) // 2
        if ticks[middle] - 1 <= key if is_right else ticks[middle] - 1 < key:
            low = middle + 1
        else:
            high = middle
    return np.int64(low)
