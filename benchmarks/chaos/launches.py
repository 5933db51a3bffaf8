"""One launch of the real command, with its processes in view."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

SECONDS_TO_WAIT = 300
SECONDS_TO_VANISH = 10


class ChaosError(Exception):
    """A promise was broken."""


class Launch:
    def __init__(self, arguments: list[str], folder: Path, log: Path) -> None:
        self.folder, self.log = folder, log
        self._seen: set[psutil.Process] = set()
        with log.open("w") as output:
            command = [sys.executable, "-m", "easydp.launch", *arguments, f"run.dir={folder.name}"]
            self.process = psutil.Popen(
                command, cwd=folder.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def ranks(self) -> list[psutil.Process]:
        """Those that have started and are alive. It also takes note of every other descendant."""
        with suppress(psutil.Error):
            self._seen.update(self.process.children(recursive=True))
            return [child for child in self.process.children() if child.cmdline()[-1:] == ["easydp.worker"]]
        return []

    def until(self, condition: Callable[[], object], poll: float = 0.02) -> bool:
        """False if the launch ends first."""
        deadline = time.monotonic() + SECONDS_TO_WAIT
        while self.running:
            if condition():
                return True
            if time.monotonic() > deadline:
                raise ChaosError(f"The run has done nothing for {SECONDS_TO_WAIT} s: see {self.log}")
            time.sleep(poll)
        return False

    def steps_logged(self) -> int:
        with suppress(OSError):
            return (self.folder / "metrics.jsonl").read_bytes().count(b"train/loss")
        return 0

    def partial_saves(self) -> set[Path]:
        return set(self.folder.glob("checkpoints/.step-*.partial"))

    def close(self) -> int:
        """Kill the launcher if it still runs. Returns how many of its processes outlive it, which are then killed."""
        if self.running:
            self.ranks()
            self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + SECONDS_TO_VANISH
        while (left := list(filter(_is_alive, self._seen))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        return len(left)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
