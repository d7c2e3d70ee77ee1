"""Conjugate gradients for Poisson's equation on a grid, in plain NumPy."""

import numpy as np

import opsmith as ops

Grid = ops.Tensor([ops.DimVar("rows"), ops.DimVar("columns")], "float64")


def laplacian(u):
    """The five-point stencil, with zeros round the grid."""
    result = 4 * u
    result[1:] -= u[:-1]
    result[:-1] -= u[1:]
    result[:, 1:] -= u[:, :-1]
    result[:, :-1] -= u[:, 1:]
    return result


@ops.jit
def solve(u: Grid, source: Grid, tolerance: float, limit: int):
    """Improves `u` in place. Returns the count of iterations, and the residual's norm."""
    residual = source - laplacian(u)
    direction, square = residual.copy(), np.sum(residual * residual)
    for iteration in range(limit):
        if np.sqrt(square) <= tolerance:
            return iteration, np.sqrt(square)
        image = laplacian(direction)
        step = square / np.sum(direction * image)
        u += step * direction
        residual -= step * image
        previous, square = square, np.sum(residual * residual)
        direction = residual + square / previous * direction
    raise ArithmeticError("it did not converge")


if __name__ == "__main__":
    u = np.zeros((40, 60))
    iterations, norm = solve.py_func(u, np.ones_like(u), 1e-6, 1000)  # NumPy alone
    print(f"{iterations} iterations, residual {norm:.1e}, peak {u[20, 30]:.6f}")
