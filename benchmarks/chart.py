"""A bar chart of speeds, as SVG."""

from html import escape

LEFT, BARS, BAR, GAP = 200, 380, 16, 14


def draw(rows: dict[str, dict[str, float]]) -> str:
    """Each row has every program's speed. Its fastest bar takes the whole width."""
    parts = [f'<text x="{LEFT}" y="22">Tokens a second, scaled to the fastest in each row</text>']
    y = 38
    for label, speeds in rows.items():
        parts.append(f'<text x="{LEFT - 10}" y="{y + 12}" text-anchor="end">{escape(label)}</text>')
        for name, speed in speeds.items():
            width = round(BARS * speed / max(speeds.values()))
            colour = "#0b7285" if name.startswith("Ringlet") else "#6c757d"
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="14" fill="{colour}"/>')
            parts.append(
                f'<text x="{LEFT + width + 6}" y="{y + 12}" fill="{colour}">{escape(name)} {speed:.1f}</text>'
            )
            y += BAR
        y += GAP
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {y}" font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect width="780" height="{y}" fill="white"/>', *parts, "</svg>\n"])
