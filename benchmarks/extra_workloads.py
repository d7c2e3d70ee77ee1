"""Other formulas, ragged sizes and other shapes, to show that the tuning is the generator's."""

from workloads import Workload, add_alpha, gelu_erf, scale_shift_relu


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
]
