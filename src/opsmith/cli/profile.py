"""`opsmith profile`."""

import ctypes
import functools
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import opsmith
from opsmith import _core, settings
from opsmith.backends import headers
from opsmith.backends.cpu import loader
from opsmith.build import steps
from opsmith.build.calibration import Samples
from opsmith.build.folder import read_manifest
from opsmith.build.loaded import opened_once
from opsmith.documents import read_bytes
from opsmith.errors import FileError, InvalidValueError, listing
from opsmith.ir.dtypes import as_dtype

_PRECISIONS = {1: "int8", 2: "bfloat16", 4: "float32"}
_Watcher = ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)
_PEAK = """
extern "C" const decltype(&opsmith::multiply_at_peak) opsmith_entry = opsmith::multiply_at_peak;
"""


def _least_time(call: Callable[[], Any], turns: int) -> float:
    times = []
    for _ in range(turns):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _peak(size: int) -> float:
    """Multiply-adds a second on all threads, for factors of this many bytes."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int)
    loop = kind.from_address(loader.load(headers.joined({"peaks.h"}) + _PEAK))
    call = functools.partial(loop, size, 100_000, _core.cpu_features())
    return float(call() / _least_time(call, 20) * settings.num_threads())


@opsmith.compile
def _total(x: Any) -> Any:
    return x.sum()


@functools.cache
def _read_rate(power: int) -> float:
    """Bytes a second, of a buffer of 2**power that is read again and again."""
    buffer = np.ones(2 ** min(max(power, 17), 28) // 4, np.float32)
    return buffer.nbytes / _least_time(lambda: _total(buffer), 8 if power > 23 else 100)


class _Row(NamedTuple):
    seconds: float
    floor: float
    kind: str
    shape: str
    module: str

    def __str__(self) -> str:
        share = f"{self.floor / self.seconds:.0%}" if self.seconds else "-"
        about = f"{self.kind:22}  {self.shape:20}  {self.module}"
        return f"{self.seconds * 1e3:9.3f}  {share:>8}  {about}".rstrip()


def _floor(step: dict[str, Any], shape: list[int], all_weights: int) -> float:
    """The time of its multiply-adds or of its memory traffic, whichever is longer. Weights come
    from wherever all of them fit."""
    products, traffic = (
        sum(factor * math.prod(shape[d] for d in loops) for factor, loops in step[key])
        for key in ("products", "traffic")
    )
    moving = traffic / _read_rate(traffic.bit_length() - 1)
    moving += step["weights"] / _read_rate(all_weights.bit_length() - 1)
    return float(max(moving, products and products / _peak(step["factor_bytes"])))


def _watched(watch: Any, call: Callable[[], Any]) -> dict[int, list[tuple[float, list[int]]]]:
    """The seconds and the loops of each run of each step."""
    runs = defaultdict(list)
    watcher = _Watcher(lambda place, ns, shape, rank: runs[place].append((ns / 1e9, shape[:rank])))
    watch(watcher)
    try:
        call()
    finally:
        watch(None)
    return runs


def _arguments(inputs: dict[str, Any], path: Path | None) -> list[Any]:
    kinds = {name: (as_dtype(x["dtype"]).numpy, len(x["shape"])) for name, x in inputs.items()}
    if path:
        return list(Samples.read(path).of(kinds)[0].values())
    random = np.random.default_rng(0)
    return [
        random.standard_normal(x["shape"]).astype(dtype)
        if dtype.kind in "fV"
        else np.ones(x["shape"], dtype)
        for x, (dtype, _) in zip(inputs.values(), kinds.values(), strict=True)
    ]


def profile(
    folder: Annotated[Path, typer.Argument(help="A model's folder, from `opsmith build`.")],
    inputs: Annotated[
        Path | None,
        typer.Argument(help="A .npz file, as for --calibrate. Its first sample is timed."),
    ] = None,
    operator: Annotated[str | None, typer.Option(help="Which model, if there are several.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling it.")] = 2,
) -> None:
    """Time each step of a built model, against the least that it could take."""
    library, manifest = opsmith.load(folder), read_manifest(folder)
    if steps.FILE not in manifest["files"]:
        raise FileError(f"{folder} has no {steps.FILE}: it is not a model, or must be built again")
    try:
        models = json.loads(read_bytes(folder / steps.FILE, 1 << 30))
    except ValueError as error:
        raise FileError(f"{folder / steps.FILE} is damaged: {error}") from None
    if (name := operator or next(iter(models))) not in models or (len(models) > 1 and not operator):
        raise InvalidValueError(f"--operator is one of {listing(models)}")
    arguments, described = _arguments(models[name]["inputs"], inputs), models[name]["steps"]
    has_state = any(
        x["has_state"] for x in manifest["operators"] if x["name"].endswith(f"::{name}")
    )
    code = opened_once(manifest["library_sha256"], b"")  # it is open already
    watch = getattr(code, f"{manifest['name']}_watch_steps")

    def call() -> None:
        state = {"state": library.new_state()} if has_state else {}
        library[name](*(x.copy() for x in arguments), **state)

    least: dict[int, float] = defaultdict(lambda: math.inf)
    end, calls = time.perf_counter() + seconds, 0
    while (calls := calls + 1) <= 3 or time.perf_counter() < end:
        for place, runs in (last := _watched(watch, call)).items():
            least[place] = min(least[place], sum(own for own, _ in runs))
    all_weights, rows = sum(x["weights"] for x in described.values()), []
    for place, runs in last.items():
        step, shape = described[str(place)], runs[0][1]
        if 0 not in shape:
            floor = sum(_floor(step, loops, all_weights) for _, loops in runs)
            kind = step["kind"] + f", {_PRECISIONS[step['factor_bytes']]}" * bool(step["products"])
            loops = "x".join(str(n) for n in reversed(shape) if n != 1)
            rows.append(_Row(least[place], floor, kind, loops, step["module"]))
    print(f"{'ms':>9}  of floor  {'step':22}  {'loops':20}  module", *rows, "", sep="\n")
    kinds = {row.kind: [x for x in rows if x.kind == row.kind] for row in rows} | {"all": rows}
    totals = (
        _Row(sum(x.seconds for x in own), sum(x.floor for x in own), kind, f"{len(own)} steps", "")
        for kind, own in kinds.items()
    )
    print(*sorted(totals), sep="\n")
    print(f"Each time is the least of {calls - 1} calls, on {settings.num_threads()} thread(s).")
