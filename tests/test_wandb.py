import gzip
import io
import json
import shlex
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from easydp.callbacks.output import Output
from easydp.callbacks.wandb_logger import WandbLogger
from test_callbacks import RECORDS, SUMMARY, make_run, play

KEY = "0" * 40


class Server(BaseHTTPRequestHandler):
    """As much of a W&B server as the client needs to start a run and stream its history."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).decode(errors="replace")
        self.server.received.append(text)
        data = {}
        if "upsertBucket" in text:
            sent = json.loads(text)["variables"]
            project = {"name": sent.get("project"), "entity": {"name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": sent.get("name"), "project": project}}}
        elif "createRunFiles" in text:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        reply = json.dumps({"data": data}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A user who is not logged in, and whose only W&B server is on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.received, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ["API_KEY", "IDENTITY_TOKEN_FILE", "MODE", "PROJECT", "NAME", "ENTITY"]:
            monkeypatch.delenv(f"WANDB_{name}", raising=False)
        for name in ["NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"]:
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def log(run, summary=SUMMARY, records=RECORDS, timeout_s=45):
    stream = io.StringIO()
    play(WandbLogger(Output(stream), timeout_s), run, records, summary)
    return [line for line in stream.getvalue().splitlines() if "waiting" not in line]


def read_back(run, command, *options):
    (folder,) = run.dir.glob("wandb/*run-*")
    return json.loads(subprocess.check_output([sys.executable, "-m", "wandb", "leet", command, folder, *options]))


def test_without_a_login_the_run_is_kept_offline_and_nothing_is_sent(tmp_path, server, capfd):
    run = make_run(tmp_path / "Ann's [first] run")
    lines = log(run)
    assert capfd.readouterr() == ("", "")
    assert server.received == []
    assert len(lines) == 2
    assert "wandb login" in lines[0]
    command = shlex.split(lines[1].partition("upload it: ")[2])
    assert command == ["wandb", "sync", *map(str, run.dir.glob("wandb/offline-run-*"))]

    history = read_back(run, "history", "--keys", "*")
    assert [{key: row[key] for key in row if key[0] != "_"} for row in history["rows"]] == RECORDS
    assert history["axes"]["train/loss"] == history["axes"]["eval/loss"] == "step"
    recorded = read_back(run, "summary")
    assert (recorded["project"], recorded["name"], recorded["state"]) == ("easydp", run.dir.name, "finished")
    assert recorded["config"]["data"]["max_length"] == 128
    assert recorded["summary"].items() >= SUMMARY.items()


def test_the_users_variables_are_respected_and_a_failed_run_is_marked(tmp_path, server, monkeypatch):
    for name, value in {"MODE": "offline", "API_KEY": KEY, "PROJECT": "mine", "NAME": "trial"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = make_run(tmp_path / "run")
    (line,) = log(run, {"status": "failed", "eval/loss": float("nan")})
    assert "wandb sync" in line
    assert server.received == []
    recorded = read_back(run, "summary")
    assert (recorded["project"], recorded["name"], recorded["exit_code"]) == ("mine", "trial", 1)


def test_disabled_mode_is_silent(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert log(make_run(tmp_path / "run")) == []


@pytest.mark.parametrize("login", ["variable", "netrc"])
def test_a_logged_in_user_gets_an_online_run(tmp_path, server, monkeypatch, login):
    if login == "variable":
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    else:
        (tmp_path / "NETRC").write_text(f"machine 127.0.0.1:{server.server_port} login user password {KEY}\n")
    monkeypatch.setenv("WANDB_PROJECT", "loses-to-the-override")
    run = make_run(tmp_path / "run")
    run.config.logger.project = "chosen"
    first, last = log(run)
    assert first == last
    assert f"127.0.0.1:{server.server_port}/team/chosen/runs/" in last
    assert any("train/loss" in body for body in server.received)


@pytest.mark.parametrize(("key", "status"), [(KEY, 401), (KEY, 503), ("too-short", 200)])
def test_an_online_start_that_fails_falls_back_to_offline(tmp_path, server, monkeypatch, key, status):
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    server.status = status
    run = make_run(tmp_path / "run")
    warning, last = log(run)
    assert "could not start online" in warning
    assert "wandb sync" in last
    assert len(read_back(run, "history", "--keys", "*")["rows"]) == len(RECORDS)


BROKEN_CLIENT = """
import os, signal, time
from types import SimpleNamespace as Object

def call(name, result=None):
    def function(*args, **kwargs):
        print("noise")
        if name == {call!r}:
            {fault}
        return result
    return function

run = Object(disabled=False, offline=True, dir="offline-run/files", summary={{}},
             define_metric=call("define"), log=call("log"), finish=call("finish"))
setup = call("setup", Object(settings=Object(mode="offline")))
init, teardown, Settings = call("init", run), call("teardown"), dict
"""


def break_client(folder: Path, monkeypatch, call, fault):
    (folder / "wandb.py").write_text(BROKEN_CLIENT.format(call=call, fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize(
    ("call", "fault", "reason"),
    [
        *[(call, "raise OSError('disk full')", "disk full") for call in ["init", "log", "finish"]],
        *[(call, "time.sleep(600)", "no answer in time") for call in ["init", "log", "finish"]],
        ("log", "os._exit(3)", "status 3"),
        ("log", "signal.raise_signal(signal.SIGSTOP)", "status -9"),
    ],
)
def test_a_failing_client_costs_one_line_and_no_waiting(tmp_path, monkeypatch, capfd, call, fault, reason):
    break_client(tmp_path, monkeypatch, call, fault)
    stream, run = io.StringIO(), make_run(tmp_path / "run")
    logger = WandbLogger(Output(stream), timeout_s=1)
    start = time.monotonic()
    logger.on_start(run)
    for _ in range(1000):  # more than a pipe holds
        logger.on_metrics(run, RECORDS)
    assert time.monotonic() - start < 1
    logger.on_end(run, SUMMARY)
    assert time.monotonic() - start < 15
    (line,) = [line for line in stream.getvalue().splitlines() if "failed" in line]
    assert reason in line
    assert capfd.readouterr() == ("", "")


def test_error_reports_are_off_unless_the_user_asks(tmp_path, monkeypatch):
    break_client(tmp_path, monkeypatch, "setup", "raise OSError(os.environ['WANDB_ERROR_REPORTING'])")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    (line,) = log(make_run(tmp_path / "run"))
    assert "failed (false)" in line
