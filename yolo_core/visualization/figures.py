"""Encoding of matplotlib figures."""

import io
import warnings

from matplotlib.figure import Figure


def render_png(figure: Figure, dpi: int = 100) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a class name may use a script that the font lacks
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
