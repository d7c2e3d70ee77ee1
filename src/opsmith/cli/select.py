"""`opsmith trace` and `opsmith select`."""

import runpy
import sys
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Annotated

import typer

from opsmith.errors import InvalidValueError, suggestion
from opsmith.selection.keys import parse_key
from opsmith.selection.recording import record
from opsmith.selection.selection import Demand, Selection

select_app = typer.Typer(help="Combine and question selection files.", no_args_is_help=True)
Output = Annotated[Path, typer.Option("--output", "-o", help="The selection file to write.")]


def merged(files: Sequence[Path]) -> Selection:
    """Says which files select nothing, for those may have been cut short."""
    selections = list(map(Selection.load, files))
    for file, selection in zip(files, selections, strict=True):
        if not (selection.operators or selection.include_all_operators):
            print(f"warning: {file} lists no operator", file=sys.stderr)
    return reduce(or_, selections)


def trace(
    output: Output,
    script: Path,
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.")] = None,
) -> None:
    """Run a script, and record the operators that it uses."""
    if not script.is_file():
        raise InvalidValueError(f"{script}: no such file")
    output = output.absolute()  # the script may change directory
    if not output.parent.is_dir():
        raise InvalidValueError(f"{output.parent}: no such folder")
    sys.argv = [str(script), *(arguments or [])]
    sys.path.insert(0, str(script.resolve().parent))
    with record(script.name) as recording:
        try:
            runpy.run_path(str(script.absolute()), run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                print(f"{script} failed, so {output} is not written", file=sys.stderr)
                raise
    recording.selection.save(output)
    print(f"recorded {len(recording.selection.operators)} operator(s) in {output}", file=sys.stderr)


@select_app.command()
def merge(files: list[Path], output: Output) -> None:
    """Write one selection that keeps all that the files keep."""
    merged(files).save(output)


@select_app.command()
def explain(file: Path, name: str) -> None:
    """Say whether an operator is kept, and which models asked for it."""
    selection = Selection.load(file)
    if "::" not in name:
        spellings = (f"{known.partition('::')[0]}::{name}" for known in selection.operators)
        name = next(filter(Demand(selection).entries, spellings), name)
    if not selection.is_operator_selected(name):
        others = [known for known in selection.operators if known.partition(".")[0] == name]
        hint = f" These overloads are: {', '.join(others)}." if others else ""
        print(f"{name} is not selected.{hint or suggestion(name, selection.operators)}")
        return
    role = (
        "a root, so it is exported"
        if selection.is_root_operator(name)
        else "reached only through other operators"
    )
    training = "" if selection.is_operator_selected_for_training(name) else "not "
    print(f"{name} is selected: {role}; {training}used for training")
    if selection.include_all_operators:
        print("  the file includes all operators")
    for listed, entry in Demand(selection).entries(name).items():
        models = ", ".join(entry.debug_info or selection.debug_info or ()) or "no named model"
        print(
            f"  {'' if listed == name else f'as an overload of {listed}, '}asked for by: {models}"
        )
    needs = Demand(selection).needs(name)
    for key in sorted(needs.keys):
        tensors = ", ".join(f"{tensor.dtype} ({tensor.rank}-d)" for tensor in parse_key(key))
        print(f"  key {key}: {tensors or 'no tensors'}")
    if needs.dtypes != frozenset():
        print(f"  dtypes: {', '.join(sorted(needs.dtypes or ['all']))}")
