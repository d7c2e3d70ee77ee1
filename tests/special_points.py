"""PyTorch's samples of its operators, with their floats moved to where derivatives jump or fail."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as trees
from torch_samples import op_db

from opsmith.operators.definition import with_parameters

inf = torch.inf
# Their results are not a function of their arguments, or they need a GPU.
LEFT_OUT = ("empty", "new_empty", "resize", "jiterator")
OPERATORS = [x for x in op_db if not x.name.startswith(LEFT_OUT)]
KNEES = (-3, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, 6, 20)


def _drawn(*values):
    """One stream of choices, so operands of one shape differ."""

    def fill(x, generator):
        picks = torch.randint(len(values), x.shape, generator=generator)
        return torch.tensor(values, dtype=x.dtype)[picks]

    return fill


def _sprinkled(*values):
    def fill(x, generator):
        is_kept = torch.rand(x.shape, generator=generator) < 0.7
        return torch.where(is_kept, x, _drawn(*values)(x, generator))

    return fill


def _rows(x, generator):
    """Constant rows, of which every other is zero."""
    if not x.dim() or not x.numel():
        return x
    rows = x[..., :1].clone(memory_format=torch.contiguous_format)
    rows.view(-1)[::2] = 0
    return rows.expand_as(x)


POINTS = {
    "zeros": _drawn(0),
    "ones": _drawn(1),
    "ties": _drawn(-1, 0, 1),
    "bits": _drawn(0, 1),
    "knees": _drawn(*KNEES),
    "equal": lambda x, _: _drawn(*KNEES)(x, torch.Generator().manual_seed(1)),
    "rows": _rows,
    "some zeros": _sprinkled(0),
    "masked": _sprinkled(-inf),
    "infinite": _sprinkled(inf, -inf, 0),
}
INFINITE = ("masked", "infinite")


@dataclass
class Call:
    """A function of a sample's tensors alone."""

    name: str
    body: Any
    tensors: list[torch.Tensor]

    def points(self):
        """PyTorch crashes on an infinite grid."""
        return [x for x in POINTS if x not in INFINITE or "grid_sample" not in self.name]

    def at(self, point):
        generator = torch.Generator().manual_seed(0)

        def moved(x):
            if not (x.is_floating_point() or x.is_complex()):
                return x
            return POINTS[point](x.detach(), generator).clone().requires_grad_(x.requires_grad)

        return list(map(moved, self.tensors))


def call_of(info, sample):
    """A factory gets a tensor that it does not read."""
    leaves, structure = trees.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tensors = [leaves[k] for k in places] or [torch.zeros(1)]
    if any(x.layout != torch.strided for x in tensors):
        return None
    options = [None if k in places else x for k, x in enumerate(leaves)]

    def body(*tensors):
        given = dict(enumerate(options)) | dict(zip(places, tensors, strict=False))
        first, args, kwargs = trees.tree_unflatten(given.values(), structure)
        return tuple(trees.tree_leaves(info.op(first, *args, **kwargs)))

    with_parameters(body, [f"x{k}" for k in range(len(tensors))], ())
    shown = trees.tree_map_only(torch.Tensor, lambda x: list(x.shape), leaves)
    return Call(f"{info.full_name}{trees.tree_unflatten(shown, structure)}", body, tensors)


def calls(info, most, dtype=torch.float64):
    """Up to `most` of an operator's samples, evenly spread over them all."""
    if dtype not in info.supported_dtypes("cpu"):
        return []
    tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=tracked), 400)
    found = [x for sample in samples if (x := call_of(info, sample))]
    found = [x for x in found if all(tensor.numel() < 20_000 for tensor in x.tensors)]
    return found[::-1][:: -(-len(found) // most) or 1]


def differentiated(body, tensors):
    """The results, a cotangent for each, and the gradients. None where PyTorch has none."""
    with contextlib.suppress(RuntimeError, ValueError):
        results, generator = body(*tensors), torch.Generator().manual_seed(0)
        seeds = [
            (torch.rand(x.shape, generator=generator) + 0.5).to(x.dtype)
            for x in map(torch.as_tensor, results)
        ]
        tracked = [k for k, x in enumerate(results) if getattr(x, "requires_grad", False)]
        inputs = [x for x in tensors if x.requires_grad]
        pairs = ([both[k] for k in tracked] for both in (results, seeds))
        outputs, cotangents = pairs
        found = torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
        return results, seeds, found
    return None
