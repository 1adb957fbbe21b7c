"""The `gradclinic grade` command. It imports the rest when it runs, to keep `--help` quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def grade(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="A zip from Canvas or Moodle, or a folder with one sub-folder for each student.",
        ),
    ],
    assignment: Annotated[str, typer.Option(help="The module, such as 04_optimizer_steps.")],
    data: Annotated[
        Path | None, typer.Option(help="Where results go (the course's grading/).")
    ] = None,
    roster: Annotated[Path | None, typer.Option(help="A CSV file that lists the class.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Submissions at once (one a core).")
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for each exercise (10).")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda (cpu).")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Grade on this dask.distributed cluster.")
    ] = None,
) -> None:
    """Grade a class. Run it again to resume, or to take in changes. Exits with 2 on misuse."""
    # Optional for jsonschema, of no use to notebooks, and more than a second to import.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    from .session import Request, grade_class

    grade_class(Request(source, assignment, data, roster, jobs, timeout, device, scheduler))
