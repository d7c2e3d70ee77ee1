"""Other formulas, dtypes, sizes and strides, to show that the tuning is the generator's."""

from functools import partial

from workloads import (
    Workload,
    add_alpha,
    column_energy,
    dense_relu,
    gelu_erf,
    gelu_tanh,
    layer_norm,
    scale_shift_relu,
    softmax,
    swiglu,
)


def softplus(m, x):
    return m.log(1.0 + m.exp(x))


def polynomial(m, x):
    return ((((0.1 * x + 0.2) * x - 0.3) * x + 0.4) * x - 0.5) * x + 0.6


def wave(m, x, t):
    return m.exp(-0.1 * t) * m.sin(3.0 * x - t)


def distance(m, x, y):
    return m.sqrt((x - y) * (x - y) + 1.0)


def gap(m, x, y):
    return m.where(x > y, x - y, y - x)


def rms_norm(m, x, gain):
    return x * m.rsqrt(m.mean(x * x, axis=-1, keepdims=True) + 1e-5) * gain


def log_sum_exp(m, x):
    peak = m.max(x, axis=-1, keepdims=True)
    return peak + m.log(m.sum(m.exp(x - peak), axis=-1, keepdims=True))


def row_max(m, x):
    return m.max(x, axis=-1, keepdims=False)


def row_sum(m, x):
    return m.sum(x, axis=-1, keepdims=False)


def product(m, x, w):
    return x @ w


def gated_residual(m, x, w, gate, skip):
    return (x @ w) * m.sigmoid(gate) + skip


def _workload(family, formula, label, *shapes, **options):
    return Workload(f"{formula.__name__}/{label}", family, formula, shapes, **options)


_elementwise = partial(_workload, "elementwise")
_reduction = partial(_workload, "reduction")
_matmul = partial(_workload, "matmul", span=(-0.3, 0.3))


def _dense(rows, depth, cols, dtype="float32", transposed=False):
    label = (
        f"{rows}x{depth}x{cols}" + "-transposed" * transposed + f"-{dtype}" * (dtype != "float32")
    )
    shapes = (rows, depth), (cols, depth) if transposed else (depth, cols), (cols,)
    return _matmul(dense_relu, label, *shapes, dtype=dtype, transposed=(1,) * transposed)


EXTRA = [
    _elementwise(gelu_erf, "100003", (100003,)),
    _elementwise(softplus, "100003", (100003,)),
    _elementwise(polynomial, "300007", (300007,), dtype="float64"),
    _elementwise(wave, "outer", (1000,), (700, 1)),
    _elementwise(distance, "outer", (1500, 1), (333,)),
    _elementwise(add_alpha, "short-column", (200000, 3), (200000, 1)),
    _elementwise(add_alpha, "transposed-odd", (777, 1301), (1301, 777), transposed=(1,)),
    _elementwise(add_alpha, "every-second", (200001,), (200001,), step=2),
    _elementwise(scale_shift_relu, "ragged-rows", (9001, 77), (77,), (77,)),
    _elementwise(scale_shift_relu, "channels", (16, 64, 28, 28), (64, 1, 1), (64, 1, 1)),
    _elementwise(swiglu, "float16", (500003,), (500003,), dtype="float16"),
    _elementwise(gelu_tanh, "bfloat16", (500003,), dtype="bfloat16"),
    _elementwise(add_alpha, "bfloat16", (500003,), (500003,), dtype="bfloat16"),
    _elementwise(gap, "int8", (1000003,), (1000003,), dtype="int8", span=(-60, 60)),
    _reduction(softmax, "30000x10", (30000, 10)),
    _reduction(softmax, "2000x197", (2000, 197)),
    _reduction(softmax, "512x1000-float16", (512, 1000), dtype="float16"),
    _reduction(layer_norm, "4001x50", (4001, 50), (50,), (50,)),
    _reduction(rms_norm, "128x4096-bfloat16", (128, 4096), (4096,), dtype="bfloat16"),
    _reduction(log_sum_exp, "700x1001-transposed", (1001, 700), transposed=(0,)),
    _reduction(row_max, "1000x1003", (1000, 1003)),
    _reduction(row_sum, "50000x20", (50000, 20)),
    _reduction(row_sum, "1000x2001-int8", (1000, 2001), dtype="int8", span=(-100, 100)),
    _reduction(column_energy, "300000x3", (300000, 3)),
    _reduction(column_energy, "20000x37", (20000, 37)),
    _dense(4, 2048, 2048),
    _dense(8, 1024, 2048),
    _dense(16, 2048, 2048),
    _dense(1, 768, 3072, transposed=True),
    _dense(12, 2048, 2048, transposed=True),
    _dense(4, 2048, 4096, "bfloat16", transposed=True),
    _dense(197, 333, 517, transposed=True),
    _dense(2000, 300, 10),
    _dense(64, 5000, 64),
    _dense(384, 384, 384, "float64"),
    _dense(1536, 1536, 1536, "float64"),
    _matmul(gated_residual, "197x768x768", (197, 768), (768, 768), (197, 768), (197, 768)),
    _matmul(product, "300000x3x3", (300000, 3), (3, 3)),
    _matmul(product, "20000-of-4x4x4", (20000, 4, 4), (20000, 4, 4)),
    _matmul(product, "1000-of-16x16x16", (1000, 16, 16), (1000, 16, 16)),
    _matmul(product, "96-of-50x32x50", (96, 50, 32), (96, 50, 32), transposed=(1,)),
]
