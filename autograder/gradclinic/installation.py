"""How this package was installed, and so how to add what it lacks."""

from __future__ import annotations

import json
from importlib import metadata
from urllib.parse import urlparse
from urllib.request import url2pathname

# The extra that brings each module which a plain install lacks. Any other is the instructor's.
_EXTRAS = {
    **dict.fromkeys(("jupyterlab", "ipykernel", "jupyter_client", "gymnasium", "tqdm"), "course"),
    **dict.fromkeys(("dask", "distributed"), "cluster"),
    **dict.fromkeys(("sphinx", "myst_parser", "myst_nb", "sphinx_revealjs"), "site"),
}


def install_command(extra: str) -> str:
    """Always from where the package came: it is not on PyPI, so its bare name is not safe."""
    try:
        origin = json.loads(metadata.distribution("gradclinic").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return f'pip install ".[{extra}]" (in a clone of the repository)'
    if origin.get("dir_info", {}).get("editable"):
        return f'pip install -e "{url2pathname(urlparse(origin["url"]).path)}[{extra}]"'
    url = origin["url"]
    if "vcs_info" in origin:  # older releases of pip refuse such an address without a host
        url = f"{origin['vcs_info']['vcs']}+{url.replace('file:///', 'file://localhost/')}"
    return f'pip install "gradclinic[{extra}] @ {url}"'


def missing_package(module: str, extra: str | None = None) -> str:
    name = module.partition(".")[0]
    command = install_command(extra or _EXTRAS.get(name, "instructor"))
    return f"{name} is not installed. Run: {command}"
