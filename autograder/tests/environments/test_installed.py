"""The package as people install it, in a new environment outside the clone: `make test-install`.

The install from git takes the last commit, not the working tree.
"""

import csv
import os
import subprocess
import sys

import nbformat
import pytest
from support import COURSE, source_of

from gradclinic.authoring.layout import Course

pytestmark = pytest.mark.install
MODULE = "04_optimizer_steps"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def succeed(*command, cwd):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_learn_explain_and_grade(tmp_path, origin):
    address = f"git+file://localhost{COURSE.root}"
    if origin == "wheel":
        succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", COURSE.root, cwd=tmp_path)
        address = next(tmp_path.glob("*.whl")).as_uri()
    succeed(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    gradclinic = tmp_path / "env" / "bin" / "gradclinic"
    install = (gradclinic.with_name("pip"), "install", "-c", COURSE.root / "constraints.txt")
    succeed(*install, f"gradclinic @ {address}", cwd=tmp_path)

    succeed(gradclinic, "init", "mine", cwd=tmp_path)
    handed_out = Course(tmp_path / "mine").exercises(MODULE)
    assert handed_out.read_bytes() == COURSE.exercises(MODULE).read_bytes()
    assert not (tmp_path / "mine" / "solutions").exists()
    notebook = nbformat.read(handed_out, as_version=4)
    answer = next(cell for cell in notebook.cells if cell.id == "gan_turns")
    answer.source = source_of("gan_turns").solution.code
    nbformat.write(notebook, handed_out)
    assert "passed" in succeed(gradclinic, "check", "gan_turns", handed_out, cwd=tmp_path)

    script = "import torch\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()"
    (tmp_path / "train.py").write_text(script)
    explained = run(gradclinic, "explain", "train.py", cwd=tmp_path)
    assert explained.returncode == 1 and "train.py:3" in explained.stderr

    succeed(gradclinic, "init", "class", "--instructor", cwd=tmp_path)
    (tmp_path / "uploads" / "sample-1").mkdir(parents=True)
    handed_out.rename(tmp_path / "uploads" / "sample-1" / "work.ipynb")
    grade = (gradclinic, "grade", tmp_path / "uploads", "--assignment", MODULE)
    [advice] = run(*grade, cwd=tmp_path / "class").stderr.splitlines()
    assert advice.endswith(f'pip install "gradclinic[instructor] @ {address}"')

    succeed(*install, f"gradclinic[instructor] @ {address}", cwd=tmp_path)
    succeed(*grade, cwd=tmp_path / "class")
    with open(tmp_path / "class" / "grading" / "grades.csv", encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert (row["status"], float(row["score"])) == ("graded", 10)
    succeed(gradclinic, "bundle", "bundles", cwd=tmp_path)
    succeed(gradclinic, "doctor", cwd=tmp_path)
