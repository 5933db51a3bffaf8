"""Faults and signals, on real ranks. However a run is disturbed, it must end as the undisturbed one does."""

import os
import re
import shlex
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

import cli
from easydp.callbacks.files import RunFiles
from easydp.checkpoint import folder as checkpoints
from easydp.errors import UsageError
from easydp.launch import compose, launch
from easydp.settings import resolve
from easydp.trainer import Trainer
from running import PROJECT, start_own, user_environment, wait_until, watched
from user_project.fragile import Fragile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def start(cwd, *overrides, **env):
    return start_own(cwd, "recipe=fragile", *overrides, **env)


def outcome(folder):
    """Every logged value but the times, and the weights."""
    records = [{k: v for k, v in r.items() if not k.startswith("perf/")} for r in cli.RunFolder(folder).metrics]
    return records, (folder / "model" / "model.safetensors").read_bytes()


def _train(folder):
    config = compose([f"hydra.searchpath=['file://{PROJECT / 'conf'}']", "recipe=fragile", f"run.dir={folder}"])
    Trainer(Fragile(resolve(config, "cpu", 2)), [RunFiles()]).fit()


@pytest.fixture(scope="module")
def undisturbed(ranks, tmp_path_factory):
    ranks.run(2, _train, folder := tmp_path_factory.mktemp("undisturbed"))
    return outcome(folder)


def test_ranks_that_die_or_stall_are_named_and_restarted_and_the_run_is_the_same(tmp_path, undisturbed):
    faults = "0:3:kill! 1:6:crash! 1:eval10:c! 0:13:freeze! 1:backward17:hang! 1:21:exit!"
    settings = ["checkpoint.every=2", "run.stall_timeout=3", "launch.max_restarts=6"]  # start-up takes longer
    launcher, lines = start(tmp_path, *settings, FAULTS=faults), []
    try:
        lines += ((time.time(), line) for line in launcher.stderr)
    finally:
        result = cli.finish(launcher)
    text = "".join(line for _, line in lines)
    assert result.returncode == 0, text
    assert outcome(tmp_path / "run") == undisturbed

    restarts = re.findall(r"^(Rank .*); see .* Restarting from .* \((\d) of 6\)", text, re.M)
    assert [brief for brief, _ in restarts] == [
        "Rank 0 was killed by SIGKILL at step 3, in forward",
        "Rank 1 was killed by SIGSEGV at step 6, in forward",
        "Rank 1 stalled at step 10, in evaluation",
        "Rank 0 stalled at step 13, in forward",
        "Rank 1 stalled at step 17, in backward",
        "Rank 1 exited with status 0 at step 21, in forward",
    ]
    assert "Restarting from step-16" in text and "finished after 6 restarts" in text
    assert "in crash\n    ctypes.string_at(0)" in cli.RunFolder(tmp_path / "run").summary["restarts"][1]
    for fault, line, waiting in [
        ("1:eval10:c!", "pthread_mutex_lock(mutex)", "rank 0 at step 10, in evaluation"),
        ("0:13:freeze!", "It was frozen by a signal", "rank 1 at step 13, in backward"),
        ("1:backward17:hang!", "time.sleep(3600)", "rank 0 at step 17, in "),
    ]:
        struck = (tmp_path / f"struck-{fault}").stat().st_mtime
        report = "".join(printed for when, printed in lines if struck < when < struck + 3 + 5)
        assert line in report and f"Waiting for it: {waiting}" in report, report


def test_the_same_error_twice_ends_the_run_and_is_shown_once(tmp_path):
    result = cli.finish(start(tmp_path, "checkpoint.every=2", FAULTS="1:5:raise"))
    run, lines = cli.RunFolder(tmp_path / "run"), result.stderr.splitlines()
    assert result.returncode == 1
    assert "Restarting from step-4 (1 of 3)" in lines[0] and lines[1] == "Rank 1 failed at step 5, in forward:"
    assert re.findall(r'fragile.py", line \d+, in (\w+)', result.stderr) == ["loss", "strike", "fail"]
    assert lines[-4] == "KeyError: 'the recipe broke'" and lines[-3].startswith("Caused by ValueError: invalid")
    assert "not tried again" in lines[-1] and len(lines) < 15
    assert (result.stdout + result.stderr).count("KeyError: ") == 1
    assert run.log(1).count("KeyError: 'the recipe broke'") == 2
    assert run.summary["status"] == "failed" and "the recipe broke" in run.summary["error"]
    assert lines[-2] == f"Its log: {run.dir / 'logs' / 'rank-1.log'}"

    assert "stdout of rank 0" in result.stdout
    for name, rank in (("stderr", 0), ("stdout", 1), ("stderr", 1)):
        assert f"{name} of rank {rank}" in run.log(rank)
        assert f"{name} of rank {rank}" not in result.stdout + result.stderr


