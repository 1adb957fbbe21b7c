from __future__ import annotations

import shutil
from typing import Annotated

import typer
from sphinx.cmd.build import build_main

from ..layout import Course, find_course
from .links import broken_links
from .sources import write_sources


def build_site(course: Course, quick: bool) -> None:
    source, site = course.root / "build" / "site-source", course.root / "build" / "site"
    for folder in (source, site):
        shutil.rmtree(folder, ignore_errors=True)
    write_sources(course, source, quick)
    if build_main([str(source), str(site), "-q", "-W", "-d", str(source / ".doctrees")]):
        raise ValueError("Sphinx found the faults above.")
    if broken := broken_links(site):
        raise ValueError("\n".join(["These links lead nowhere:", *broken]))
    typer.echo(f"Open {site / 'index.html'}")


def main(
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the training runs.")] = False,
) -> None:
    """Build the course site into build/site."""
    try:
        build_site(find_course(), quick)
    except (ValueError, OSError) as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
