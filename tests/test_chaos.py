"""A short chaos run, and the saving benchmark on a small model."""

import sys

import pytest

from benchmarks import saving
from benchmarks.chaos.__main__ import main
from running import PROJECT, user_environment


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_run_survives_random_kills_on_random_layouts(monkeypatch, capsys):
    for name, value in user_environment(PASS_SECONDS="0.01", CUDA_VISIBLE_DEVICES="").items():
        monkeypatch.setenv(name, value)
    options = ["--kills=3", "--steps=30", "--ranks=2", "--pause=0.05", "--seed=0"]
    status = main([*options, f"--config-dir={PROJECT / 'conf'}", "recipe=fragile"])
    output = capsys.readouterr()
    assert status == 0, output.err
    assert "3 kills" in output.out and "a launcher in a save" in output.out and "a rank in" in output.out


def test_the_saving_benchmark_runs(tmp_path, capsys):
    saving.main(["--tiny", "--ranks=1", "--rounds=1", "--shard=none", f"--dir={tmp_path}"])
    header, _, row = capsys.readouterr().out.splitlines()
    assert len(header.split("|")) == len(row.split("|")) and float(row.split("|")[4]) > 0
    assert list(tmp_path.iterdir()) == []
