"""The Sphinx extension that gives decks their directives, formulas and highlighted code."""

from __future__ import annotations

from html import escape
from typing import ClassVar

from docutils import nodes
from pygments import highlight  # type: ignore[import-untyped]
from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]
from pygments.lexers import PythonLexer, TextLexer  # type: ignore[import-untyped]
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx_revealjs.nodes import revealjs_section  # type: ignore[import-untyped]

from .formulas import formula_svg

_LOG = logging.getLogger(__name__)


def figure_file(module: str, name: str) -> str:
    return f"figures/{module}/{name}.png"


class Box(SphinxDirective):
    """Wraps its content in a div that the theme styles. A fragment waits for a key press."""

    has_content = True
    CLASSES: ClassVar[dict[str, str]] = {
        "ask": "ask",
        "answer": "answer fragment",
        "later": "later fragment",
        "columns": "columns",
        "column": "column",
    }

    def run(self) -> list[nodes.Node]:
        opening = _html(f'<div class="{self.CLASSES[self.name]}">')
        return [opening, *self.parse_content_to_nodes(), _html("</div>")]


class Notes(SphinxDirective):
    has_content = True
    required_arguments = 2  # "2 min"

    def run(self) -> list[nodes.Node]:
        minutes = float(self.arguments[0])
        pace = revealjs_section()
        pace["data-timing"] = round(60 * minutes)  # drives the speaker view's pacing clock
        opening = _html(f'<aside class="notes"><p><b>{minutes:g} min</b></p>')
        return [pace, opening, *self.parse_content_to_nodes(), _html("</aside>")]


class LessonFigure(SphinxDirective):
    has_content = True
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        if not self.content:
            raise self.error("Describe the figure inside its block, for those who cannot see it.")
        file = escape(figure_file(self.env.docname, self.arguments[0]))
        description = escape(" ".join(self.content))
        return [_html(f'<div class="picture"><img src="{file}" alt="{description}"></div>')]


class Setup(SphinxDirective):
    has_content = True

    def run(self) -> list[nodes.Node]:
        return []


def _html(text: str) -> nodes.raw:
    return nodes.raw("", text, format="html")


def _draw_formulas(app: Sphinx, page: nodes.document) -> None:
    for node in [*page.findall(nodes.math), *page.findall(nodes.math_block)]:
        display = isinstance(node, nodes.math_block)
        try:
            svg = formula_svg(node.astext(), display)
        except ValueError as error:
            _LOG.warning("Matplotlib cannot draw this formula: %s", error, location=node)
            svg = ""
        node.parent.replace(node, _html(f'<div class="display">{svg}</div>' if display else svg))


def _colour_code(app: Sphinx, page: nodes.document) -> None:
    for node in list(page.findall(nodes.literal_block)):
        language = node.get("language", "text")
        formatter = HtmlFormatter(
            cssclass=f"listing {language}",
            hl_lines=node.get("highlight_args", {}).get("hl_lines", []),
        )
        lexer = PythonLexer() if language == "python" else TextLexer()
        node.parent.replace(node, _html(highlight(node.astext(), lexer, formatter)))


def setup(app: Sphinx) -> None:
    for name in Box.CLASSES:
        app.add_directive(name, Box)
    app.add_directive("notes", Notes)
    app.add_directive("lesson-figure", LessonFigure)
    app.add_directive("setup", Setup)
    app.connect("doctree-read", _draw_formulas)
    app.connect("doctree-read", _colour_code)
