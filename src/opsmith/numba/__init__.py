"""Numba's interface: `import opsmith.numba as numba`. It needs no Numba."""

from opsmith.errors import OpsmithError
from opsmith.errors import PerformanceWarning as PerformanceWarning
from opsmith.frontend.staging.sequences import prange as prange
from opsmith.numba import typed as typed
from opsmith.numba import types as types
from opsmith.numba.decorators import guvectorize as guvectorize
from opsmith.numba.decorators import jit as jit
from opsmith.numba.decorators import vectorize as vectorize
from opsmith.numba.installation import install as install
from opsmith.numba.missing import literal_unroll as literal_unroll
from opsmith.numba.threads import get_num_threads as get_num_threads
from opsmith.numba.threads import set_num_threads as set_num_threads
from opsmith.numba.typed import typeof as typeof
from opsmith.numba.types import *  # noqa: F403
from opsmith.numba.types import from_dtype as from_dtype

njit = jit
TypingError = OpsmithError
