"""Fits the polynomials of the vector math functions, and writes their two headers.

Run `python scripts/fit_coefficients.py`, then `make accuracy`.
"""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
INCLUDE = Path(__file__).parent.parent / "src" / "opsmith" / "native" / "math"
PRECISIONS = (("f32", "single", 24), ("f64", "wide", 53))
Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A polynomial close to `target`. `weight` turns its error into the result's relative error."""

    name: str
    meaning: str
    target: Function
    weight: Function
    low: float
    high: tuple[float, float]  # for float32 and float64, as are the term counts
    terms: tuple[int, int]


def to_bits(x: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +x


def minimax(
    target: Function, weight: Function, low: float, high: float, terms: int, bits: int
) -> tuple[list[mp.mpf], mp.mpf]:
    """Lawson's reweighted least squares. Each term is rounded before the later ones are fitted."""
    count = 4 * terms + 20
    cosines = (mp.cos(mp.pi * (i + mp.mpf(0.5)) / count) for i in range(count))
    points = [(mp.mpf(low) + high + c * (mp.mpf(high) - low)) / 2 for c in cosines]
    rows = [[weight(x) * x**k for k in range(terms)] for x in points]
    wanted = [weight(x) * target(x) for x in points]
    emphasis = [mp.mpf(1)] * count

    def solve(first: int) -> mp.matrix:
        columns = [[row[k] for row in rows] for k in range(first, terms)]
        stressed = [[e * v for e, v in zip(emphasis, column, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in stressed])
        return mp.lu_solve(normal, [mp.fdot(a, wanted) for a in stressed])

    with mp.workdps(120):
        for _ in range(12):
            solution = solve(0)
            errors = [abs(mp.fdot(r, solution) - w) for r, w in zip(rows, wanted, strict=True)]
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
        result = []
        for k in range(terms):
            result.append(to_bits(solve(k)[0], bits))
            wanted = [w - row[k] * result[k] for row, w in zip(rows, wanted, strict=True)]
    return result, max(map(abs, wanted)) * 2**bits


def odd(name: str, function: Function, high: float, terms: tuple[int, int]) -> Fit:
    return Fit(
        f"{name.capitalize()}Fit",
        f"{name}(x) = x + x^3 P(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        (high**2, high**2),
        terms,
    )


def atanh_ratio(z: mp.mpf) -> mp.mpf:
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def exp_rest(x: mp.mpf) -> mp.mpf:
    return (mp.expm1(x) - x) / x**2


FITS = (
    Fit("ExpFit", "exp(x) = 1 + x + x^2 P(x)", exp_rest,
        lambda x: x * x / mp.expm1(x), -0.347, (0.347, 0.347), (5, 10)),
    Fit("Expm1Fit", "the same, one term longer", exp_rest,
        lambda x: x * x / mp.expm1(x), -0.347, (0.347, 0.347), (6, 11)),
    Fit("Exp2Fit", "2^x = 1 + x P(x)", lambda x: (2**x - 1) / x,
        lambda x: x / 2**x, -0.5, (0.5, 0.5), (6, 11)),
    Fit("LogFit", "2 atanh(x) = 2x + x^3 P(x^2)", lambda z: (atanh_ratio(z) - 2) / z,
        lambda z: z / 2, 0, (0.04, 0.04), (3, 8)),
    Fit("PowLogFit", "2 atanh(x) = 2x + 2/3 x^3 + x^5 P(x^2)",
        lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z * z / 2, 0, (0.04, 0.04), (3, 8)),
    Fit("CosFit", "cos(x) = 1 + x^2 P(x^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)), 0, (0.64, 0.62), (4, 7)),
    odd("sin", mp.sin, 0.795, (3, 6)),
    odd("sinh", mp.sinh, 1, (3, 7)),
    odd("asin", mp.asin, 0.5, (5, 12)),
    odd("atan", mp.atan, 1, (8, 20)),
    Fit("ErfFit", "-log(erfc(x)) = x + x P(x)", lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x), 0, (4, 6), (9, 22)),
    Fit("ErfcFit", "erfc(x) exp(x^2) (1 + 2x) = 1 + P((x - 3) / (x + 3))",
        lambda t: scaled_erfc(t) - 1, lambda t: 1 / scaled_erfc(t), -1, (0.55, 0.81), (11, 23)),
)  # fmt: skip

# A constant as a sum: the bits in each part, for float32 and for float64.
CONSTANTS = (
    ("Ln2", mp.log(2), (15, 24), (41, 53)),
    ("Log2E", 1 / mp.log(2), (24, 24), (53, 53)),
    ("Log10E", 1 / mp.log(10), (24, 24), (53, 53)),
    ("Log10Of2", mp.log10(2), (15, 24), (41, 53)),
    ("TwoThirds", mp.mpf(2) / 3, (24, 24), (53, 53)),
    ("HalfPi", mp.pi / 2, (24, 24, 24), (53, 53, 53)),
    ("ShortHalfPi", mp.pi / 2, (15, 15, 15, 24), (33, 33, 33, 53)),
)


def parts(value: mp.mpf, widths: tuple[int, ...]) -> list[mp.mpf]:
    """Parts are cut toward zero. They share a sign, so that infinite multiples do not cancel."""
    result: list[mp.mpf] = []
    for bits in widths:
        rounding = "d" if bits not in (24, 53) else "n"
        result.append(mp.fadd(value, -mp.fsum(result), prec=bits, rounding=rounding))
    return result


def erf_piece(index: int, step: float, end: float, terms: int, bits: int) -> list[mp.mpf]:
    """erf around `index * step`. The first piece has no constant, and the last runs to `end`."""
    if index == 0:
        fitted, error = minimax(
            lambda x: mp.erf(x) / x, lambda x: x / mp.erf(x), 0, 0.501 * step, terms - 1, bits
        )
        fitted = [mp.mpf(0), *fitted]
    else:
        centre = index * step
        high = end - centre if index == 15 else 0.501 * step
        fitted, error = minimax(
            lambda x: mp.erf(centre + x),
            lambda x: 1 / mp.erf(centre + x),
            *(-0.501 * step, high, terms, bits),
        )
    print(f"erf piece {index}, {bits} bits: {float(error):.2f}")
    return fitted


def literals(values: list[mp.mpf]) -> str:
    def literal(value: mp.mpf) -> str:
        digits, exponent = float(value).hex().split("p")
        return f"{digits.rstrip('0').rstrip('.')}p{exponent}"

    return "{" + ", ".join(map(literal, values)) + "}"


def struct(name: str, comment: str, members: list[str]) -> str:
    return "\n".join([f"struct {name} {{  // {comment}", *(f"  {m};" for m in members), "};"])


def write(name: str, structs: list[str]) -> None:
    head = '// Written by scripts/fit_coefficients.py.\n#pragma once\n#include "abi.h"\n'
    body = "\n".join(structs)
    (INCLUDE / name).write_text(f"{head}\nnamespace opsmith {{\n{body}\n}}  // namespace opsmith\n")
    subprocess.run(
        [Path(sys.executable).with_name("clang-format"), "-i", INCLUDE / name], check=True
    )


def main() -> None:
    structs = []
    for fit in FITS:
        members = []
        for i, (ctype, member, bits) in enumerate(PRECISIONS):
            fitted, error = minimax(
                fit.target, fit.weight, fit.low, fit.high[i], fit.terms[i], bits
            )
            print(f"{fit.name}, {bits} bits: {float(error):.3f} half-ULP")
            members.append(f"static constexpr {ctype} {member}[] = {literals(fitted)}")
        structs.append(struct(fit.name, fit.meaning, members))
    for name, value, *widths in CONSTANTS:
        members = [
            f"static constexpr {ctype} {member}[] = {literals(parts(value, width))}"
            for (ctype, member, _), width in zip(PRECISIONS, widths, strict=True)
        ]
        structs.append(struct(name, "a constant, as a sum of parts", members))
    write("coefficients.h", structs)

    members = []
    for (ctype, member, bits), layout in zip(
        PRECISIONS, ((0.25, 3.95, 6), (0.375, 5.95, 13)), strict=True
    ):
        pieces = [erf_piece(index, *layout, bits) for index in range(16)]
        table = ",\n    ".join(literals(list(row)) for row in zip(*pieces, strict=True))
        members.append(f"alignas(64) static constexpr {ctype} {member}[][16] = {{\n    {table}}}")
    write("erf_pieces.h", [struct("ErfPieces", "[power][interval]", members)])


if __name__ == "__main__":
    main()
