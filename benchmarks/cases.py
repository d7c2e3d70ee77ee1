"""What `operators.py` times: a formula, each array's shape and layout, and a way into opsmith."""

import math
import random
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the name "bfloat16")
import numpy as np

NAMES = "abcdefgh"  # of a formula's arrays


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str
    layout: str = "C"
    below: int = 0  # if it holds indices, their bound
    values: str = "near one"  # or "normal", "unit", "sorted" or "distinct"

    def _drawn(self, rng: np.random.Generator, size: tuple[int, ...]) -> Any:
        kind = np.dtype(self.dtype).kind
        if self.values == "distinct":
            return rng.permutation(self.below)[: math.prod(size)].reshape(size)
        if kind == "b":
            return rng.random(size, np.float32) < 0.5
        if kind in "iu":
            least = 1 if self.values == "unit" else 0
            values = rng.integers(least, self.below or min(np.iinfo(self.dtype).max, 10**6), size)
        elif self.values == "normal":
            values = rng.standard_normal(size, np.float32)
        elif self.values == "unit":
            values = rng.random(size, np.float32) * 0.9 + 0.05
        else:
            values = rng.random(size, np.float32) + 0.5
        values = values + 1j * values[::-1] if kind == "c" else values
        return np.sort(values) if self.values == "sorted" else values

    def make(self, rng: np.random.Generator) -> np.ndarray:
        axes = list(range(len(self.shape)))
        order = {
            "F": axes[::-1],
            "permuted": [*axes[1:], 0],
            "channels last": [0, *axes[2:], 1],
            "transposed": [*axes[:-2], *axes[:-3:-1]],
        }.get(self.layout, axes)
        *outer, last = (self.shape[d] for d in order)
        room, part = {
            "padded": (last + 3, slice(1, last + 1)),
            "stepped": (2 * last, slice(None, None, 2)),
            "reversed": (last, slice(None, None, -1)),
        }.get(self.layout, (last, slice(None)))
        values = self._drawn(rng, (*outer, room))
        return values.astype(self.dtype)[..., part].transpose(np.argsort(order))

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f" {self.layout}" * (self.layout != "C")


@dataclass(frozen=True)
class Case:
    kind: str
    formula: str  # of `a`, `b`, `c`..., with `np` or `aten`
    in_torch: str  # empty if PyTorch has no such function
    arrays: tuple[Array, ...]
    products: int = 0
    way: str = "compile"  # or "jit", "backend", "built", or "method" outside any compiled function
    backward: bool = False  # it also takes the gradient of each float array

    @property
    def is_aten(self) -> bool:
        return "aten." in self.formula

    def __str__(self) -> str:
        dtype = self.arrays[0].dtype if self.arrays else ""
        way = self.way + " with backward" * self.backward
        return f"{self.formula}; {dtype} {', '.join(map(str, self.arrays))}; {way}"


class Random(random.Random):
    def among(self, weights: dict[str, int]) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def between(self, least: float, most: float) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(most))))
