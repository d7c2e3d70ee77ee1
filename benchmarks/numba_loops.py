"""The reduction workloads as a Numba user would write them. Its matmul is NumPy's BLAS."""

import math

import numpy as np
from numba import prange


def softmax(x):
    out = np.empty_like(x)
    for i in prange(x.shape[0]):
        peak, total = x[i, 0], np.float32(0)
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - peak)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


def layer_norm(x, gain, bias):
    out, count = np.empty_like(x), np.float32(x.shape[1])
    for i in prange(x.shape[0]):
        total, squares = np.float32(0), np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
        mean = total / count
        for j in range(x.shape[1]):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = np.float32(1) / math.sqrt(squares / count + np.float32(1e-5))
        for j in range(x.shape[1]):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return out


def squared_error(x, y):
    partial = np.zeros(64, np.float32)  # one running sum would be too far off to pass the check
    for block in prange(64):
        a, b = x[block * x.size // 64 :], y[block * x.size // 64 :]
        total = np.float32(0)
        for i in range((block + 1) * x.size // 64 - block * x.size // 64):
            total += (a[i] - b[i]) * (a[i] - b[i])
        partial[block] = total
    return np.full(1, partial.sum()).reshape(())


def column_energy(x):
    partial = np.zeros((8, x.shape[1]), np.float32)
    for block in prange(8):
        for i in range(block * x.shape[0] // 8, (block + 1) * x.shape[0] // 8):
            for j in range(x.shape[1]):
                partial[block, j] += x[i, j] * x[i, j]
    return partial.sum(axis=0)
