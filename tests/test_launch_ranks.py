"""Real ranks, on a user's own recipe: how they are set up, and how they end."""

import os
import pty
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from threading import Thread

import psutil
import pytest

import cli
from easydp.cluster.devices import usable_cores
from easydp.fast import cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PROJECT = Path(__file__).parent / "user_project"


def start_toy(cwd: Path, *arguments: str, stdout: int = subprocess.PIPE, **env: str) -> subprocess.Popen[str]:
    arguments = (f"--config-dir={PROJECT / 'conf'}", *arguments, "recipe=toy", "memory.plan=false", "run.dir=run")
    path = os.pathsep.join([str(PROJECT), os.environ["PYTHONPATH"]])
    return cli.start(*arguments, cwd=cwd, env={"PYTHONPATH": path, **env}, stdout=stdout)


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
def training(cwd: Path, *arguments: str, stdout: int = subprocess.PIPE, **env: str) -> Iterator[Live]:
    """A run that would go on for hours, once it has logged a step."""
    launcher = start_toy(cwd, "train.steps=1000000", *arguments, stdout=stdout, **env)
    metrics = cwd / "run" / "metrics.jsonl"
    try:
        wait_until(lambda: launcher.poll() is not None or (metrics.exists() and metrics.read_text() != ""), 120)
        assert launcher.poll() is None, cli.finish(launcher).stderr
        parent = psutil.Process(launcher.pid)
        ranks = sorted(parent.children(), key=lambda rank: int(rank.environ()["RANK"]))
        yield Live(launcher, cli.RunFolder(cwd / "run"), ranks, parent.children(recursive=True))
    finally:
        launcher.kill()
        cli.finish(launcher)


@contextmanager
def terminal() -> Iterator[int]:
    """A terminal's descriptor. It is read all the time, so that a writer never blocks."""
    screen, descriptor = pty.openpty()

    def read() -> None:
        with suppress(OSError):
            while os.read(screen, 4096):
                pass
        os.close(screen)

    Thread(target=read, daemon=True).start()
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def test_ranks_stay_on_loopback_share_the_cores_and_stop_on_ctrl_c(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", *cpu.environment()):
        monkeypatch.delenv(name, raising=False)
    with terminal() as tty, training(tmp_path, stdout=tty) as live:
        listening = [
            ip_address(connection.laddr.ip)
            for process in [psutil.Process(live.launcher.pid), *live.descendants]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listening and all(address.is_loopback for address in listening)
        assert len(live.ranks) == 2
        for rank in live.ranks:
            assert rank.environ()["OMP_NUM_THREADS"] == str(max(1, usable_cores() // 2))
            assert cpu.environment().items() <= rank.environ().items()
        assert Path(f"/proc/{live.ranks[0].pid}/fd/1").readlink() == Path(os.ttyname(tty))

        live.launcher.send_signal(signal.SIGINT)
        result = cli.finish(live.launcher)
        assert result.returncode == 130
        assert result.stderr.splitlines() == [f"Interrupted by SIGINT. The run so far is in {live.run.dir}"]
        assert live.run.summary["status"] == "interrupted"
        assert live.survivors() == []


def test_a_killed_rank_is_named_with_its_signal(tmp_path: Path) -> None:
    with training(tmp_path) as live:
        live.ranks[0].kill()
        result = cli.finish(live.launcher)
        assert result.returncode == 1
        assert result.stderr.startswith("Rank 0 was killed by SIGKILL.")
        assert live.run.summary["status"] == "failed"
        assert live.run.summary["steps"] >= 1
        assert live.survivors() == []


def test_ranks_keep_the_users_environment_and_die_with_the_launcher(tmp_path: Path) -> None:
    with training(tmp_path, "launch.nproc=1", OMP_NUM_THREADS="7") as live:
        assert [rank.environ()["OMP_NUM_THREADS"] for rank in live.ranks] == ["7"]
        live.launcher.kill()
        wait_until(lambda: live.survivors() == [], 10)


def test_an_exception_is_reported_once_with_its_rank_and_line(tmp_path: Path) -> None:
    result = cli.finish(start_toy(tmp_path, "recipe.fault=raise"))
    run = cli.RunFolder(tmp_path / "run")
    lines = result.stderr.splitlines()
    assert result.returncode == 1
    assert lines[0] == "Rank 1 failed:"
    assert 'toy.py", line' in lines[-4]
    assert lines[-2:] == ["ZeroDivisionError: the toy broke", f"Its log: {run.dir / 'logs' / 'rank-1.log'}"]
    assert len(lines) <= 12
    assert run.summary["status"] == "failed"
    assert "Traceback" in run.log(1)

    terminal_text = result.stdout + result.stderr
    assert "stdout of rank 0" in result.stdout
    for name, rank in (("stderr", 0), ("stdout", 1), ("stderr", 1)):
        assert f"{name} of rank {rank}" in run.log(rank)
        assert f"{name} of rank {rank}" not in terminal_text


def test_each_job_of_a_sweep_has_its_own_folder_and_outcome(tmp_path: Path) -> None:
    result = cli.finish(start_toy(tmp_path, "--multirun", "recipe.fault=refuse,none", "launch.nproc=1"))
    first, second = (cli.RunFolder(tmp_path / "run" / name) for name in "01")
    assert result.returncode == 1
    assert result.stderr.splitlines()[:-1] == ["Rank 0 failed: the toy was misused"]
    assert (first.summary["status"], second.summary["status"]) == ("failed", "finished")
    assert sorted(tmp_path.glob("*")) + sorted(tmp_path.glob("*/*")) == [
        tmp_path / "run",
        first.dir,
        second.dir,
    ]
