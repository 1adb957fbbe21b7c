"""Draws TeX formulas as inline SVG, which needs no script, font or network."""

from __future__ import annotations

from html import escape

from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath

_EM = 100
_COMMANDS = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}


def formula_svg(tex: str, display: bool = False) -> str:
    """The formula in the colour and size of the text around it, on that text's baseline."""
    tex = " ".join(tex.split())
    drawn = tex.replace(r"\frac", r"\dfrac") if display else tex
    font = FontProperties(math_fontfamily="stix")
    outline = TextPath((0, 0), f"${drawn}$", size=_EM * 1.08, prop=font)
    strokes = []
    for points, code in outline.iter_segments(simplify=False):
        pairs = " ".join(f"{x:.1f} {-y:.1f}" for x, y in points.reshape(-1, 2))
        strokes.append("Z" if code == Path.CLOSEPOLY else _COMMANDS[code] + pairs)
    box = outline.get_extents().padded(3)
    return (
        f'<svg class="formula" role="img" aria-label="{escape(tex)}" '
        f'viewBox="{box.x0:.1f} {-box.y1:.1f} {box.width:.1f} {box.height:.1f}" '
        f'style="width:{box.width / _EM:.2f}em;height:{box.height / _EM:.2f}em;'
        f'vertical-align:{box.y0 / _EM:.2f}em"><path fill="currentColor" d="{"".join(strokes)}"/>'
        "</svg>"
    )
