"""Rounds a matrix to integer levels, with a scale for each group along K in each column.

Given the second moments of the rows that it will multiply, it minimises the products' error and not
the weights'. That is the method of GPTQ: the rows that are still to be rounded make up for the
errors so far.
"""

from typing import NamedTuple

import numpy as np

from opsmith import native_tables
from opsmith.ir.structural import Array

GROUP = native_tables.constant("kGroup", "abi.h")
_BLOCK = 32  # rows whose errors reach the later ones in one product
_COLUMNS = 256  # that suffice to estimate an error


class Moments(NamedTuple):
    """Of the rows `x` that a matrix multiplies."""

    squares: Array  # the mean of each element's square
    products: Array | None  # the mean of `outer(x, x)`, if there were enough rows to tell
    rows: int

    def scaled(self, factors: Array) -> "Moments":
        products = None if self.products is None else self.products * np.outer(factors, factors)
        return Moments(self.squares * factors**2, products, self.rows)


def nearest_levels(x: Array, scales: Array, bits: int) -> Array:
    levels = x * np.nan_to_num(1 / scales, posinf=0, neginf=0)
    np.rint(levels, out=levels)
    return np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def scales_of(x: Array, bits: int) -> Array:
    """Each column of `x` is a group, whose peak goes near the most negative level. For int4, it
    searches for the best."""
    least, most = x.min(0), x.max(0)
    peak = np.where(most > -least, most, least)
    if bits == 8:
        return np.asarray(peak / -127)
    x = x / np.where(peak == 0, 1, peak)
    best, gain = np.zeros_like(peak), np.zeros_like(peak)
    # Large weights count for more. Plain least squares clips them, and models then do worse.
    importance = np.sqrt(x * x + (x * x).mean(0))
    for level in (7, 7.4, 7.7, 8, 8.3, 8.6, 9):
        levels = nearest_levels(x, np.full(1, -1 / level, np.float32), bits)
        weighted = importance * levels
        fit = np.einsum("ij,ij->j", x, weighted)
        scale = fit / np.einsum("ij,ij->j", levels, weighted)
        best, gain = np.where(fit * scale > gain, scale, best), np.fmax(gain, fit * scale)
    return np.asarray(best * peak)


class Compensation:
    """How the error of each row of weights is spread over the rows that are rounded after it."""

    def __init__(self, moments: Moments) -> None:
        assert moments.products is not None
        self.order = np.argsort(-moments.squares, kind="stable")  # the weightiest first
        products = moments.products[np.ix_(self.order, self.order)].astype(np.float64)
        squares = np.diag(products)
        # The fewer rows were seen, the less their correlations are believed.
        doubt = 0.01 + len(squares) / (2 * moments.rows)
        products[np.diag_indices_from(products)] += (
            doubt * (np.median(squares) or 1) + 1e-5 * squares
        )
        lower = np.linalg.cholesky(np.linalg.inv(products))
        self.shares = (lower / np.diag(lower)).astype(np.float32)

    def levels(self, matrix: Array, scales: Array, bits: int) -> Array:
        """`scales` has a row for each group. The matrix may end in rows of padding."""
        rest, levels = matrix[self.order], np.zeros_like(matrix)
        inverses, top = np.nan_to_num(1 / scales, posinf=0, neginf=0), 2 ** (bits - 1)
        for first in range(0, len(rest), _BLOCK):
            end = first + _BLOCK
            for k, row in enumerate(self.order[first:end], first):
                # The rows before it now hold their errors.
                rest[k] -= self.shares[k, first:k] @ rest[first:k]
                levels[row] = np.rint(rest[k] * inverses[row // GROUP]).clip(-top, top - 1)
                rest[k] -= levels[row] * scales[row // GROUP]
            rest[end:] -= self.shares[end:, first:end] @ rest[first:end]
        return levels


def outlier_factors(matrices: list[Array], squares: Array, bits: int) -> Array:
    """What to divide each element of the rows by, and to multiply its weights by. The rows are
    rounded to bytes in groups too, and an outlier would leave the rest of its group few levels."""
    ratios = np.maximum(np.sqrt(squares / (np.median(squares) or 1)), 1)
    weights = np.abs(
        np.hstack([x[:, :: -(-x.shape[1] // _COLUMNS)] for x in matrices]), dtype=float
    )

    def grouped(x: Array) -> Array:
        padded = np.pad(x, [(0, -len(x) % GROUP), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(-1, GROUP, *x.shape[1:])

    def noise(power: float) -> float:
        w, x = grouped(weights * (ratios**power)[:, None]), grouped(squares / ratios ** (2 * power))
        of_weights = np.square(w.max(1) / 2 ** (bits - 1)).sum(1) @ x.sum(1)
        of_rows = np.maximum(x.max(1), 5 * np.median(x, 1)) / 128**2 @ np.square(w).sum((1, 2))
        return float(of_weights + of_rows) * (1 if power else 0.9)  # a small gain may be chance

    return np.asarray(ratios ** min((0, 0.25, 0.5, 0.75, 1), key=noise), np.float32)
