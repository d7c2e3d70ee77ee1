"""Variants: the bytes that a kernel's code is specialised for. launch.h defines them."""

from collections.abc import Iterable
from enum import IntEnum

from opsmith.native_tables import constant, enumeration

LAUNCH = "launch.h"
BYTES, MODES = enumeration("VariantByte", LAUNCH), enumeration("Mode", LAUNCH)
GENERAL_BYTES = BYTES["GeneralBytes"]
_STRATEGIES = enumeration("Strategy", LAUNCH)
# A thread's steps of one element each: in a flat kernel, and over a tile.
_SINGLE_STEPS = constant("kSingleSteps", LAUNCH)
_TILE_STEPS = constant("kTileSide", LAUNCH) ** 2 // constant("kBlockThreads", LAUNCH)


class Strategy(IntEnum):
    FLAT, TILED = _STRATEGIES["Flat"], _STRATEGIES["Tiled"]
    RESIDENT, STREAMED = _STRATEGIES["Resident"], _STRATEGIES["Streamed"]
    ACROSS, SCATTER, HOPPER = _STRATEGIES["Across"], _STRATEGIES["Scatter"], _STRATEGIES["Hopper"]
    HOPPER_ATTENTION = _STRATEGIES["HopperAttention"]
    TRITON_MATMUL, TRITON_ATTENTION = _STRATEGIES["TritonMatmul"], _STRATEGIES["TritonAttention"]


def for_maps(width: int, steps: int, tiled: bool) -> list[bytes]:
    """General variants that serve every call of an elementwise kernel."""
    shapes = {1: _SINGLE_STEPS} | {width: steps}
    flat = [(Strategy.FLAT, *shape, 0) for shape in shapes.items()]
    tiles = [(Strategy.TILED, own, _TILE_STEPS // own, 0) for own in shapes]
    return list(map(bytes, (*flat[::-1], (Strategy.FLAT, 1, shapes[1], 1), *tiles * tiled)))


def for_folds(width: int, steps: int, scans: bool) -> list[bytes]:
    """And those of a reduction or a scan."""
    along = [(kind, width, steps, 0) for kind in (Strategy.RESIDENT, Strategy.STREAMED)[scans:]]
    across = [(Strategy.ACROSS, 1, steps, wide) for wide in (0, 1)]
    return list(map(bytes, (*along, *across, (Strategy.STREAMED, 1, steps, 1))))


def for_scatters() -> list[bytes]:
    return [bytes((Strategy.SCATTER, 1, 1, wide)) for wide in (0, 1)]


def entry_name(variant: bytes) -> str:
    strategy, width, _, wide = variant[:GENERAL_BYTES]
    return f"{Strategy(strategy).name.lower()}_{width}{'_wide' * wide}"


def instantiated(template: str, variants: Iterable[bytes]) -> str:
    """A whole source, from one that defines `run`."""
    lines = []
    for variant in variants:
        schedule = f"Schedule<{', '.join(map(str, variant))}>"
        # Left to itself, the compiler saves registers here by starting its loads one by one.
        blocks = ", 4" * (variant[0] == Strategy.ACROSS and len(variant) > GENERAL_BYTES)
        lines += [
            f'extern "C" __global__ void __launch_bounds__((kThreadsOf<{schedule}>){blocks})',
            f"{entry_name(variant)}(const __grid_constant__ Argument p) {{",
            f"  await_earlier_kernels(), run<{schedule}>(p);",
            "}",
        ]
    return "\n".join([template, "namespace opsmith {", *lines, "}", ""])
