"""The examples, run as a user runs them, against plain PyTorch."""

import difflib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples.with_accelerate import BATCH, make_task

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

# torchrun shares a store that is already on its port, and that one listens on loopback only.
ACCELERATE = """
import sys
from unittest import mock
from accelerate.commands.accelerate_cli import main
from easydp.cluster.loopback import LOOPBACK, loopback_store

store = loopback_store()
sys.argv[1:1] = ["launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"]
sys.argv[2:2] = [f"--main_process_ip={LOOPBACK}", f"--main_process_port={store.port}"]
with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
    main()
"""

WRAPPER_FIRST = """
import json, sys
from pathlib import Path
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker, on_main_process
import easydp
from examples.with_accelerate import make_task, train

folder = Path(sys.argv[1])

class Lines(GeneralTracker):
    name, requires_logging_directory, tracker = "lines", False, None

    @on_main_process
    def log(self, values, step, **kwargs):
        with open(folder / "log.jsonl", "a") as file:
            print(json.dumps(values), file=file)

net, data = make_task()
model = easydp.EasyDataParallel(net, shard="optimizer")
accelerator = Accelerator(cpu=True, log_with=Lines())
assert accelerator.num_processes == model.ranks.world_size == 2
train(accelerator, model, data, folder)
"""


def python(*arguments, cwd):
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    env |= dict.fromkeys(["HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(cwd))
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_two_scripts_are_a_few_lines_apart():
    plain, ours = ((EXAMPLES / name).read_text().splitlines() for name in ("plain.py", "with_easydp.py"))
    changes = [line[0] for line in difflib.ndiff(plain, ours) if line[1:].strip()]
    assert changes.count("+") <= 5 and changes.count("-") <= 3


def test_the_two_scripts_train_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["plain.py"])
    plain = runpy.run_path(str(EXAMPLES / "plain.py"))
    assert plain["accuracy"] > 0.95
    assert f"{plain['accuracy']:.1%}" in python(EXAMPLES / "with_easydp.py", "alone.pt", cwd=tmp_path)
    printed = python("-m", "benchmarks.torchrun", "2", "examples.with_easydp", "two.pt", cwd=tmp_path)
    assert printed.count(f"accuracy {plain['accuracy']:.1%}") == 2
    for name in ("alone.pt", "two.pt"):
        torch.testing.assert_close(torch.load(tmp_path / name), plain["weights"], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def plain_run():
    """The weights and losses of the Accelerate example, in plain PyTorch."""
    model, data = make_task()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for x, y in torch.utils.data.DataLoader(data, BATCH):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


def test_accelerate_launch_with_the_accelerator_made_first(tmp_path, plain_run):
    python("-c", ACCELERATE, EXAMPLES / "with_accelerate.py", tmp_path, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), plain_run[0], atol=1e-5, rtol=0)
    (run,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert run.read_bytes().count(b"loss") >= len(plain_run[1])


def test_accelerate_launch_with_the_wrapper_made_first(tmp_path, plain_run):
    (tmp_path / "script.py").write_text(WRAPPER_FIRST)
    python("-c", ACCELERATE, "script.py", tmp_path, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), plain_run[0], atol=1e-5, rtol=0)
    logged = [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert logged == pytest.approx(plain_run[1], abs=1e-5)
