"""Variants: the bytes that a kernel's code is specialised for, as in native/kernel/launch.h."""

from collections.abc import Iterable
from enum import IntEnum

GENERAL_BYTES = 4  # the form, two more that it defines, and whether indices have 64 bits
_SINGLE_STEPS, _TILE_STEPS = 4, 16  # of one element each, as in native/runtime/schedules.h


class Form(IntEnum):
    FLAT, TILED, RESIDENT, STREAMED, ACROSS, PRODUCT, ATTENDING, WGMMA, SCATTER = range(9)


def for_maps(width: int, steps: int, tiled: bool) -> list[bytes]:
    """General variants that serve every call of an elementwise kernel."""
    shapes = {1: _SINGLE_STEPS} | {width: steps}
    flat = [(Form.FLAT, *shape, 0) for shape in shapes.items()]
    tiles = [(Form.TILED, own, _TILE_STEPS // own, 0) for own in shapes]
    return list(map(bytes, (*flat[::-1], (Form.FLAT, 1, shapes[1], 1), *tiles * tiled)))


def for_folds(width: int, steps: int, scans: bool) -> list[bytes]:
    """And those of a reduction or a scan."""
    along = [(form, width, steps, 0) for form in (Form.RESIDENT, Form.STREAMED)[scans:]]
    across = [(Form.ACROSS, 1, steps, wide) for wide in (0, 1)]
    return list(map(bytes, (*along, *across, (Form.STREAMED, 1, steps, 1))))


def for_scatters() -> list[bytes]:
    return [bytes((Form.SCATTER, 1, 1, wide)) for wide in (0, 1)]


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
            f"{entry_name(variant)}(const __grid_constant__ Argument p) {{ run<{schedule}>(p); }}",
        ]
    return "\n".join([template, "namespace opsmith {", *lines, "}", ""])
