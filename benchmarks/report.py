"""Turns the kernels' results into the manual's tables and the README's chart."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Result:
    workload: Workload
    threads: int
    ratio: float  # the fastest peer's time over ours
    share: float  # the floor over our time


def _table(first: str, rows: dict[str, list[str]], threads: list[int]) -> Iterator[str]:
    yield f"\n| {first} | " + " | ".join(f"{n} core{'s' * (n > 1)}" for n in threads) + " |"
    yield "|---" * (1 + len(threads)) + "|"
    yield from (f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items())


def tables(results: list[Result]) -> str:
    threads = list(dict.fromkeys(result.threads for result in results))
    workloads, ratios, families = defaultdict(list), defaultdict(list), defaultdict(list)
    for result in results:
        workloads[result.workload.name].append(f"{result.ratio:.2f}x, {result.share:.0%}")
        family = result.workload.family + ", extra" * (result.workload not in WORKLOADS)
        ratios[family, result.threads].append(result.ratio)
    for (family, _), found in ratios.items():
        families[family].append(f"{statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")
    return "\n".join([*_table("work", families, threads), *_table("workload", workloads, threads)])


def chart(results: list[Result]) -> str:
    """A bar for each standard workload, on the fewest cores that were timed."""
    threads = min(result.threads for result in results)
    shown = [r for r in results if r.threads == threads and r.workload in WORKLOADS]
    colours = {"elementwise": "#2f6fb0", "reduction": "#2e8b6a", "matmul": "#c2702a"}
    left, top, pitch, unit = 210, 44, 15, 440 / max(1, *(r.ratio for r in shown))
    bottom = top + pitch * len(shown)
    title = (
        f"Speed against the fastest peer of each workload, on {threads} core{'s' * (threads > 1)}"
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="18" font-size="14" font-weight="bold">{title}</text>',
    ]
    for row, result in enumerate(shown):
        y, width = top + row * pitch, result.ratio * unit
        colour = colours[result.workload.family]
        parts += [
            f'<text x="{left - 6}" y="{y + 10}" text-anchor="end">{result.workload.name}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="12" fill="{colour}"/>',
            f'<text x="{left + max(width, unit) + 4:.1f}" y="{y + 10}">{result.ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.1f} {top - 4}V{bottom}" stroke="black" stroke-dasharray="3 2"/>',
        f'<text x="{left + unit:.1f}" y="{top - 8}" text-anchor="middle">the fastest peer</text>',
    ]
    return "\n".join([*parts, "</svg>", ""])
