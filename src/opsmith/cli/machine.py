"""`opsmith doctor` and `opsmith cache`: what this machine has."""

import os
import platform
import shlex
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

import opsmith
from opsmith import settings
from opsmith.backends import cache
from opsmith.backends.cpu import targets
from opsmith.backends.cpu.compiler import find_compiler
from opsmith.cli import gpu_trial
from opsmith.errors import OpsmithError

cache_app = typer.Typer(invoke_without_command=True)


def _cache_summary() -> str:
    folder, files = settings.cache_dir(), cache.entries()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    warning = "" if nearest.is_dir() and os.access(nearest, os.W_OK) else " (not writable)"
    size = sum(map(cache.size_of, files))
    return f"{folder}{warning}: {len(files)} entries, {size / 1e6:.2f} MB"


def doctor() -> None:
    """Report the compiler, CPU features and GPU, and check that a kernel runs on each."""
    rows = {
        "opsmith": opsmith.__version__,
        "Python": f"{platform.python_version()}, NumPy {np.__version__}",
        "CPU": f"{platform.machine()}: {', '.join(target.name for target in targets.runnable())}",
        "kernels": f"{targets.host().name}, on up to {settings.num_threads()} thread(s)",
        "cache": _cache_summary(),
    }
    works = False
    try:
        compiler = find_compiler()
        version = compiler.run("--version").partition("\n")[0]
        rows["compiler"] = f"{shlex.join(compiler.command)}: {version}"
        x = np.linspace(-1, 1, 19)
        works = np.allclose(opsmith.exp(x), np.exp(x))
        rows["test kernel"] = "ok" if works else "wrong result"
    except OpsmithError as error:
        rows["problem"] = str(error)
    rows["GPU"], gpu_works = gpu_trial.report()
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*row)
    Console(markup=False, emoji=False).print(table)
    raise typer.Exit(0 if works and gpu_works else 1)


@cache_app.callback()
def inspect(
    context: typer.Context,
    wipe: Annotated[bool, typer.Option("--clear", help="The same as `cache clear`.")] = False,
) -> None:
    """Show where compiled kernels are kept, and their size."""
    if wipe:
        clear()
    elif context.invoked_subcommand is None:
        print(_cache_summary())


@cache_app.command()
def clear() -> None:
    """Delete the compiled kernels and models. Other files in the folder stay."""
    removed = 0
    for file in cache.entries():
        try:
            cache.remove(file)
            removed += 1
        except PermissionError as error:  # as on Windows, for a kernel that a process has loaded
            print(f"kept {file.name}: {error.strerror}")
    print(f"removed {removed} entries from {settings.cache_dir()}")
