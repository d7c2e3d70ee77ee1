"""PyTorch's samples of its operators."""

from torch.testing._internal import common_methods_invocations, common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core

__all__ = ["op_db"]

# For each sample, this would look through the whole stack for a test of PyTorch's own.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None
# This would seed the generator inside a body, round each operator that may draw.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
