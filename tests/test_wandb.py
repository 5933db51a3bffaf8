import fcntl
import gzip
import io
import json
import math
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from easydp.callbacks import wandb_client
from easydp.callbacks.files import RunFiles
from easydp.callbacks.output import Output
from easydp.callbacks.wandb_logger import WandbLogger
from test_callbacks import RECORDS, SUMMARY, evaluated, make_run, play, trained

KEY = "0" * 40


class Server(BaseHTTPRequestHandler):
    """As much of a W&B server as the client needs to start or resume a run and stream its history."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).decode(errors="replace")
        self.server.received.append(text)
        data = {}
        if "upsertBucket" in text:
            sent = json.loads(text)["variables"]
            project = {"name": sent.get("project"), "entity": {"name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": sent.get("name"), "project": project}}}
            self.server.ids.add(sent.get("name"))
            self.server.config = sent.get("config") or self.server.config
        elif "RunResumeStatus" in text and self.server.ids:
            bucket = {
                "config": self.server.config,
                "summaryMetrics": self.server.summary,
                "historyLineCount": len(self.server.history),
                "historyTail": json.dumps(self.server.history[-1:]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            data = {"model": {"bucket": bucket}}
        elif self.path.endswith("file_stream"):
            files = json.loads(text).get("files", {})
            if rows := files.get("wandb-history.jsonl"):
                self.server.history[rows["offset"] : rows["offset"] + len(rows["content"])] = rows["content"]
            if summary := files.get("wandb-summary.json"):
                self.server.summary = summary["content"][-1]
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
        server.ids, server.history, server.config, server.summary = set(), [], "{}", "{}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ["API_KEY", "IDENTITY_TOKEN_FILE", "MODE", "PROJECT", "NAME", "ENTITY", "RUN_ID", "RESUME"]:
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


LONGER = [*RECORDS, trained(5) | {"train/loss": math.nan, "train/rows": [7, 8]}, trained(6), evaluated(6, 2.0)]


def write_metrics(run, records):
    files = RunFiles()
    files.on_start(run)
    files.on_metrics(run, records)


def assert_one_run(server, records):
    """The server has each record once, and W&B's own step rises."""
    rows = [json.loads(line) for line in server.history]
    assert len(server.ids) == 1
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
    expected = [{key: value for key, value in record.items() if key != "train/rows"} for record in records]
    assert [pytest.approx(record, nan_ok=True) for record in expected] == [
        {key: value for key, value in row.items() if key[0] != "_"} for row in rows
    ]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_logged(run, step):
    state = run.dir / "wandb" / "easydp.json"
    return state.exists() and json.loads(state.read_text())["mark"] >= 2 * step


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def offline_client(run, step):
    """A stand-in for a rank, its client and wandb-core, once `step` has been logged from metrics.jsonl."""
    rank = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    client = subprocess.Popen([sys.executable, "-P", wandb_client.__file__], stdin=rank.stdout, stdout=subprocess.PIPE)
    with client, rank:
        request = {"dir": str(run.dir), "project": "easydp", "name": "run", "config": {}}
        rank.stdin.write(json.dumps(request | {"timeout_s": 45, "offline": True}).encode() + b"\n")
        rank.stdin.flush()
        wait_for(lambda: has_logged(run, step))
        (service,) = psutil.Process(client.pid).children()
        yield rank, client, service


def test_the_printed_command_uploads_killed_and_resumed_launches_as_one_run(tmp_path, server, monkeypatch):
    run = make_run(tmp_path / "run")
    write_metrics(run, RECORDS[:3])
    with offline_client(run, 2) as (rank, client, service):
        with (run.dir / "wandb" / "easydp.lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        rank.kill()
        assert client.wait(30) == 0
        assert has_ended(service)

    write_metrics(run, RECORDS)
    with offline_client(run, 4) as processes:  # as when a node is lost
        for process in reversed(processes):
            process.kill()

    write_metrics(run, RECORDS[:2])  # a checkpoint behind what W&B has
    *_, line = log(run, records=LONGER[2:])
    command = shlex.split(line.partition("upload it: ")[2])
    assert len(command) == 4
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, cwd=tmp_path)
    assert_one_run(server, LONGER)
    assert json.loads(server.summary).items() >= SUMMARY.items()


def test_an_online_run_outlives_signals_to_the_whole_job_and_a_damaged_file(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    stream, run = io.StringIO(), make_run(tmp_path / "run")
    logger = WandbLogger(Output(stream))
    write_metrics(run, RECORDS[:3])
    logger.on_start(run)
    wait_for(lambda: has_logged(run, 2))
    client = psutil.Process(logger._client._process.pid)
    (service,) = client.children()
    for number in [signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM]:
        client.send_signal(number)
        service.send_signal(number)
    write_metrics(run, RECORDS[:5])
    logger.on_metrics(run, RECORDS[3:5])
    logger.on_end(run, {"status": "interrupted"})
    assert "failed" not in stream.getvalue()
    assert has_ended(service)
    assert_one_run(server, RECORDS[:5])
    assert json.loads(server.summary)["status"] == "interrupted"

    monkeypatch.delenv("WANDB_RUN_ID")
    (run.dir / "wandb" / "easydp.json").write_text('{"id": "mi')
    write_metrics(run, LONGER[:7])  # two more than W&B has
    with (run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "tr')
    run.config.train.steps = 6
    log(run, records=LONGER[7:])
    assert_one_run(server, LONGER)
    assert server.ids == {"mine"}
    assert json.loads(server.config)["train"]["value"]["steps"] == 6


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

run = Object(dir="offline-run/files", summary={{}},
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
