"""Making a run's folder, without ever writing over another run."""

import fcntl
import json
import os
import re
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from yaml import YAMLError

from easydp.config import Config
from easydp.config_file import load_config, save_config
from easydp.errors import UsageError
from easydp.memory.plan import Plan

RUN_FILES = ("config.yaml", "plan.json", "metrics.jsonl", "summary.json", "model")
_DRY_RUN_FILES = ("plan.json", "config.yaml")


def check_free(folder: Path) -> None:
    """Raise `UsageError` unless a new run can be written to `folder`."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
    except OSError as error:
        raise UsageError(f"run.dir={folder} cannot be used ({error.strerror}): choose another.") from None
    if not existing.is_dir():
        raise UsageError(f"run.dir={folder} cannot be a folder, as {existing} is a file: choose another.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"run.dir={folder} cannot be written, as {existing} is read-only: choose another.")
    replaceable = _DRY_RUN_FILES if _was_dry_run(folder) else ()
    for name in RUN_FILES:
        if name not in replaceable and (folder / name).exists():
            raise _taken(folder, name)


def create(config: Config, plan: Plan | None = None) -> Path:
    """Claim the run's folder, set `config.run.dir` to it, and write config.yaml and plan.json."""
    try:
        folder = _new_folder(config) if config.run.dir is None else Path(config.run.dir)
        (folder if config.run.dry_run else folder / "logs").mkdir(parents=True, exist_ok=True)
        _clear_dry_run(folder)
        try:
            # Atomic, so of two launches that both found the folder free, one is refused here.
            (folder / "config.yaml").touch(exist_ok=False)
        except FileExistsError:
            raise _taken(folder, "config.yaml") from None
        config.run.dir = str(folder)
        save_config(config, folder / "config.yaml")
        if plan:
            plan.save(folder / "plan.json")
    except OSError as error:
        raise UsageError(f"The run's folder cannot be made ({error}): choose another with run.dir.") from error
    return folder


def record_end(folder: Path, status: str, world_size: int) -> None:
    """Put `status` in summary.json, which a rank that was killed, or that failed early, has not written."""
    path = folder / "summary.json"
    try:
        summary = json.loads(path.read_text())
    except (OSError, ValueError):
        summary = {"steps": _last_logged_step(folder), "world_size": world_size}
    # If the disk is full or the folder gone, the failure that is about to be reported matters more.
    with suppress(OSError):
        path.write_text(json.dumps({**summary, "status": status}, indent=2) + "\n")


def _was_dry_run(folder: Path) -> bool:
    try:
        return load_config(folder / "config.yaml").run.dry_run is True
    except (OSError, ValueError, TypeError, YAMLError):  # not a file of easydp's
        return False


def _clear_dry_run(folder: Path) -> None:
    """Locked, so that of two launches the second cannot remove the config that the first has put in its place."""
    if _was_dry_run(folder):
        with suppress(FileNotFoundError), (folder / "config.yaml").open("r+") as old:
            fcntl.flock(old, fcntl.LOCK_EX)
            if _was_dry_run(folder):
                for name in _DRY_RUN_FILES:
                    (folder / name).unlink(missing_ok=True)


def _new_folder(config: Config) -> Path:
    recipe = config.recipe.get("name") or config.recipe["_target_"].rpartition(".")[2]
    name = re.sub(r"[^\w.-]", "_", f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}")
    runs = Path("runs").absolute()
    runs.mkdir(exist_ok=True)
    folder, attempts = runs / name, count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = runs / f"{name}-{next(attempts)}"


def _taken(folder: Path, evidence: str) -> UsageError:
    return UsageError(
        f"run.dir={folder} already holds a run (it has {evidence}), and a run cannot be resumed: "
        "choose another folder, or remove this one."
    )


def _last_logged_step(folder: Path) -> int:
    step = 0
    with (
        suppress(OSError, ValueError),
        (folder / "metrics.jsonl").open() as lines,
    ):  # the last may be cut short
        for line in lines:
            step = json.loads(line)["step"]
    return step
