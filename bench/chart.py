"""Draws speed-ups as SVG: a strip for each group, and a dot for each workload."""

import math
from html import escape
from statistics import geometric_mean

WIDTH, LEFT, RIGHT, TOP, STRIP = 760, 150, 690, 64, 30
WIN, LOSS, INK, GRID = "#2b6cb0", "#d9480f", "#1a202c", "#dde2e8"


def label(x: float, y: float, text: str, anchor: str, weight: str = "normal") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}">'
        f"{escape(text)}</text>"
    )


def draw(title: str, groups: dict[str, list[float]]) -> str:
    ratios = [ratio for group in groups.values() for ratio in group]
    lowest = min(-1, math.floor(math.log2(min(ratios))))
    highest = max(1, math.ceil(math.log2(max(ratios))))
    bottom = TOP + STRIP * len(groups)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    legend = "A dot is a workload, orange where Tessera is slower. Bars are geometric means."
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 32}" {style}>',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        label(16, 24, title, "start", "bold"),
        label(16, 44, legend, "start"),
    ]
    for power in range(lowest, highest + 1):
        x, colour = x_of(2**power), GRID if power else INK
        parts.append(f'<path d="M{x:.0f} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(
            label(x, bottom + 18, f"{2**power}x" if power >= 0 else f"1/{2**-power}", "middle")
        )

    for strip, (name, group) in enumerate(groups.items()):
        middle = TOP + STRIP * strip + STRIP // 2
        dots = {WIN: "", LOSS: ""}
        for i, ratio in enumerate(group):
            spread = (i * 0.618 + 0.5) % 1 - 0.5  # Steps of the golden ratio fill a strip evenly.
            y = middle + spread * (STRIP - 12)
            dots[WIN if ratio >= 1 else LOSS] += f"M{x_of(ratio):.0f} {y:.0f}h0"
        size = 6 if len(ratios) < 400 else 3
        parts += [
            f'<path d="{path}" stroke="{colour}" stroke-width="{size}" stroke-linecap="round"'
            ' opacity="0.7"/>'
            for colour, path in dots.items()
            if path
        ]
        mean = geometric_mean(group)
        parts += [
            f'<path d="M{x_of(mean):.0f} {middle - 12}v24" stroke="{INK}" stroke-width="3"/>',
            label(LEFT - 12, middle + 4, f"{name} ({len(group):,})", "end"),
            label(WIDTH - 16, middle + 4, f"{mean:.1f}x", "end", "bold"),
        ]
    return "\n".join([*parts, "</svg>\n"])
