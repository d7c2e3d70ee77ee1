"""Other formulas, ragged sizes and other shapes, to show that the tuning is the generator's."""

from workloads import (
    Workload,
    add_alpha,
    column_energy,
    dense_relu,
    gelu_erf,
    layer_norm,
    scale_shift_relu,
    softmax,
)


def softplus(m, x):
    return m.log(1.0 + m.exp(x))


def polynomial(m, x):
    return ((((0.1 * x + 0.2) * x - 0.3) * x + 0.4) * x - 0.5) * x + 0.6


def wave(m, x, t):
    return m.exp(-0.1 * t) * m.sin(3.0 * x - t)


def distance(m, x, y):
    return m.sqrt((x - y) * (x - y) + 1.0)


def _elementwise(formula, label, *shapes, **options):
    return Workload(f"{formula.__name__}/{label}", "elementwise", formula, shapes, **options)


def _dense(label, *shapes, **options):
    return Workload(
        f"dense_relu/{label}", "matmul", dense_relu, shapes, span=(-0.3, 0.3), **options
    )


EXTRA = [
    _elementwise(gelu_erf, "100003", (100003,)),
    _elementwise(softplus, "100003", (100003,)),
    _elementwise(polynomial, "300007", (300007,), dtype="float64"),
    _elementwise(wave, "1m", (1000003,), (1000003,)),
    _elementwise(wave, "outer", (1000,), (700, 1)),
    _elementwise(distance, "outer", (1500, 1), (333,)),
    _elementwise(add_alpha, "column", (4000, 250), (4000, 1)),
    _elementwise(add_alpha, "short-column", (200000, 3), (200000, 1)),
    _elementwise(add_alpha, "transposed-odd", (777, 1301), (1301, 777), transposed=(1,)),
    _elementwise(scale_shift_relu, "ragged-rows", (9001, 77), (77,), (77,)),
    _elementwise(scale_shift_relu, "channels", (16, 64, 28, 28), (64, 1, 1), (64, 1, 1)),
    Workload("softmax/30000x10", "reduction", softmax, ((30000, 10),)),
    Workload("softmax/2000x197", "reduction", softmax, ((2000, 197),)),
    Workload("layer_norm/4001x50", "reduction", layer_norm, ((4001, 50), (50,), (50,))),
    Workload("column_energy/300000x3", "reduction", column_energy, ((300000, 3),)),
    Workload("column_energy/20000x37", "reduction", column_energy, ((20000, 37),)),
    _dense("8x1024x2048", (8, 1024), (1024, 2048), (2048,)),
    _dense("1x768x3072-transposed", (1, 768), (3072, 768), (3072,), transposed=(1,)),
    _dense("197x333x517-transposed", (197, 333), (517, 333), (517,), transposed=(1,)),
    _dense("2000x300x10", (2000, 300), (300, 10), (10,)),
    _dense("64x5000x64", (64, 5000), (5000, 64), (64,)),
]
