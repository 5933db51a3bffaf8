"""Checking the paths in a config and making them absolute, so that config.yaml is true from any folder."""

import os
from pathlib import Path

from easydp.config import Config
from easydp.errors import UsageError, suggest


def locate_paths(config: Config) -> None:
    """Rewrite `config`'s paths, taking relative ones from the current folder. Inputs must exist."""
    if config.data.train is not None:
        config.data.train = _existing("data.train", config.data.train)
    if config.data.eval is not None:
        config.data.eval = _existing("data.eval", config.data.eval)
    if _names_a_folder(config.model.name):
        config.model.name = _existing("model.name", config.model.name)
    if config.run.dir is not None:
        config.run.dir = str(_absolute(config.run.dir))


def nearest_existing(path: Path) -> Path:
    """`path`, or the closest folder above it that exists."""
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))  # noqa: PTH110


def _names_a_folder(model: str) -> bool:
    """A hub name is `name` or `owner/name`; "tiny" is the built-in model even beside a folder of that name."""
    if model == "tiny":
        return False
    return model.startswith(("/", ".", "~")) or model.count("/") > 1 or os.path.isdir(model)  # noqa: PTH112


def _absolute(typed: str) -> Path:
    # Path.expanduser raises on a name such as ~draft.txt; this form leaves it as it is.
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111


def _existing(key: str, typed: str) -> str:
    path = _absolute(typed)
    found = nearest_existing(path)
    if not os.access(found, os.R_OK):
        raise UsageError(f"{key}={typed} cannot be read: check the permissions of {found}.")
    if found != path:
        missing = path.relative_to(found).parts[0]
        neighbours = [entry.name for entry in found.iterdir()] if found.is_dir() else []
        hint = suggest(missing, neighbours) or " Check the path."
        raise UsageError(f"{key}={typed} does not exist: there is no {missing} in {found}.{hint}")
    return str(path)
