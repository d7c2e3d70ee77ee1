"""Measures built libraries: their sizes, and their speed beside the just-in-time kernels.

`--full` also builds every built-in operator, which takes long.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torchgen
from torchgen.gen import parse_native_yaml
from worker import medians

import opsmith as ops
from opsmith.schema.catalog import Catalog

TEN = "add.out mul.out sub.out div.out relu sigmoid tanh exp gelu clamp".split()


@ops.ufunc
def swiglu(x, gate, *, beta=1.0):
    return x * gate * ops.sigmoid(beta * gate)


@ops.compile
def norm(x, gain, bias):
    return ops.layer_norm(x, gain, bias)


@ops.compile
def dense(x, w, b):
    return ops.gelu(x @ w + b)


def build(folder: Path, selection: ops.Selection, *sources: str) -> int:
    selection.save(path := folder.with_suffix(".yaml"))
    command = [sys.executable, "-m", "opsmith", "build", *sources, "--select", path, "-o", folder]
    subprocess.run(command, check=True, capture_output=True)
    return (folder / "libops.so").stat().st_size


def float32(names: list[str]) -> ops.Selection:
    flags = {"is_used_for_training": False, "include_all_overloads": False}
    operators = dict.fromkeys(names, flags)
    return ops.Selection.from_dict({"operators": operators, "kernel_metadata": {"all": ["Float"]}})


def sizes(folder: Path) -> None:
    print("\n| library, three x86 paths | bytes |\n|---|---|")
    print(
        f"| swiglu in float32 | {build(folder / 'one', float32(['opsmith::swiglu']), __file__):,} |"
    )
    ten = build(folder / "ten", float32([f"aten::{name}" for name in TEN]))
    print(f"| ten built-in operators in float32 | {ten:,} |")
    if "--full" in sys.argv:
        full = build(folder / "full", ops.Selection.all())
        print(f"| every built-in operator | {full:,}; the ten are {ten / full:.1%} of it |")


def speed(folder: Path) -> None:
    def array(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)

    calls = {
        swiglu: (array(1 << 22), array(1 << 22)),
        norm: (array(4096, 768), array(768), array(768)),
        dense: (array(128, 384), array(384, 1536), array(1536)),
    }
    with ops.record() as recording:
        wanted = [operator(*arrays) for operator, arrays in calls.items()]
    build(folder / "speed", recording.selection, __file__)
    library = ops.load(folder / "speed")
    print("\n| operator | just in time, us | built, through ops.load |\n|---|---|---|")
    for (operator, arrays), expected in zip(calls.items(), wanted, strict=True):
        built = library[operator.__name__]
        np.testing.assert_array_equal(built(*arrays), expected)
        jit, ahead = medians([partial(operator, *arrays), partial(built, *arrays)])
        print(f"| {operator.__name__} | {jit * 1e6:.0f} | {ahead / jit:.2f}x |")


def schemas() -> None:
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    start = time.perf_counter()
    Catalog(path).checked()
    middle = time.perf_counter()
    parse_native_yaml(str(path), str(path.with_name("tags.yaml")))
    ours, theirs = middle - start, time.perf_counter() - middle
    print(
        f"\nReading native_functions.yaml takes {ours:.2f} s, {ours / theirs:.2f}x torchgen's time"
    )


if __name__ == "__main__":
    schemas()
    with tempfile.TemporaryDirectory() as work:
        speed(Path(work))
        sizes(Path(work))
