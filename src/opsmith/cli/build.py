"""`opsmith build`."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from opsmith.build import builder
from opsmith.build.declared import check_sources, declared_variants
from opsmith.build.exports import Export, choose
from opsmith.build.folder import check_replaceable
from opsmith.build.interface import workspace_bytes
from opsmith.build.models import Models, Options, choose_models, is_model
from opsmith.build.platforms import Platform, find_platform
from opsmith.build.precision import PRECISIONS, Narrowing
from opsmith.build.sharing import Sharing
from opsmith.cli.schema import Base
from opsmith.cli.select import merged
from opsmith.errors import InvalidValueError, listing
from opsmith.frontend.tracing.promotion import NUMPY, TORCH
from opsmith.ir.dtypes import as_dtype
from opsmith.passes.panels import KINDS
from opsmith.selection.selection import Selection

_TARGETS = (
    "x86_64, sse2, avx2, avx512, native or aarch64, with -linux, -musl, -windows or -macos after "
    "it for another system; wasm32; cortex-m4 or cortex-m55; cuda or cuda-sm_XX."
)


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling")

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and total > 40 and done % (total // 10) == 0:
                print(f"compiled {done} of {total}", file=sys.stderr)

        yield show


def build(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    sources: Annotated[
        list[Path] | None,
        typer.Argument(help="Python files, schema files and their C++ headers, or models."),
    ] = None,
    select: Annotated[list[Path] | None, typer.Option(help="A selection file; may repeat.")] = None,
    name: Annotated[str, typer.Option(help="Names the files and starts every symbol.")] = "ops",
    target: Annotated[str | None, typer.Option(help=_TARGETS)] = None,
    dtypes: Annotated[
        str | None, typer.Option(help="Such as float32,int64, for operators with no kernel keys.")
    ] = None,
    base: Base = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Only warn of operators that no source defines.")
    ] = False,
    torch: Annotated[
        bool, typer.Option("--torch", help="Register the operators with PyTorch when loaded there.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Compile a model as `strict=True` would.")
    ] = False,
    weights: Annotated[
        str | None, typer.Option(help=f"Store a model's matrices as {', '.join(KINDS)}.")
    ] = None,
    winograd: Annotated[
        bool,
        typer.Option(
            "--winograd",
            help="Make a model's 3x3 convolutions quicker and less precise: an extreme pixel "
            "then spoils its neighbours.",
        ),
    ] = False,
    share: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A buffer that the models write in common; may repeat."),
    ] = None,
    separate: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A buffer of which each model has its own; may repeat."),
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE=NAME", help="Names a dynamic size, as in x_dim0=batch."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="How far a model may be off on its example, relatively."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help=f"Compute a model's products in {', '.join(PRECISIONS)}.")
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.npz", help="An array for each input, with samples along a new first axis."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Modules that stay wider than the others; may repeat."
        ),
    ] = None,
    capacity: Annotated[
        int | None, typer.Option(min=8, help="The most tokens that a model of transformers takes.")
    ] = None,
    sequences: Annotated[
        int | None, typer.Option(min=2, help="How many conversations a decoder's state holds.")
    ] = None,
) -> None:
    """Build a standalone library of the selected operators."""
    builder.check_name(name)
    models = [path for path in sources or [] if is_model(path)]
    check_sources([path for path in sources or [] if path not in models])
    gc.set_threshold(100_000)  # graphs mostly live to the end, so looking for garbage is a waste
    atexit.register(gc.freeze)  # and so is a last look, as Python exits
    platform = find_platform(target)
    if torch and (platform.gpus or not platform.is_linux):
        raise InvalidValueError(
            "--torch is for Linux. It does not go with wasm32, cortex-m or cuda"
        )
    only = None if dtypes is None else [as_dtype(text.strip()) for text in dtypes.split(",")]
    check_replaceable(output)
    if models and (select or dtypes or torch or platform.gpus):
        raise InvalidValueError(
            "a model is built alone: not with --select, --dtypes, --torch or cuda"
        )
    if strict and not models:
        raise InvalidValueError("--strict is for a model; give an operator `strict=True`")
    for_models: dict[str, object] = {
        "weights": weights,
        "winograd": winograd or None,
        "tolerance": tolerance,
    }
    for_models |= {"share": share, "separate": separate, "dim": dim, "capacity": capacity}
    for_models |= {
        "precision": precision,
        "calibrate": calibrate,
        "keep": keep,
        "sequences": sequences,
    }
    if not models and (given := [flag for flag, x in for_models.items() if x is not None]):
        raise InvalidValueError(f"--{given[0]} is for a model, and no source is one")
    if weights is not None and weights not in KINDS:
        raise InvalidValueError(f"--weights is one of {', '.join(KINDS)}, not {weights!r}")
    if winograd and (strict or platform.is_bare or weights not in (None, "float32")):
        raise InvalidValueError("--winograd does not go with --strict, small --weights or cortex-m")
    if weights == "int4" and platform.is_bare:
        raise InvalidValueError("a microcontroller's weights have at least 8 bits; use int8")
    narrowing = Narrowing.of(precision, calibrate, keep or (), weights, platform)
    if narrowing.precision != "float32" and (strict or winograd):
        raise InvalidValueError(f"--precision {precision} does not go with --strict or --winograd")
    selection = merged(select) if select else Selection.all()
    roots = (entry for entry in selection.operators.values() if entry.is_root_operator)
    if not (selection.include_all_operators or any(roots)):
        raise InvalidValueError(
            f"{listing(select or ())}: no root operator is selected, so the library would be "
            "empty. List one a line, such as aten::add.out, or record them with `opsmith trace`"
        )
    declared = declared_variants([path for path in sources or [] if path not in models], base)
    used: Models | None
    if models:
        print(f"reading {', '.join(map(str, models))}", file=sys.stderr)
        sharing = Sharing(share or (), separate or ())
        kind = KINDS.get(weights or "")
        options = Options(
            strict, kind, winograd, sharing, dim or (), tolerance, narrowing, capacity, sequences
        )
        contents, used = choose_models(models, declared, options, platform.device)
    elif sources and not select and all(item.built_in for item in declared.values()):
        raise InvalidValueError(
            "the sources declare no operator of ops.ufunc, ops.compile, ops.jit or a schema"
        )
    else:
        promotion, used = TORCH if torch else NUMPY, None
        contents = choose(declared, selection, allow_missing, promotion, platform.device, only)
    for warning in contents.warnings:
        print(f"warning: {warning}", file=sys.stderr)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too cleans up
    try:
        with _progress() as progress:
            report = builder.build(name, platform, contents.exports, output, progress, torch, used)
    except KeyboardInterrupt:
        print(f"interrupted; {output} is as it was", file=sys.stderr)
        raise
    _print_sizes(report, platform, contents.exports, used)
    for line in report.trials:
        print(line, file=sys.stderr)


def _print_sizes(
    report: builder.Report, platform: Platform, exports: Sequence[Export], used: Models | None
) -> None:
    blank = "-" if platform.gpus else "shared"  # device code is among the constants
    width = max([8, *(len(operator) for operator, _, _ in report.rows)])
    print(f"{'bytes':>9}  {'operator':{width}}  signature")
    for operator, signature, size in report.rows:
        print(f"{f'{size:,}' if size else blank:>9}  {operator:{width}}  {signature}")
    for kind, size in report.kernels.most_common() if used else ():
        print(f"{size:>9,}    of that, {kind}")
    runtime = report.footprint.runtime.copy()
    del runtime["weights"]
    print(f"{runtime.total():>9,}  runtime, tables and constants")
    for part, size in (+runtime).most_common():
        print(f"{size:>9,}    of that, {part}")
    code = runtime.total() + report.kernels.total()
    size = code if platform.is_bare else report.library.stat().st_size
    print(f"{size:>9,}  {report.library}, for {platform}")
    for kind, size, error, worst in report.weights:
        errors = f", off by {error:.2%}, and by {worst:.2%} in the worst matrix" * (worst > 0)
        print(f"{size:>9,}  weights in {kind}{errors}")
    if used and used.state.size:
        print(f"{used.state.size:>9,}  each state")
    if platform.is_bare:
        print(f"{report.footprint.stack:>9,}  of stack at most")
        for export in (x for x in exports if workspace_bytes(x)):
            print(f"{workspace_bytes(export):>9,}  of workspace at most, for {export.function}")
        if names := report.footprint.outside_functions:
            print(f"warning: it calls {', '.join(names)}, so link your libm", file=sys.stderr)
