"""The operators that built_api.c calls."""

import opsmith as ops

N, K, M = map(ops.DimVar, "NKM")


@ops.ufunc(dtypes="float32")
def swiglu(x, gate, *, beta=1.0):
    return x * gate * ops.sigmoid(beta * gate)


@ops.compile
def dense(x: ops.Tensor([N, K], "float32"), w: ops.Tensor([K, M], "float32")):
    return ops.softmax(ops.tanh(x @ w))
