"""PyTorch's own samples of its operators, in each kind of body, with their gradients."""

import itertools
import os

import pytest
from refusals import WAYS, in_scope, outcome, samples
from special_points import OPERATORS, call_of

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SWEEP = "SWEEP" in os.environ


def outcomes(info, way, most):
    for integers in (False, True):
        for sample in itertools.islice(samples(info, integers), most):
            if (call := call_of(info, sample)) and in_scope(call):
                kind, why = outcome(call, way)
                assert kind != "wrong", why
                yield kind == "right"


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("share", range(16 if IS_SWEEP else 1))
def test_samples(share, way):
    chosen = OPERATORS[share::16] if IS_SWEEP else OPERATORS[list(WAYS).index(way) :: 48]
    found = [x for info in chosen for x in outcomes(info, way, 40 if IS_SWEEP else 2)]
    assert sum(found) > len(found) / 2
