"""Measures the error of the vector math functions, and prints the table in docs/numerics.md.

Unary float32 functions are swept over every input, against NumPy and SciPy in float64.
float64 and binary functions are sampled against mpmath. Exits with 1 if a limit is exceeded.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np
import scipy.special

import opsmith as ops
from opsmith.backends.cpu import targets


@dataclass(frozen=True)
class Function:
    limit: int  # in ULP
    double: Any  # the float64 reference
    exact: Any
    spans: tuple[tuple[float, float], ...] = ((-1, 1), (-10, 10))  # where to sample most
    arity: int = 1


def exact_erfc(x):
    return mp.erfc(x) if abs(x) < 100 else mp.mpf(0 if x > 0 else 2)


def bounded(function):
    """mpmath would work out all the digits of exp(1e300)'s exponent."""
    return lambda x: function(max(min(x, 5000), -5000))


GROWING = ((-1, 1), (-20, 20), (-105, 90), (-750, 712))
POSITIVE = ((0.5, 2), (0, 100))
ANGLES = ((-1, 1), (-10, 10), (-1e3, 1e3), (-2e6, 2e6), (-2e9, 2e9))
FUNCTIONS = {
    "exp": Function(2, np.exp, bounded(mp.exp), GROWING),
    "exp2": Function(2, np.exp2, bounded(lambda x: 2**x), (*GROWING, (-1080, 1025))),
    "expm1": Function(2, np.expm1, bounded(mp.expm1), GROWING),
    "log": Function(2, np.log, mp.log, POSITIVE),
    "log2": Function(2, np.log2, lambda x: mp.log(x, 2), POSITIVE),
    "log10": Function(2, np.log10, mp.log10, POSITIVE),
    "log1p": Function(2, np.log1p, mp.log1p),
    "sin": Function(2, np.sin, mp.sin, ANGLES),
    "cos": Function(2, np.cos, mp.cos, ANGLES),
    "tan": Function(4, np.tan, mp.tan, ANGLES),
    "asin": Function(4, np.arcsin, mp.asin, ((-1, 1), (0.45, 0.6))),
    "acos": Function(4, np.arccos, mp.acos, ((-1, 1), (0.99, 1))),
    "atan": Function(4, np.arctan, mp.atan),
    "sinh": Function(4, np.sinh, bounded(mp.sinh), GROWING),
    "cosh": Function(4, np.cosh, bounded(mp.cosh), GROWING),
    "tanh": Function(4, np.tanh, bounded(mp.tanh)),
    "asinh": Function(4, np.arcsinh, mp.asinh),
    "acosh": Function(4, np.arccosh, mp.acosh, ((1, 1.1), (1, 10))),
    "atanh": Function(4, np.arctanh, mp.atanh, ((-1, 1), (-0.1, 0.1))),
    "sigmoid": Function(
        4,
        lambda x: np.exp(-np.logaddexp(0, -x)),
        bounded(lambda x: 1 / (1 + mp.exp(-x))),
        GROWING,
    ),
    "erf": Function(4, scipy.special.erf, bounded(mp.erf), ((-1, 1), (-6.5, 6.5))),
    "erfc": Function(4, scipy.special.erfc, exact_erfc, ((-1, 1), (-6, 11), (0, 28))),
    "rsqrt": Function(4, lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x), POSITIVE),
    "cbrt": Function(2, np.cbrt, mp.cbrt, POSITIVE),
    "atan2": Function(4, np.arctan2, mp.atan2, arity=2),
    "hypot": Function(4, np.hypot, mp.hypot, arity=2),
    "pow": Function(4, np.power, lambda x, y: bounded(mp.exp)(y * mp.log(x)), POSITIVE, 2),
}


