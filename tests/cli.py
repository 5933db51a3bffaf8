"""Running `python -m easydp.launch` as a user would, and reading what the run wrote."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easydp.config import Config
from easydp.config_file import load_config

TIMEOUT_S = 300


@dataclass
class RunFolder:
    """What a run wrote."""

    dir: Path

    @property
    def config(self) -> Config:
        return load_config(self.dir / "config.yaml")

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.dir / "summary.json").read_text())

    @property
    def metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]

    def series(self, key: str) -> list[float]:
        """Every logged value of `key`, such as "train/loss", in order."""
        return [record[key] for record in self.metrics if key in record]

    def log(self, rank: int) -> str:
        return (self.dir / "logs" / f"rank-{rank}.log").read_text()


@dataclass
class Result:
    """A command that has ended."""

    returncode: int
    stdout: str
    stderr: str


def start(
    *arguments: str,
    cwd: Path,
    env: dict[str, str] | None = None,
    python: str | Path = sys.executable,
    stdout: int = subprocess.PIPE,
) -> subprocess.Popen[str]:
    """Start the command in `cwd`, with `env` added to the environment. Pass the process to `finish`."""
    return subprocess.Popen(
        [python, "-m", "easydp.launch", *arguments],
        cwd=cwd,
        # The hub is off, and the GPUs hidden, unless a test asks otherwise.
        env={**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen[str]) -> Result:
    """Wait for the command. One that hangs is killed, and its ranks die with it."""
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    finally:
        process.kill()
    return Result(process.returncode, stdout or "", stderr)


def launch(*arguments: str, cwd: Path, env: dict[str, str] | None = None) -> Result:
    """Run the command to its end, whether or not it succeeds."""
    return finish(start(*arguments, cwd=cwd, env=env))


def train(run_dir: Path, *overrides: str, env: dict[str, str] | None = None) -> RunFolder:
    """Train the tiny model into `run_dir`, or fail the test. W&B is off unless asked for."""
    run_dir.parent.mkdir(parents=True, exist_ok=True)
    arguments = ["model=tiny", "logger=none", f"run.dir='{run_dir}'", *overrides]
    result = launch(*arguments, cwd=run_dir.parent, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return RunFolder(run_dir)
