"""What a run was made with."""

import platform
import subprocess
from importlib import metadata
from typing import Any

_PACKAGES = ["easydp", "torch", "transformers", "tokenizers", "numpy"]


def provenance() -> dict[str, Any]:
    """Package versions, and the git commit of the working directory (None outside a repository)."""
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    return {"versions": versions, "git_commit": _git_commit()}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
