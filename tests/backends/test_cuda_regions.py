"""A graph's branches and loops on a GPU, whose host runs them."""

import numpy as np
import pytest
import torch
from on_gpu import REAL, download, emulated, launched, natively, upload
from support import refused, seeds
from test_loop_gradients import recurrence, repeated, wave, with_gradients
from test_regions import Drawn, X, engine_for, halved

import opsmith as ops
from opsmith.ir.interpret import interpret

pytestmark = pytest.mark.usefixtures("gpu")


class WithoutMasks(Drawn):
    """CUDA has no kernel for `x[mask]`."""

    def pick(self, items):
        return super().pick([x for x in items if x != 3] if isinstance(items, range) else items)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1))
def test_random_programs_agree_with_the_interpreter(seed):
    with engine_for(WithoutMasks(seed + 4)) as engine:
        for x, n in ((X, 3), (X[:3], 0), (X, upload(np.array(2)))):
            given = [x, np.array(n if isinstance(n, int) else download(n))]
            wanted = interpret(engine.on_gpu.graph_for(given, {}), given)
            got = list(map(download, engine(upload(x), n)))
            np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)


@emulated
def test_a_loop_with_a_count_from_the_host_never_waits(gpu):
    with engine_for(halved) as engine:
        x, waits = upload(X), gpu.counter("waits")
        before = waits.value
        assert len(launched(gpu, lambda: engine(x, 30))) <= 32
        assert waits.value == before


def halving(x, y, steps):
    while (x * x).sum() > 0.1:
        x = x * 0.5 * torch.cos(y)
    for i in range(steps):
        x = x + y[i]
    return x


@pytest.mark.slow
@pytest.mark.parametrize("function", [repeated, wave, halving, recurrence][: len(seeds(1))])
def test_a_loop_has_a_gradient(function, gpu):
    compiled, generator = ops.jit(function), torch.Generator().manual_seed(0)
    for steps in (5, 0, 2):
        given = [torch.randn(6, 5, generator=generator).double().requires_grad_() for _ in "xy"]
        wanted = with_gradients(function, given, steps)
        own = [x.cuda() for x in given] if REAL else given
        with natively(gpu):
            before = 0 if REAL else len(gpu.launches)
            got = with_gradients(lambda *_: compiled(*own, steps).cpu(), given)  # noqa: B023
            assert REAL or len(gpu.launches) > before
        torch.testing.assert_close(got, wanted)
    if function is halving:
        with natively(gpu):
            refused(IndexError, "out of bounds", lambda: compiled(*own, 7))