def test_each_way_of_stopping_can_be_resumed_and_leaves_no_process(tmp_path, undisturbed):
    folder, slowly = tmp_path / "run", {"PASS_SECONDS": "0.3"}

    def stopped(live, number, words):
        result = cli.finish(live.launcher)
        assert (result.returncode, live.run.summary["status"]) == (128 + number, "interrupted"), result.stderr
        assert f"Interrupted by {number.name}{words}. The last checkpoint" in result.stderr
        wait_until(lambda: live.survivors() == [], 5)
        return shlex.split(result.stderr.splitlines()[-1])

    def resumed(command, **env):
        assert command[1:3] == ["-m", "easydp.launch"]
        return cli.start(*command[3:], cwd=tmp_path, env=user_environment(**env), python=command[0])

    with watched(start(tmp_path, "checkpoint.best=null", **slowly), folder) as live:
        for process in (psutil.Process(live.launcher.pid), *live.descendants):  # as a scheduler does
            process.send_signal(signal.SIGTERM)
        command = stopped(live, signal.SIGTERM, "")
    first = live.run.summary["steps"]
    assert list(checkpoints.by_step(folder / "checkpoints")) == [first] == [len(live.run.series("train/loss"))]

    with watched(resumed(command, **slowly), folder) as live:
        with pytest.raises(UsageError, match=f"in use by another launch .process {live.launcher.pid} "):
            launch(compose([f"run.dir={folder}"]))
        for number, suspended in ((signal.SIGTSTP, True), (signal.SIGCONT, False)):  # Ctrl-Z, and fg
            live.launcher.send_signal(number)
            everyone = [psutil.Process(live.launcher.pid), *live.ranks]
            wait_until(lambda wanted={suspended}, all=everyone: {p.status() == "stopped" for p in all} == wanted, 10)
        live.launcher.send_signal(signal.SIGUSR1)
        stopped(live, signal.SIGUSR1, "")
    second = live.run.summary["steps"]
    assert list(checkpoints.by_step(folder / "checkpoints")) == [first, second] and second < 18

    hanging = resumed(command, FAULTS=f"1:{second + 2}:hang")
    with watched(hanging, folder, (tmp_path / f"struck-1:{second + 2}:hang").exists) as live:
        live.launcher.send_signal(signal.SIGINT)
        assert "Ctrl-C now stops at once" in live.launcher.stderr.readline()
        live.launcher.send_signal(signal.SIGINT)
        stopped(live, signal.SIGINT, ", and stopped at once")

    with_workers = resumed(command, FAULTS="0:start:workers 1:start:workers 1:22:hang")
    with watched(with_workers, folder, (tmp_path / "struck-1:22:hang").exists) as live:
        assert [len(rank.children()) for rank in live.ranks] == [2, 2]
        live.launcher.kill()
        try:
            wait_until(lambda: live.survivors() == [], 10)
        finally:
            for process in live.survivors():
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    os.truncate(folder / "checkpoints" / f"step-{second}" / "rank-1.safetensors", 100)
    result = cli.finish(resumed(command, FAULTS="1:start:workers"))  # they must not keep it from ending
    assert result.returncode == 0 and f"after step {first}," in result.stdout
    assert f"step-{second} is damaged: rank-1.safetensors has 100 of" in result.stderr
    assert (folder / "checkpoints" / f"step-{second}.damaged").is_dir()
    assert outcome(folder) == undisturbed


def test_start_up_has_a_limit_of_its_own(tmp_path):
    settings = ["run.stall_timeout=1", "run.slow_timeout=3", "launch.max_restarts=0", "launch.nproc=1"]
    result = cli.finish(start(tmp_path, *settings, FAULTS="0:start:hang"))
    assert result.returncode == 1
    assert result.stderr.startswith("Rank 0 stalled during start-up, with no progress within run.slow_timeout=3 s")


def test_a_save_that_finds_no_room_ends_the_run_and_spares_the_older(tmp_path):
    result = cli.finish(start(tmp_path, "checkpoint.every=4", "checkpoint.keep=1", FAULTS="1:8:full"))
    assert result.returncode == 1 and result.stderr.startswith("The run failed at step")
    assert "step-8 could not be written by rank 1: File too large. The earlier checkpoints are" in result.stderr
    (kept,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert kept.name == "step-4"
    checkpoints.verify(kept)
