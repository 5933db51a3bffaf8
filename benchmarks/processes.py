"""Runs a module in fresh processes, whose traffic stays on loopback."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.job import BenchmarkError

ROOT = Path(__file__).parents[1]


def torchrun(ranks: int, module: str, *arguments: str) -> list[str]:
    """The command that runs `module` on each of `ranks` ranks."""
    return ["benchmarks.torchrun", str(ranks), module, *arguments]


def execute(
    command: list[str], log: Path, threads: int, timeout: float | None, defaults: dict[str, str] | None = None
) -> None:
    """Run `python -m COMMAND` to its end. `defaults` are variables that the caller's environment overrides."""
    environment = {
        **(defaults or {}),
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),  # torch prefers it to OMP_NUM_THREADS, so an inherited one must not stand
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=output, stderr=output
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise BenchmarkError(f"A run took over {timeout} s: see {log}, or raise --timeout.") from None
        finally:
            process.terminate()  # a launcher that is killed outright would leave its ranks running
            process.wait()
    if status:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
        raise BenchmarkError(f"{tail}\n\n`{' '.join(command)}` exited with {status}: see {log}")
