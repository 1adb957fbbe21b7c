import re
import shutil
import subprocess
import sys

from support import COURSE

CASE = COURSE.root / "autograder/tests/diagnosis/cases/gan_one_forward_two_steps/broken.py"


def test_the_readmes_finding_is_what_explain_prints(tmp_path):
    shutil.copy(CASE, tmp_path / "train.py")
    command = [sys.executable, "-m", "gradclinic", "explain", "train.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    readme = (COURSE.root / "README.md").read_text("utf-8")
    [shown] = re.findall(r"\$ gradclinic explain train\.py\n(.*?)```", readme, re.DOTALL)
    assert printed.endswith(shown)
