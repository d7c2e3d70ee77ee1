"""Runs a model's new library on an example, and compares the results with the right ones."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opsmith.backends.cpu import targets
from opsmith.build.loading import BuiltLibrary
from opsmith.build.platforms import Platform
from opsmith.build.precision import Narrowing
from opsmith.build.weights import Share
from opsmith.errors import InvalidValueError, OpsmithError
from opsmith.ir.structural import Array
from opsmith.models.model import Example, Model, NoExample, Rounding
from opsmith.passes.panels import KINDS

_MOST_SAMPLES = 8
# The relative error that rounding leaves in a product's factors.
_LEVELS = {"float32": 0, "bfloat16": 2**-8, "int8": 2**-5}


def _runs_here(platform: Platform) -> bool:
    return platform.is_host and platform.isas[0] in targets.runnable()


class Trial(NamedTuple):
    operator: str
    model: Model
    tolerance: float | None
    narrowing: Narrowing

    def _results(self, folder: Path, inputs: dict[str, Array]) -> dict[str, Array]:
        """Under the names that `Example.compare` takes."""
        library = BuiltLibrary(folder)
        state: dict[str, Any] = (
            {"state": vars(library)["new_state"]()} if self.model.has_state else {}
        )
        results = library[self.operator](*inputs.values(), **state)
        results = results if isinstance(results, tuple) else (results,)
        found = {f"result {k}": np.asarray(x) for k, x in enumerate(results)}
        found |= {f"the input {name}": x for name, x in inputs.items()}
        buffers = self.model.written_buffers(np.asarray(state["state"])) if state else {}
        found |= {f"the buffer {name}": x for name, x in buffers.items()}
        return found

    def run(self, folder: Path, platform: Platform, shares: Sequence[Share]) -> str:
        """Says how it went, unless it fails."""
        model, samples = self.model, self.narrowing.samples
        if not _runs_here(platform):
            return f"{model.path} was not tried, as this machine cannot run {platform}"
        try:
            calls = [model.example_inputs()]
            if samples:
                own = samples.of({name: (x.dtype, x.ndim) for name, x in calls[0].items()})
                calls = own[:: -(-len(own) // _MOST_SAMPLES)]
            examples = list(map(model.example, calls))
        except NoExample as reason:
            return f"{model.path} was not tried, as {reason}"
        errors = [self._error(folder, shares, *own) for own in zip(calls, examples, strict=True)]
        where, how = "its example", f"{errors[0]:.2g}"
        if samples:
            where = f"{len(errors)} of its calibration inputs"
            how = f"{np.mean(errors):.2g} on average and {max(errors):.2g} at most"
        oracle = examples[0].oracle
        return f"{model.path}: on {where}, results differ from {oracle}'s by {how}, relatively"

    def _error(
        self, folder: Path, shares: Sequence[Share], inputs: dict[str, Array], example: Example
    ) -> float:
        path = self.model.path
        tried = "a calibration input" if self.narrowing.samples else "the example input"
        try:
            found = self._results(folder, inputs)
        except OpsmithError as error:
            raise InvalidValueError(
                f"{path}: its library fails on {tried}, so is not kept: {error}"
            ) from None
        rounded = [share for share in shares if share.error]
        level = max([_LEVELS[self.narrowing.precision], *(x.error for x in rounded)])
        rounding = Rounding(level, any(KINDS[x.kind].bits for x in rounded))
        name, off, bound = example.compare(found, rounding, self.tolerance)
        if off > bound:
            how = f"by {off:.2g} of its norm, where the bound is {bound:.2g}"
            how = how if math.isfinite(off) else "in which elements are finite, or in its type"
            remedy = (
                "--keep, wider --weights or --precision" if level else "--strict, and no --winograd"
            )
            raise InvalidValueError(
                f"{path}: on {tried}, {name} differs from {example.oracle}'s {how}, so the "
                f"library is not kept. Try {remedy}, or accept the difference with --tolerance"
            )
        return off
