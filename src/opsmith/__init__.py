"""opsmith: write a tensor operator once, and run it as a fused SIMD kernel."""

from opsmith.errors import OpsmithError as OpsmithError
from opsmith.frontend.annotations import DimVar as DimVar
from opsmith.frontend.annotations import DTypeVar as DTypeVar
from opsmith.frontend.annotations import Tensor as Tensor
from opsmith.frontend.rewrites import Rewrite as Rewrite
from opsmith.operators.elementwise_functions import *  # noqa: F403
from opsmith.operators.function import compile as compile
from opsmith.operators.tensor_functions import *  # noqa: F403
from opsmith.operators.ufunc import ufunc as ufunc

__version__ = "0.1.0"
