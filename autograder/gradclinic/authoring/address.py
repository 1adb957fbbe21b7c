"""The repository's public address, which only its owner knows, and the links made from it."""

from __future__ import annotations

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from .layout import Course

_GITHUB = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")
_GIT_URL = re.compile(r"(https?|ssh|file)://[\w.~%+:@/-]+")
_BADGE = "https://colab.research.google.com/assets/colab-badge.svg"


@dataclass(frozen=True)
class Address:
    repository: str = ""
    branch: str = "main"

    def colab_link(self, path: Path) -> str | None:
        """For a notebook's path in the repository. Colab opens only what is on GitHub."""
        if github := _GITHUB.fullmatch(self.repository):
            place = f"{github[1]}/blob/{self.branch}/{path.as_posix()}"
            return f"https://colab.research.google.com/github/{place}"
        return None

    def colab_badge(self, path: Path) -> str:
        link = self.colab_link(path)
        return f"[![Open in Colab]({_BADGE})]({link})" if link else ""


def read_address(course: Course) -> Address:
    """From `[tool.gradclinic]` in pyproject.toml, unless the environment says otherwise."""
    file = course.root / "pyproject.toml"
    project = tomllib.loads(file.read_text("utf-8-sig")) if file.exists() else {}
    settings = project.get("tool", {}).get("gradclinic", {})
    repository = os.environ.get("GRADCLINIC_REPOSITORY", settings.get("repository", "")).strip()
    branch = os.environ.get("GRADCLINIC_BRANCH", settings.get("branch", "main"))
    if repository and not _GIT_URL.fullmatch(repository):
        raise ValueError(
            f"The repository's address must be a git URL that begins with https://, ssh:// or "
            f"file://, and {repository!r} is not."
        )
    if not re.fullmatch(r"[\w./-]+", branch):
        raise ValueError(f"{branch!r} is not the name of a branch.")
    return Address(repository, branch)
