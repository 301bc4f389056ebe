"""Panels of horizontal bars as SVG, two abreast, each on a scale of its own."""

from html import escape

_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH = 440, 185, 205
_ROW_HEIGHT, _TITLE_HEIGHT, _MARGIN = 24, 44, 12
_STRONG, _MUTED = "#1f6feb", "#9aa4af"


def bar_chart(panels, *, highlighted):
    """`panels` maps each title to its values by label."""
    panel_height = _TITLE_HEIGHT + _ROW_HEIGHT * max(map(len, panels.values()))
    width, height = 2 * _PANEL_WIDTH + _MARGIN, -(-len(panels) // 2) * panel_height + _MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for place, (title, values) in enumerate(panels.items()):
        lines.append(f'<g transform="translate({_MARGIN + place % 2 * _PANEL_WIDTH} {place // 2 * panel_height})">')
        lines += [*_panel(title, values, highlighted), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(title, values, highlighted):
    yield f'<text x="{_LABEL_WIDTH}" y="{_TITLE_HEIGHT - 12}" font-weight="bold">{escape(title)}</text>'
    for row, (label, value) in enumerate(values.items()):
        top, length = _TITLE_HEIGHT + row * _ROW_HEIGHT, round(_BAR_WIDTH * value / max(values.values()))
        colour = _STRONG if label in highlighted else _MUTED
        yield f'<text x="{_LABEL_WIDTH - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{length}" height="17" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + length + 6}" y="{top + 13}">{value:.3g}</text>'
