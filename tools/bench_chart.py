"""Draws a benchmark as SVG: a panel of bars for each test, and a row of panels for each model."""

from collections.abc import Iterator
from html import escape

from bench_results import QUERN, Race, Results, unique

MARGIN, PANEL, LABELS, LONGEST_BAR, ROW = 20, 410, 92, 170, 24
STYLE = """<style>
text { font: 13px system-ui, -apple-system, "Segoe UI", sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .note { fill: #656d76 } .peer { fill: #afb8c1 } .ours { fill: #c2570c }
</style>"""


def text(x: float, y: float, words: str, kind: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}">{escape(words)}</text>'


def panel(race: Race, left: int, top: int) -> Iterator[str]:
    speeds = race.best_speeds()
    yield text(left, top + 14, f"{race.model}, {race.test}", "title")
    for row, (engine, speed) in enumerate(speeds.items(), 1):
        x, y = left + LABELS, top + row * ROW
        width = LONGEST_BAR * speed / max(speeds.values())
        kind = "ours" if engine == QUERN else "peer"
        yield text(left, y + 14, engine)
        yield f'<rect x="{x}" y="{y}" width="{width:.1f}" height="18" rx="2" class="{kind}"/>'
        if engine == QUERN:
            yield text(x + width + 6, y + 14, f"{speed:.1f} ({race.lead():.2f}×)", "title")
        else:
            yield text(x + width + 6, y + 14, f"{speed:.1f}")


def chart(results: Results) -> str:
    races = results.races()
    models, tests = unique(race.model for race in races), unique(race.test for race in races)
    panel_height = (len(races[0].best_speeds()) + 2) * ROW
    notes = MARGIN + len(models) * panel_height
    width, height = 2 * (MARGIN + PANEL), notes + 18 + MARGIN
    caption = "Tokens a second, with each peer at its best setting."
    shapes = [
        shape
        for race in races
        for shape in panel(
            race,
            left=MARGIN + tests.index(race.test) * PANEL,
            top=MARGIN + models.index(race.model) * panel_height,
        )
    ]
    size = f'width="{width}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">',
        f"<title>{caption}</title>",
        STYLE,
        f'<rect {size} rx="6" fill="#fff"/>',
        *shapes,
        text(MARGIN, notes, caption, "note"),
        text(MARGIN, notes + 18, results.conditions() + ".", "note"),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
