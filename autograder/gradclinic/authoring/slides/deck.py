"""Reads a deck's Markdown into slides, without building it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from mdit_py_plugins.colon_fence import colon_fence_plugin

from ..executed import figure_cells
from ..layout import Course

FEWEST_SLIDES, MOST_SLIDES = 12, 20
CODE = ("python", "{setup}")
RESULTS = ("output", "error")

_MARKDOWN = MarkdownIt().use(colon_fence_plugin)


@dataclass(frozen=True)
class Block:
    """A fenced block, such as `python` or `{notes} 2`, with the line of its opening fence."""

    kind: str
    argument: str
    text: str
    line: int


@dataclass(frozen=True)
class Slide:
    title: str
    line: int
    blocks: list[Block] = field(default_factory=list)

    @property
    def minutes(self) -> float:
        """How long its notes plan for it, or 0 unless it has exactly one set of timed notes."""
        notes = [block for block in self.blocks if block.kind == "{notes}"]
        if len(notes) != 1 or not notes[0].text.strip():
            return 0
        timing = re.fullmatch(r"(\d+(?:\.\d+)?) min", notes[0].argument)
        return float(timing[1]) if timing else 0


@dataclass(frozen=True)
class Deck:
    module: str
    path: Path
    slides: list[Slide]

    @property
    def title(self) -> str:
        return self.slides[0].title

    @property
    def minutes(self) -> float:
        return sum(slide.minutes for slide in self.slides)

    @property
    def figures(self) -> list[str]:
        return [block.argument for block in self.blocks("{lesson-figure}")]

    def blocks(self, *kinds: str) -> list[Block]:
        return [b for slide in self.slides for b in slide.blocks if not kinds or b.kind in kinds]


def deck_path(course: Course, module: str) -> Path:
    return course.root / "slides" / f"{module}.md"


def read_deck(course: Course, module: str) -> Deck:
    path = deck_path(course, module)
    if not path.is_file():
        raise ValueError(f"{path} is missing. docs/slides.md says how to write a deck.")
    text = path.read_text("utf-8-sig")
    if not text.startswith("# "):
        raise ValueError(f"{path} must begin with the lesson's title, after a #.")
    slides: list[Slide] = []
    for part in _parts(text):
        if isinstance(part, Slide):
            slides.append(part)
        else:
            slides[-1].blocks.append(part)
    return Deck(module, path, slides)


def faults(course: Course, deck: Deck) -> list[str]:
    """What would spoil the built deck, each with its line."""
    found = [
        (slide.line, "give this slide one `:::{notes} 2 min` block, with its own minutes")
        for slide in deck.slides
        if not slide.minutes
    ]
    figures = figure_cells(course, deck.module)
    for block in deck.blocks():
        if block.kind == "{lesson-figure}" and block.argument not in figures:
            known = ", ".join(figures) or "none"
            found.append((block.line, f"the lesson has no figure {block.argument!r}, only {known}"))
        if not block.kind.startswith("{") and block.kind not in (*CODE, *RESULTS, "text"):
            found.append((block.line, "mark this block as python, output, error or text"))
    return [f"{deck.path}:{line}: {fault}." for line, fault in sorted(found)]


def _parts(text: str, lines_above: int = 0) -> Iterator[Slide | Block]:
    tokens = _MARKDOWN.parse(text)
    for index, token in enumerate(tokens):
        line = lines_above + (token.map[0] + 1 if token.map else 0)
        if token.type == "heading_open":
            yield Slide(tokens[index + 1].content, line)
        elif token.type in ("fence", "colon_fence"):
            kind, _, argument = token.info.strip().partition(" ")
            yield Block(kind, argument.strip(), token.content, line)
            if token.type == "colon_fence":
                yield from _parts(token.content, line)
