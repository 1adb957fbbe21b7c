"""Grades one mixed class with `gradclinic grade` and with plain nbgrader, and compares them.

python benchmarks/grade_speed.py                      # 60 submissions, side by side
python benchmarks/grade_speed.py --alone 60 600       # whether time and memory stay flat
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from nbgrader.api import Gradebook

from gradclinic.authoring.layout import Course, find_course
from gradclinic.classroom import samples

MODULE = "04_optimizer_steps"


@dataclass
class Measurement:
    seconds: float
    grader_cpu_seconds: float
    grader_mb: float
    largest_mb: float  # of any one process


def write_class(course: Course, folder: Path, size: int) -> dict[str, float]:
    """No two notebooks are alike, so no two are graded on the same data."""
    deserved = {}
    for number in range(size):
        student = f"sample-{number:04}"
        sample = samples.sample(course, MODULE, samples.mixed(number))
        sample.notebook["cells"].insert(2, samples.code_cell(f"import math\nnumber = {number}"))
        (folder / student / MODULE).mkdir(parents=True)
        (folder / student / MODULE / f"{MODULE}.ipynb").write_bytes(samples.saved(sample.notebook))
        deserved[student] = sample.score
    return deserved


def measure(folder: Path, *command: str) -> Measurement:
    measured, started = Measurement(0, 0, 0, 0), time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-m", *command], cwd=folder, stdout=log, stderr=log)
        while True:
            with suppress(psutil.Error):
                measured.grader_cpu_seconds = sum(process.cpu_times()[:2])
                sizes = [p.memory_info().rss / 2**20 for p in (process, *process.children(True))]
                measured.grader_mb = max(measured.grader_mb, sizes[0])
                measured.largest_mb = max(measured.largest_mb, *sizes)
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.5)
                break
        if status:
            log.seek(0)
            sys.exit(log.read())
    measured.seconds = time.monotonic() - started
    return measured


def scores(gradebook: Path) -> dict[str, float]:
    with Gradebook(f"sqlite:///{gradebook}") as book:
        return {each.student_id: each.score for each in book.assignment_submissions(MODULE)}


def with_gradclinic(course: Course, folder: Path) -> tuple[Measurement, dict[str, float]]:
    arguments = [str(folder / "submitted"), "--assignment", MODULE, "--data", str(folder / "data")]
    return measure(course.root, "gradclinic", "grade", *arguments), scores(
        folder / "data/gradebook.db"
    )


def with_nbgrader(course: Course, folder: Path) -> tuple[Measurement, dict[str, float]]:
    """No nbgrader_config.py: every setting is nbgrader's default."""
    (folder / "source" / MODULE).mkdir(parents=True)
    shutil.copy(course.solutions(MODULE), folder / "source" / MODULE)
    measure(folder, "nbgrader", "generate_assignment", MODULE)
    return measure(folder, "nbgrader", "autograde", MODULE), scores(folder / "gradebook.db")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sizes", nargs="*", type=int, default=[60], help="submissions in the class")
    parser.add_argument("--alone", action="store_true", help="leave plain nbgrader out")
    options = parser.parse_args()
    os.environ["GRADCLINIC_DEVICE"] = "cpu"
    course = find_course()
    graders = {"gradclinic grade": with_gradclinic, "nbgrader autograde": with_nbgrader}
    print(f"{MODULE} on {os.cpu_count()} cores, start-up included")
    print(
        f"{'':20}{'class':>6}{'seconds':>9}{'s each':>8}{'grader CPU s':>14}"
        f"{'grader MB':>11}{'largest MB':>12}  scores"
    )
    wrong = False
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            deserved, seconds = write_class(course, Path(name, "submitted"), size), []
            for label, grade in list(graders.items())[: 1 if options.alone else 2]:
                cost, given = grade(course, Path(name))
                wrong |= given != deserved
                seconds.append(cost.seconds)
                print(
                    f"{label:20}{size:6}{cost.seconds:9.1f}{cost.seconds / size:8.2f}"
                    f"{cost.grader_cpu_seconds:14.1f}{cost.grader_mb:11.0f}{cost.largest_mb:12.0f}"
                    f"  {'all as deserved' if given == deserved else 'WRONG'}",
                    flush=True,
                )
            if not options.alone:
                print(f"gradclinic grade has {seconds[1] / seconds[0]:.1f} times the throughput.")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
