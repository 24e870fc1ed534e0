"""A bar chart of speed ratios, as SVG."""

from html import escape

LEFT, BARS, ROW = 290, 330, 40


def draw(rows: list[tuple[str, float, float]]) -> str:
    """Each row is a label, Ringlet's speed and llama.cpp's. llama.cpp's bar has one length throughout."""
    unit, height = BARS / max(1, *(ours / theirs for _, ours, theirs in rows)), 44 + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="780" height="{height}" fill="white"/>',
        f'<text x="{LEFT}" y="22">Tokens a second, scaled to llama.cpp in each row</text>',
    ]
    for index, (label, ours, theirs) in enumerate(rows):
        top = 38 + ROW * index
        parts.append(f'<text x="{LEFT - 10}" y="{top + 20}" text-anchor="end">{escape(label)}</text>')
        for y, ratio, colour, text in (
            (top, ours / theirs, "#0b7285", f"Ringlet {ours:.1f} ({ours / theirs:.1f}x)"),
            (top + 16, 1, "#868e96", f"llama.cpp {theirs:.1f}"),
        ):
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{unit * ratio:.0f}" height="14" fill="{colour}"/>')
            parts.append(
                f'<text x="{LEFT + unit * ratio + 6:.0f}" y="{y + 12}" fill="{colour}">{text}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])
