"""Weights & Biases. The loop only fills a queue; a thread hands it to the client, in another process."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from omegaconf import OmegaConf

from easydp.callbacks.base import Callback, Record, Run
from easydp.callbacks.output import Output
from easydp.callbacks.wandb_client import JOB_SIGNALS, REPLACE_ME
from easydp.config import LoggerConfig

_CLIENT = Path(__file__).with_name("wandb_client.py")


class WandbLogger(Callback):
    """One W&B run for the run's folder, however often it is launched.

    `timeout_s` limits each of: waiting for the previous launch's client, starting, a log call, finishing.
    """

    def __init__(self, output: Output, timeout_s: float = 45.0) -> None:
        self._output = output
        self._timeout_s = timeout_s
        self._queue: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._client: _Client | None = None
        self._where: dict[str, Any] = {}  # "url" online, "folders" offline
        self._offline = False  # once starting online has failed
        self._abandoned = False

    def on_start(self, run: Run) -> None:
        if run.rank == 0:
            self._thread = threading.Thread(target=self._work, args=(run,), name="wandb", daemon=True)
            self._thread.start()

    def on_metrics(self, run: Run, records: list[Record]) -> None:
        if self._thread and self._thread.is_alive():
            self._queue.put({"log": records})

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        if self._thread is None:
            return
        self._queue.put({"summary": summary})
        self._thread.join(min(self._timeout_s, 10))
        if self._thread.is_alive():
            self._output.line("wandb", "waiting for it to finish")
            self._thread.join(3 * self._timeout_s)  # an online start, an offline start, the finish
        if self._thread.is_alive():
            self._abandoned = True
            if self._client:
                self._client.kill()
            self._thread.join(5)
        if folders := self._where.get("folders"):
            self._output.line("wandb", f"offline; to upload it: wandb sync {shlex.join(folders)}")
        elif url := self._where.get("url"):
            self._output.line("wandb", url)

    def _work(self, run: Run) -> None:
        # A client inherits this thread's mask, which shields it until it has set its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        message: dict[str, Any] = {"log": []}
        try:
            while not self._abandoned:
                with suppress(_ReplaceClientError):  # the next finds in metrics.jsonl what this one missed
                    announced = bool(self._where)
                    client = self._start(run)
                    if not announced:
                        self._announce()
                    while "summary" not in message:
                        client.send(message)
                        message = self._queue.get()
                    client.finish(message)
                    return
        except Exception as error:
            self._warn(f"failed ({error}). Training is not affected, and metrics.jsonl has every step")

    def _announce(self) -> None:
        if url := self._where.get("url"):
            self._output.line("wandb", url)
        elif self._where.get("logged_out"):
            self._output.line("wandb", "recording offline; `wandb login` puts later runs online")

    def _start(self, run: Run) -> "_Client":
        request = {
            "dir": str(run.dir.resolve()),
            "project": _project(run.config.logger),
            "name": os.environ.get("WANDB_NAME") or run.dir.resolve().name,
            "config": OmegaConf.to_container(OmegaConf.structured(run.config)),
            "timeout_s": self._timeout_s,
        }
        earlier = set(run.dir.glob("wandb/run-*"))
        self._client = client = _Client(run.dir / "logs" / "wandb.log")
        try:
            self._where = client.start(request | {"offline": self._offline})
        except _ClientError as error:
            if not client.tried_online or self._abandoned:
                raise
            self._warn(f"could not start online ({error}), so it records offline")
            self._offline = True
            for unused in set(run.dir.glob("wandb/run-*")) - earlier:
                shutil.rmtree(unused, ignore_errors=True)
            self._client = client = _Client(run.dir / "logs" / "wandb.log")
            self._where = client.start(request | {"offline": True})
        return client

    def _warn(self, text: str) -> None:
        self._output.line("wandb", text, "bold yellow")


def _project(config: LoggerConfig) -> str:
    """WANDB_PROJECT wins over the default, and an override on the command line wins over both."""
    is_default = config.project == LoggerConfig.project
    return (os.environ.get("WANDB_PROJECT") if is_default else None) or config.project


class _ClientError(Exception):
    """The client's process ended early; the message says why."""


class _ReplaceClientError(Exception):
    """A signal to the whole job ended the client's service, and a new client can carry on."""


class _Client:
    """This end of the conversation that wandb_client.py describes."""

    def __init__(self, log: Path) -> None:
        self.tried_online = False
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(_CLIENT)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C stops the ranks, and the client then records that
            )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def start(self, request: dict[str, Any]) -> dict[str, Any]:
        self.send(request)
        while reply := json.loads(self._replies.readline() or "{}"):
            if "started" in reply:
                return reply["started"]
            if "error" in reply:
                break
            self.tried_online = True
        raise _ClientError(self._close(reply.get("error")))

    def send(self, message: dict[str, Any]) -> None:
        try:
            self._requests.write(json.dumps(message, default=str).encode() + b"\n")
            self._requests.flush()
        except BrokenPipeError:
            raise _ClientError(self._close()) from None

    def finish(self, last_message: dict[str, Any]) -> None:
        self.send(last_message)
        if problem := self._close():
            raise _ClientError(problem)

    def kill(self) -> None:
        self._process.kill()

    def _close(self, error: str | None = None) -> str | None:
        """Wait for the process to end, and say what went wrong, if anything did."""
        with suppress(BrokenPipeError):
            self._requests.close()
        with self._replies:
            error = error or json.loads(self._replies.readline() or "{}").get("error")
        status = self._process.wait()
        if status == REPLACE_ME:
            raise _ReplaceClientError
        if status == -signal.SIGALRM:
            return "no answer in time"
        return error or (f"its process ended with status {status}; see logs/wandb.log" if status else None)
