"""Refuses a build that would serve fewer sizes than its export declares."""

import math
from collections.abc import Callable

from opsmith.errors import TraceError
from opsmith.frameworks.torch.declared_sizes import Sample, Shapes
from opsmith.frameworks.torch.program_files import ProgramFile
from opsmith.frameworks.torch.reference import Tensors, compare

_MOST_RUNS = 2  # of PyTorch, for each place that is in doubt
_GROWTH, _SMALL = 64, 1 << 16  # limit their inputs: times the example's elements, or elements


def _narrowed(file: ProgramFile, sample: Sample, place: str) -> TraceError:
    return TraceError(
        f"{file.path}: {place} narrows a dynamic size, so the library could not serve "
        f"{file.sizes.describe(sample)}, which the export allows. Export the model with that size "
        "fixed or with tighter bounds, or replace that operator"
    )


class _Witness:
    """Asks PyTorch whether the model works at some sizes. Many that it declares fail there too."""

    def __init__(self, file: ProgramFile) -> None:
        self._file, self._asked = file, list[str]()
        self._most = max(_SMALL, _GROWTH * self._elements(file.sizes.example))

    def _elements(self, sample: Sample) -> int:
        return sum(map(math.prod, self._file.sizes.shapes(sample).values()))

    def results(self, sample: Sample, place: str) -> tuple[Tensors, Tensors] | None:
        """The inputs and the results."""
        if self._asked.count(place) >= _MOST_RUNS or self._elements(sample) > self._most:
            return None
        self._asked.append(place)
        inputs = self._file.source.example(self._file.sizes.shapes(sample))
        try:
            return inputs, self._file.source.run(inputs)
        except Exception:
            return None


def check_decomposition(file: ProgramFile) -> None:
    """A decomposition may hold only for sizes like the example's. Most of its guards are harmless,
    such as those about strides, so the results decide."""
    witness, decomposed = _Witness(file), file.source._replace(program=file.program)
    for sample in file.samples if file.sizes.assumptions else ():
        place = file.sizes.broken_assumption(sample)
        if not (place and (known := witness.results(sample, place))):
            continue
        inputs, wanted = known
        try:
            _, error, bound = compare(decomposed.run(inputs), wanted, file.source, inputs)
        except Exception:
            raise _narrowed(file, sample, place) from None
        if error > bound:
            raise _narrowed(file, sample, place)


def check_served(
    file: ProgramFile, obstacle: Callable[[Shapes], tuple[str | None, bool] | None]
) -> None:
    """`obstacle` gives what refuses some shapes: its place if that is known, and whether it is a
    check that PyTorch may make too."""
    witness = _Witness(file)
    for sample in file.samples:
        if found := obstacle(file.sizes.shapes(sample)):
            place = found[0] or file.sizes.broken_assumption(sample) or "a guard of the export"
            if not found[1] or witness.results(sample, place):
                raise _narrowed(file, sample, place)