def sweep(name: str, operator: Any, stride: int = 1) -> float:
    """The worst error over every `stride`-th float32."""
    worst, block = 0.0, 1 << 15
    offsets = np.arange(block, dtype=np.uint32) * np.uint32(stride)
    for start in range(0, 1 << 32, block * stride):
        x = (offsets + np.uint32(start)).view(np.float32)
        got, wanted = operator(x), FUNCTIONS[name].double(x.astype(np.float64))
        nearest = wanted.astype(np.float32)
        if (got.view(np.uint32) == nearest.view(np.uint32)).all():
            continue
        if (np.isnan(got) != np.isnan(wanted)).any():
            return np.inf
        if ((wanted == 0) & (x == 0) & (np.signbit(got) != np.signbit(wanted))).any():
            return np.inf
        # Infinity counts as the next number after the largest.
        got, wanted = (np.clip(v, -(2.0**128), 2.0**128, dtype=np.float64) for v in (got, wanted))
        power = (wanted.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
        errors = np.abs(got - wanted) / np.maximum(power * 2.0**-23, 2.0**-149)
        worst = max(worst, np.fmax.reduce(errors, initial=0))
    return max(worst, 0.5)


def samples(name: str, dtype: str, count: int) -> list[np.ndarray]:
    function, info, rng = FUNCTIONS[name], np.finfo(dtype), np.random.default_rng(0)

    def column() -> np.ndarray:
        any_size = 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp, count)
        signs = rng.choice([-1, 1], count) if function.spans is not POSITIVE else 1
        parts = [any_size * signs, *(rng.uniform(*span, count) for span in function.spans)]
        if function.spans is ANGLES:  # where the reduction cancels most
            parts.append(np.rint(2 ** rng.uniform(0, 31, count)) * (np.pi / 2))
        return np.concatenate(parts).astype(dtype)

    columns = [column() for _ in range(function.arity)]
    if name == "pow":  # spread the results over the whole range
        powers = rng.uniform(info.minexp - info.nmant, info.maxexp, len(columns[0]))
        columns[1] = (powers / np.log2(columns[0].astype(np.float64))).astype(dtype)
    keep = np.all([np.isfinite(c) & (c != 0) for c in columns], axis=0)
    return [c[keep] for c in columns]


def sample(name: str, operator: Any, dtype: str, count: int) -> float:
    info, worst = np.finfo(dtype), 0.0
    columns = samples(name, dtype, count)
    with mp.workprec(120):
        top = mp.ldexp(1, int(info.maxexp))
        for got, *inputs in zip(*(c.tolist() for c in (operator(*columns), *columns)), strict=True):
            wanted = FUNCTIONS[name].exact(*map(mp.mpf, inputs))
            if isinstance(wanted, mp.mpc) or got != got:
                if not (isinstance(wanted, mp.mpc) and got != got):
                    return np.inf
                continue
            got, wanted = (max(min(mp.mpf(v), top), -top) for v in (got, wanted))
            exponent = max(mp.frexp(wanted)[1] - 1 if wanted else -np.inf, int(info.minexp))
            worst = max(worst, float(mp.ldexp(abs(got - wanted), int(info.nmant) - exponent)))
    return worst


def measure(name: str, stride: int, count: int) -> tuple[float, float]:
    """The worst float32 and float64 error of a function, compiled for `targets.host()`."""
    function = getattr(ops, name)
    binary = FUNCTIONS[name].arity == 2
    operator = ops.ufunc((lambda x, y: function(x, y)) if binary else (lambda x: function(x)))
    with np.errstate(all="ignore"):
        single = (
            sample(name, operator, "float32", count) if binary else sweep(name, operator, stride)
        )
        return single, sample(name, operator, "float64", count)


def measure_on(target: targets.Target, name: str, stride: int, count: int) -> tuple[float, float]:
    targets.host = lambda: target
    return measure(name, stride, count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--stride", type=int, default=1, help="sweep every n-th float32")
    parser.add_argument("--samples", type=int, default=20000, help="for each sampled range")
    parser.add_argument("--target", choices=[target.name for target in targets.runnable()])
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    target = next((t for t in targets.runnable() if t.name == options.target), targets.host())
    print(f"{target.name}\n\n| function | float32 | float64 | limit |\n|---|---|---|---|")
    failed = False
    with ProcessPoolExecutor(options.jobs) as pool:
        jobs = [
            pool.submit(measure_on, target, n, options.stride, options.samples)
            for n in options.names
        ]
        for name, job in zip(options.names, jobs, strict=True):
            (single, double), limit = job.result(), FUNCTIONS[name].limit
            print(f"| {name} | {single:.2f} | {double:.2f} | {limit} |", flush=True)
            failed |= max(single, double) > limit
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
