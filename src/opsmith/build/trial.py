"""Runs a model's new library on its example input, and compares the results with PyTorch's."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opsmith.backends.cpu import targets
from opsmith.build.loading import load
from opsmith.build.platforms import Platform
from opsmith.build.precision import Narrowing
from opsmith.build.weights import Share
from opsmith.errors import InvalidValueError, OpsmithError
from opsmith.ir.structural import Array
from opsmith.passes.panels import KINDS

if TYPE_CHECKING:
    from opsmith.frameworks.torch.exported import Model


_MOST_SAMPLES = 8
# The relative error that rounding leaves in a product's factors.
_LEVELS = {"float32": 0, "bfloat16": 2**-8, "int8": 2**-5}


def _runs_here(platform: Platform) -> bool:
    is_host = platform.machine == os.uname().machine and not platform.musl
    return is_host and platform.isas[0] in targets.runnable()


class Trial(NamedTuple):
    operator: str
    model: "Model"
    tolerance: float | None
    narrowing: Narrowing

    def _results(self, folder: Path, inputs: dict[str, Array]) -> dict[str, Array]:
        """Under the names that `Reference.run` gives."""
        file, library = self.model.file, load(folder)
        state: dict[str, Any] = {"state": library.new_state()} if self.model.held else {}
        results = library[self.operator](*inputs.values(), **state)
        results = results if isinstance(results, tuple) else (results,)
        found = {f"result {k}": np.asarray(x) for k, x in enumerate(results)}
        found |= {f"the input {name}": x for name, x in inputs.items()}
        for name in file.written_buffers:
            start, offset = file.start_of(name), self.model.held[file.targets[name]]
            memory = np.asarray(state["state"])
            found[f"the buffer {name}"] = np.ndarray(start.shape, start.dtype, memory, offset)
        return found

    def run(self, folder: Path, platform: Platform, shares: Sequence[Share]) -> str:
        """Says how it went, unless it fails."""
        from opsmith.frameworks.torch.archives import brief
        from opsmith.frameworks.torch.program_files import array_of, tensor_of

        file = self.model.file
        if not _runs_here(platform):
            return f"{file.path} was not tried, as this machine cannot run {platform}"
        samples = self.narrowing.samples
        try:
            calls = [file.source.example(file.sizes.shapes(file.sizes.example))]
            if samples:
                own = samples.of(
                    {name: (array_of(x).dtype, x.dim()) for name, x in calls[0].items()}
                )
                own = own[:: -(-len(own) // _MOST_SAMPLES)]
                calls = [{name: tensor_of(x) for name, x in sample.items()} for sample in own]
            expected = list(map(file.source.run, calls))
        except OpsmithError:
            raise
        except Exception as error:
            return f"{file.path} was not tried, as PyTorch fails on its example: {brief(error)}"
        errors = [self._error(folder, shares, *own) for own in zip(calls, expected, strict=True)]
        where, how = "its example", f"{errors[0]:.2g}"
        if samples:
            where = f"{len(errors)} of its calibration inputs"
            how = f"{np.mean(errors):.2g} on average and {max(errors):.2g} at most"
        return f"{file.path}: on {where}, results differ from PyTorch's by {how}, relatively"

    def _error(self, folder: Path, shares: Sequence[Share], inputs: Any, wanted: Any) -> float:
        from opsmith.frameworks.torch.program_files import array_of, tensor_of
        from opsmith.frameworks.torch.reference import Rounding, compare

        file = self.model.file
        tried = "a calibration input" if self.narrowing.samples else "the example input"
        try:
            arrays = self._results(folder, {name: array_of(x) for name, x in inputs.items()})
        except OpsmithError as error:
            raise InvalidValueError(
                f"{file.path}: its library fails on {tried}, so is not kept: {error}"
            ) from None
        found = {name: tensor_of(x) for name, x in arrays.items()}
        rounded = [share for share in shares if share.error]
        level = max([_LEVELS[self.narrowing.precision], *(x.error for x in rounded)])
        rounding = Rounding(level, any(KINDS[x.kind].bits for x in rounded))
        name, off, bound = compare(found, wanted, file.source, inputs, rounding, self.tolerance)
        if off > bound:
            how = f"by {off:.2g} of its norm, where the bound is {bound:.2g}"
            how = how if math.isfinite(off) else "in which elements are finite, or in its type"
            remedy = (
                "--keep, wider --weights or --precision" if level else "--strict, and no --winograd"
            )
            raise InvalidValueError(
                f"{file.path}: on {tried}, {name} differs from PyTorch's {how}, so the "
                f"library is not kept. Try {remedy}, or accept the difference with --tolerance"
            )
        return off
