"""Draws the manual's charts."""

from typing import NamedTuple

COLOURS, GREY = ("#2f6fb0", "#2e8b6a", "#c2702a"), "#b8b8b8"


class Bar(NamedTuple):
    label: str
    ratio: float
    colour: str


def bar_chart(title: str, threads: int, baseline: str, bars: list[Bar]) -> str:
    """As SVG, with a line at a ratio of 1."""
    left, top, pitch, unit = 210, 44, 15, 440 / max(1, *(bar.ratio for bar in bars))
    bottom = top + pitch * len(bars)
    title += f", on {threads} core{'s' * (threads > 1)}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="18" font-size="14" font-weight="bold">{title}</text>',
    ]
    for row, (label, ratio, colour) in enumerate(bars):
        y, width = top + row * pitch, ratio * unit
        parts += [
            f'<text x="{left - 6}" y="{y + 10}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="12" fill="{colour}"/>',
            f'<text x="{left + max(width, unit) + 4:.1f}" y="{y + 10}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.1f} {top - 4}V{bottom}" stroke="black" stroke-dasharray="3 2"/>',
        f'<text x="{left + unit:.1f}" y="{top - 8}" text-anchor="middle">{baseline}</text>',
    ]
    return "\n".join([*parts, "</svg>", ""])
