"""Builds decks into a folder of pages that can be copied anywhere and opened offline."""

from __future__ import annotations

import io
import shutil
import tempfile
from pathlib import Path

import matplotlib
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

from ..executed import lesson_figures
from ..layout import Course
from .deck import Deck, deck_path, faults, read_deck
from .markup import figure_file

# The code font is the one in the figures. The text font comes with reveal.js.
_FONT_FILES = ("DejaVuSansMono.ttf", "DejaVuSansMono-Bold.ttf", "LICENSE_DEJAVU")


def build_pages(course: Course, decks: list[Deck], out: Path, cache: Path) -> None:
    """Write `<module>.html` for each deck, and an index of all the decks now in `out`."""
    if found := [fault for deck in decks for fault in faults(course, deck)]:
        raise ValueError("\n".join(found))
    for deck in decks:
        for name, png in lesson_figures(course, deck.module, deck.figures, cache).items():
            path = out / figure_file(deck.module, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png)
    _run_sphinx(course, [deck.module for deck in decks], out)
    for name in _FONT_FILES:
        font = Path(matplotlib.get_data_path(), "fonts", "ttf", name)
        shutil.copyfile(font, out / "_static" / name)


def _run_sphinx(course: Course, modules: list[str], out: Path) -> None:
    listed = [
        read_deck(course, module)
        for module in course.modules
        if deck_path(course, module).is_file()
        and (module in modules or (out / f"{module}.html").is_file())
    ]
    settings = {
        "root_doc": modules[0],
        "include_patterns": [f"{module}.md" for module in modules],
        "html_context": {"decks": listed},
    }
    source, warnings = course.root / "slides", io.StringIO()
    with tempfile.TemporaryDirectory() as trees, patch_docutils(source), docutils_namespace():
        sphinx = Sphinx(source, source, out, trees, "revealjs", settings, None, warnings)
        sphinx.build(force_all=True)
    if warnings.getvalue():
        raise ValueError(warnings.getvalue().strip())
