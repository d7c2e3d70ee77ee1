"""Turns PyTorch's graph over vectors into one over single elements, for an elementwise body."""

import operator

import torch
from torch import fx

from opsmith.errors import TraceError
from opsmith.frameworks.torch.importer import SYMBOLIC, name_of
from opsmith.frontend.tracing.trace import located
from opsmith.library.library import aten
from opsmith.library.names import runners_of

LENGTH = 2  # of the vector that stands for an array
_SHAPES: list[list[int]] = [[], [0], [LENGTH]]  # an unused result may be empty
_KEEP_SHAPES = """_to_copy clone alias detach lift_fresh_copy scalar_tensor full_like zeros_like
    ones_like empty_like fill complex callback checked _assert_tensor_metadata""".split()
# Where each has its sizes.
_SIZED = {"full": 0, "zeros": 0, "ones": 0, "new_full": 1, "new_zeros": 1, "new_ones": 1}


def _is_pointwise(node: fx.Node) -> bool:
    runner = runners_of(aten()).get(getattr(node.target, "name", str)())
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or bool(runner and runner.kernels.body().elementwise)


def _only_passes_on(node: fx.Node) -> bool:
    is_number = isinstance(node.meta.get("val"), SYMBOLIC) and not name_of(node.target)
    return is_number or node.target is operator.getitem or name_of(node.target) in _KEEP_SHAPES


def make_elementwise(nodes: list[fx.Node]) -> bool:
    """Drops their sizes. False if one reads other elements, or if none computes anything: such a
    function may be about shapes, as `atleast_1d` is."""
    for node in nodes:
        if name_of(node.target) == "expand" and node.args[1] in _SHAPES:
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
        elif (place := _SIZED.get(name_of(node.target))) is not None and node.args[
            place
        ] in _SHAPES:
            node.update_arg(place, [])
        elif not (_is_pointwise(node) or _only_passes_on(node)):
            return False
    return any(_is_pointwise(x) and name_of(x.target) != "clone" for x in nodes)


def refusal(name: str) -> TraceError:
    return TraceError(located(f"{name} is not elementwise here; use ops.compile"))
