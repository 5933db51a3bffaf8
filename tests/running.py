"""Launches of the recipes in user_project/, watched while they run."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import cli

PROJECT = Path(__file__).parent / "user_project"


def user_environment(**more: str) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([str(PROJECT), os.environ["PYTHONPATH"]]), **more}


def start_own(cwd: Path, *arguments: str, stdout: int = subprocess.PIPE, **env: str) -> subprocess.Popen[str]:
    arguments = (f"--config-dir={PROJECT / 'conf'}", *arguments, "run.dir=run")
    return cli.start(*arguments, cwd=cwd, env=user_environment(**env), stdout=stdout)


def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@dataclass
class Live:
    launcher: subprocess.Popen[str]
    run: cli.RunFolder
    ranks: list[psutil.Process]
    descendants: list[psutil.Process]

    def survivors(self) -> list[psutil.Process]:
        alive = []
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@contextmanager
def watched(launcher: subprocess.Popen[str], folder: Path, ready: Callable[[], bool] | None = None) -> Iterator[Live]:
    """The run once it is `ready`, which by default is once it has logged a new step."""
    metrics = folder / "metrics.jsonl"

    def steps() -> int:
        return metrics.read_text().count("train/loss") if metrics.exists() else 0

    before = steps()
    try:
        wait_until(lambda: launcher.poll() is not None or (ready() if ready else steps() > before), 120)
        assert launcher.poll() is None, cli.finish(launcher).stderr
        parent = psutil.Process(launcher.pid)
        ranks = sorted(parent.children(), key=lambda rank: int(rank.environ()["RANK"]))
        yield Live(launcher, cli.RunFolder(folder), ranks, parent.children(recursive=True))
    finally:
        launcher.kill()
        cli.finish(launcher)
