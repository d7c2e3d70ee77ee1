"""Variants: the bytes that a kernel's code is specialised for. `include/launch.h` lists them."""

from collections.abc import Iterable
from enum import IntEnum

GENERAL_BYTES = 4  # the form, two more that it defines, and whether indices have 64 bits
_SINGLE_STEPS, _TILE_STEPS = 4, 16  # of one element each, as in native/schedules.h


class Form(IntEnum):
    FLAT, TILED, RESIDENT, STREAMED, ACROSS, PRODUCT, ATTENDING = range(7)


def for_maps(width: int, steps: int, tiled: bool) -> list[bytes]:
    """General variants that serve every call of an elementwise kernel."""
    shapes = {1: _SINGLE_STEPS} | {width: steps}
    flat = [(Form.FLAT, *shape, wide) for shape in shapes.items() for wide in (0, 1)]
    tiles = [(Form.TILED, own, _TILE_STEPS // own, 0) for own in shapes]
    return list(map(bytes, (*flat, *tiles * tiled)))


def for_folds(width: int, steps: int, scans: bool) -> list[bytes]:
    """And those of a reduction or a scan."""
    shapes = dict.fromkeys([(Form.STREAMED, width), (Form.ACROSS, width), (Form.ACROSS, 1)])
    rounds = [(*shape, steps, wide) for shape in shapes for wide in (0, 1)]
    return list(map(bytes, (*rounds, *[(Form.RESIDENT, width, steps, 0)] * (not scans))))


def entry_name(variant: bytes) -> str:
    form, width, _, wide = variant[:GENERAL_BYTES]
    return f"{Form(form).name.lower()}_{width}{'_wide' * wide}"


def instantiated(template: str, variants: Iterable[bytes]) -> str:
    """A whole source, from one that defines `run`."""
    lines = []
    for variant in variants:
        schedule = f"Schedule<{', '.join(map(str, variant))}>"
        lines += [
            f'extern "C" __global__ void __launch_bounds__((kThreadsOf<{schedule}>))',
            f"{entry_name(variant)}(const Argument p) {{ run<{schedule}>(p); }}",
        ]
    return "\n".join([template, "namespace opsmith {", *lines, "}", ""])
