"""What a library exports for a `.pt2` model."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from opsmith.build.declared import Declared, declared_operators, declared_variants_of
from opsmith.build.exports import Contents, choose
from opsmith.errors import InvalidValueError
from opsmith.frontend.promotion import TORCH
from opsmith.operators.function import Function
from opsmith.selection.selection import Selection


def choose_model(
    path: Path, declared: Mapping[str, Declared], strict: bool
) -> tuple[Contents, Selection]:
    """Its `forward`, and the operators that it uses. It may use those that are `declared`."""
    if find_spec("torch") is None:
        raise InvalidValueError(f"{path}: reading it needs PyTorch; install opsmith[torch]")
    from opsmith.frameworks.torch import exported, registration

    for operator in declared_operators(declared):
        registration.register(operator)
    model = exported.Model(path, strict)
    forward = Selection.from_names(["opsmith::forward"], training=False)
    contents = choose(declared_variants_of(Function(model.function())), forward, False, TORCH)
    return contents, Selection.from_names(model.operator_names, training=False)
