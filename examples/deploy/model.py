"""A gated layer. Its operators are what the library will hold."""

import numpy as np

import opsmith as ops


@ops.ufunc
def swiglu(x, gate, *, beta=1.0):
    return x * gate * ops.sigmoid(beta * gate)


@ops.compile
def classify(x, w, b):
    return ops.softmax(x @ w + b)


@ops.ufunc
def unused(x):
    return ops.tanh(x)


if __name__ == "__main__":
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    w, b = np.float32([[1, 0], [0, 1], [0.5, -0.5]]), np.float32([0, 1])
    print(*(f"{p:.4f}" for p in classify(swiglu(x, 1 / x), w, b).flat))
