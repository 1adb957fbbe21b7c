"""Makes this folder an nbgrader course. docs/grading.md says how to use it."""

import os
from pathlib import Path

from gradclinic.authoring.release import release_preprocessors
from gradclinic.classroom.execution import autograde_preprocessors

c = get_config()  # noqa: F821

root = Path(__file__).resolve().parent
# Everything about a class lives in this one folder, which git ignores.
data = root / os.environ.get("GRADCLINIC_DATA", "grading")
(data / "exchange").mkdir(parents=True, exist_ok=True)

c.CourseDirectory.course_id = "gradclinic"
c.CourseDirectory.root = str(root)
c.CourseDirectory.source_directory = "solutions"
c.CourseDirectory.release_directory = "exercises"
c.CourseDirectory.db_url = f"sqlite:///{data / 'gradebook.db'}"
for step in ("submitted", "autograded", "feedback", "solution"):
    c.CourseDirectory[f"{step}_directory"] = os.path.relpath(data / step, root)
# nbgrader would hand out every other file in solutions/, and the .py files hold the answers.
c.CourseDirectory.ignore = ["*.py", "*.pyc", "__pycache__", ".ipynb_checkpoints", "feedback"]

# On a shared server, name a folder that your students can reach.
c.Exchange.root = str(data / "exchange")
c.Exchange.cache = str(data / "cache")
c.ExportPlugin.to = str(data / "grades.csv")

c.GenerateAssignment.preprocessors = release_preprocessors()
c.Autograde.autograde_preprocessors = autograde_preprocessors()
c.OverwriteCells.add_missing_cells = True
c.ExecuteChecks.secret_file = str(data / "secret")
# For one cell, importing torch included. A check has a shorter limit of its own.
c.Execute.timeout = 60
c.Execute.shutdown_kernel = "immediate"
