"""Times `jit` calls on 8 elements against Numba's: `small_calls.py [NAME...]`.

Numba takes no tensor, so beside PyTorch's tensors it gets the views that `.numpy()` makes at each
call, and its array goes back through `torch.from_numpy`.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

import opsmith as ops

X, Y, A = np.linspace(0, 1, 8), np.linspace(1, 2, 8), np.ones((8, 8))


def numbers(a, b):
    return a * b + 1


def loop(x):
    total = 0.0
    for item in x:
        total += item
    return total


def sum_of_products(x, y):
    return (x * y).sum()


def dot(x, y):
    return x @ y


def largest(x):
    return np.abs(x).max()


def mean(x):
    return x.mean()


def deviation(x):
    return x.std()


def new_array(x, y):
    return x * y + 1


def in_place(x, y, scale):
    x += scale * y


def normalise(x):
    return x / np.sqrt(np.sum(x * x))


def softmax(x):
    grown = np.exp(x - x.max())
    return grown / grown.sum()


def row_sums(a):
    return a.sum(axis=1)


def whole_sum(a):
    return a.sum()


def matrix_vector(a, x):
    return a @ x


def position(x):
    return np.argmax(x)


CALLS: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
    (numbers, (2.0, 3)),
    *((function, (X,)) for function in (loop, largest, mean, deviation, normalise, softmax)),
    *((function, (X, Y)) for function in (sum_of_products, dot, new_array)),
    (position, (X,)),
    (in_place, (X.copy(), Y, 0.0)),
    *((function, (A,)) for function in (row_sums, whole_sum)),
    (matrix_vector, (A, X)),
]


def nanoseconds(*calls: Callable[[], Any]) -> list[float]:
    """The best of short alternating turns, which a busy machine leaves alone."""
    best = [np.inf] * len(calls)
    for _ in range(200):
        for k, call in enumerate(calls):
            start = time.perf_counter_ns()
            for _ in range(200):
                call()
            best[k] = min(best[k], (time.perf_counter_ns() - start) / 200)
    return best


def through_numpy(function: Any, *tensors: Any) -> Any:
    found = function(*[x.numpy() if type(x) is torch.Tensor else x for x in tensors])
    return torch.from_numpy(found) if type(found) is np.ndarray else found


def main(names: list[str]) -> None:
    pairs = {}
    for function, args in CALLS:
        ours, theirs, name = (
            ops.jit(function),
            numba.njit(function),
            function.__name__.replace("_", " "),
        )
        pairs[name] = partial(ours, *args), partial(theirs, *args)
        if function is in_place:
            keywords = {"y": args[1], "scale": args[2]}
            pairs[f"{name}, keywords"] = tuple(
                partial(f, args[0], **keywords) for f in (ours, theirs)
            )
        if function in (in_place, new_array, sum_of_products):
            tensors = [torch.from_numpy(x) if type(x) is np.ndarray else x for x in args]
            pairs[f"{name}, tensors"] = (
                partial(ours, *tensors),
                partial(through_numpy, theirs, *tensors),
            )
    print("| call | ns | Numba, ns | against Numba |\n|---|---|---|---|")
    for name, pair in pairs.items():
        if not names or any(word in name for word in names):
            ours, theirs = nanoseconds(*pair)
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main(sys.argv[1:])
