"""Turns the kernels' results into the manual's tables and the README's chart."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from charts import COLOURS, Bar, bar_chart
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
    colours = dict(zip(("elementwise", "reduction", "matmul"), COLOURS, strict=True))
    bars = [Bar(r.workload.name, r.ratio, colours[r.workload.family]) for r in shown]
    return bar_chart(
        "Speed against the fastest peer of each workload", threads, "the fastest peer", bars
    )
