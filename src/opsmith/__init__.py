"""opsmith: write a tensor operator once, and run it as a fused SIMD kernel."""

from opsmith.errors import OpsmithError as OpsmithError
from opsmith.operators.elementwise_functions import *  # noqa: F403
from opsmith.operators.ufunc import ufunc as ufunc

__version__ = "0.1.0"
