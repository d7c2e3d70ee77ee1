"""The commands, and how their errors are shown."""

import sys

import typer

from opsmith.cli import build, machine, profile, schema, select, show
from opsmith.errors import OpsmithError

app = typer.Typer(
    help="opsmith, the operator compiler.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(show.show)
app.command()(schema.schema)
app.command(context_settings={"allow_interspersed_args": False})(select.trace)
app.add_typer(select.select_app, name="select")
app.command()(build.build)
app.command()(profile.profile)
app.command()(machine.doctor)
app.add_typer(machine.cache_app, name="cache")


def main() -> None:
    try:
        app(prog_name="opsmith")
    except (OpsmithError, OSError) as error:
        sys.exit(f"error: {error}")
