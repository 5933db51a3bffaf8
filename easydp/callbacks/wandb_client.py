"""The W&B client, as a process of its own: it can hang, crash or print without a rank noticing.

Run as a script by `WandbLogger`, and speaks JSON lines with it:

    in    the run's settings    {"log": records} ...    {"summary": summary}
    out   {"online": ...}    {"started": ...}    or at any point {"error": ...}

An alarm ends the process when a call takes too long, so it also ends if its rank was killed.

The clients of a run's folder take turns at one W&B run, and pass on how far it has got in wandb/easydp.json.
"""

import fcntl
import json
import math
import os
import secrets
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
"""What a scheduler may send to every process of a job."""

REPLACE_ME = os.EX_TEMPFAIL
"""The exit status that asks for a new client: wandb-core ends on SIGTERM and SIGINT even if started ignoring them."""

_NOTHING = -1  # the position before every record


def _position(record: dict[str, Any]) -> int:
    """W&B's own step, which must rise with every record, while a step has a training and an evaluation record."""
    return 2 * record["step"] + ("train/loss" not in record)


@dataclass
class _State:
    """The content of wandb/easydp.json."""

    id: str
    mark: int = _NOTHING  # the position of the last record given to W&B
    parts: list[str] = field(default_factory=list)  # the offline folders that hold the run, oldest first
    mark_before_part: int = _NOTHING  # where the last of them took over
    unfinished: str = ""  # "online" or "offline" until a client has finished: W&B may hold less than `mark` says

    @classmethod
    def load(cls, folder: Path) -> "_State | None":
        try:
            state = cls(**json.loads((folder / "easydp.json").read_bytes()))
            types = [type(value) for value in (*asdict(state).values(), *state.parts)]
            if state.id and types == [str, int, list, int, str] + [str] * len(state.parts):
                return state
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError):
            pass
        # W&B's own file names have the id, and only a server can say how far the run has got.
        files = sorted(folder.glob("*run-*/run-*.wandb"), key=lambda file: file.stat().st_mtime)
        return cls(files[-1].stem.removeprefix("run-"), sys.maxsize, unfinished="online") if files else None

    def save(self, folder: Path) -> None:
        partial = folder / f".easydp.json.{os.getpid()}"
        partial.write_text(json.dumps(asdict(self)) + "\n")
        partial.replace(folder / "easydp.json")


class _SignalledError(Exception):
    """wandb-core has probably been told to end, and drops what it is given from then on."""


class _Session:
    """One client's share of the folder's W&B run."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.signalled = False
        self._request = request
        self._timeout_s = request["timeout_s"]
        self._folder = Path(request["dir"], "wandb")
        self._run: Any = None

    def serve(self, reply: Callable[..., None]) -> None:
        self._start(reply)
        if self._run is None:
            sys.stdin.read()
        else:
            self._log(_read_metrics(self._folder.parent / "metrics.jsonl"))
            summary = {}
            for line in sys.stdin:
                if not line.endswith("\n"):
                    break  # the rank was killed as it wrote
                message = json.loads(line)
                summary = message.get("summary", {})
                self._log(message.get("log", []))
            self._finish(summary)
        with _within(self._timeout_s):
            sys.modules["wandb"].teardown()

    def stop_service(self) -> None:
        """Wait until wandb-core has written or uploaded what it holds, so that the next client finds all of it."""
        with _within(self._timeout_s):
            with suppress(Exception, SystemExit):
                sys.modules["wandb"].teardown(exit_code=1)
            with suppress(ChildProcessError):
                while True:
                    os.wait()

    def _start(self, reply: Callable[..., None]) -> None:
        # Read when the client's service starts, before it is known whether the user has an account at all.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ["WANDB_SILENT"] = "true"
        if self._request["offline"]:
            os.environ["WANDB_MODE"] = "offline"
        with _within(self._timeout_s):
            import wandb

            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: setattr(self, "signalled", True))
            mode, logged_out = wandb.setup().settings.mode, False
            if mode == "disabled":
                reply(started={})
                return
            if mode not in ("offline", "dryrun"):
                reply(online=True)  # whatever fails from here on may still work offline
                if not wandb.login(prompt=False, verify=False):
                    mode, logged_out = "offline", True
        offline = mode in ("offline", "dryrun")

        self._folder.mkdir(parents=True, exist_ok=True)
        _take_turn(self._folder / "easydp.lock", self._timeout_s)
        earlier, users_id = _State.load(self._folder), os.environ.get("WANDB_RUN_ID")
        self._state = state = earlier or _State(users_id or secrets.token_hex(4))
        if earlier:
            # The user's choice of these is about how the run begins.
            defaults = wandb.setup().settings
            defaults.resume = defaults.resume_from = defaults.fork_from = None
        if offline:
            self._find_offline_mark()
        # `wandb sync` appends a folder recorded with `resume` to the run, and writes any other from the first row.
        self._resumes = state.mark > _NOTHING if offline else bool(earlier or users_id)

        with _within(self._timeout_s):
            # Made first, so that an id which W&B refuses is not kept.
            settings = wandb.Settings(mode=mode, console="off", program="easydp", run_id=state.id)
            if not earlier:
                state.save(self._folder)  # a start that is cut short may still have made the run on the server
            self._run = run = wandb.init(
                dir=self._request["dir"],
                project=self._request["project"],
                name=self._request["name"],
                config=self._request["config"],
                resume="allow" if self._resumes else None,
                allow_val_change=True,
                settings=settings,
            )
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            if offline:
                state.parts.append(Path(run.dir).parent.name)
                state.mark_before_part = state.mark
            else:
                self._find_online_mark()
        state.unfinished = "offline" if offline else "online"
        state.save(self._folder)
        self._retire_other_parts()
        if offline:
            reply(started={"folders": [str(self._folder / part) for part in state.parts], "logged_out": logged_out})
        else:
            reply(started={"url": run.url})

    def _find_offline_mark(self) -> None:
        state = self._state
        if state.unfinished == "offline" and state.parts:
            part = self._folder / state.parts[-1]
            with suppress(OSError, ValueError, KeyError, subprocess.SubprocessError):
                found = _read_back(part, self._timeout_s)
                if found["exit_code"] is not None:
                    state.mark = state.mark_before_part if found["step"] is None else found["step"]
                    state.unfinished = ""
                elif not any(part.glob("*.wandb.sync*")):  # no upload of it has been tried
                    # wandb-core was killed. `wandb sync` would stop at the torn file, and skip all later parts.
                    state.parts.pop()
                    state.mark, state.unfinished = state.mark_before_part, ""
            self._check_signal()
        if state.unfinished:
            # Appending would leave a gap or repeat rows, as there is no telling what the run holds.
            state.mark, state.parts = _NOTHING, []
        # `wandb clean` removes the folders that have been uploaded.
        state.parts = [part for part in state.parts if (self._folder / part).is_dir()]

    def _find_online_mark(self) -> None:
        state = self._state
        if not self._run.resumed:
            state.mark = _NOTHING
        elif state.unfinished or state.parts:
            state.mark = min(state.mark, int(self._run.summary.get("_step", _NOTHING)))
        state.parts = []

    def _retire_other_parts(self) -> None:
        """Have `wandb sync` skip the folders whose records are logged again from metrics.jsonl."""
        for file in self._folder.glob("offline-run-*/*.wandb"):
            if file.stem == f"run-{self._state.id}" and file.parent.name not in self._state.parts:
                file.with_suffix(".wandb.synced").touch()

    def _log(self, records: Iterable[dict[str, Any]]) -> None:
        new = (record for record in records if _position(record) > self._state.mark)
        while batch := list(islice(new, 1000)):
            self._check_signal()
            self._state.mark = _position(batch[-1])
            self._state.save(self._folder)  # first, as the next client can only find that W&B has less
            with _within(self._timeout_s):
                for record in batch:
                    values = {key: value for key, value in record.items() if key != "train/rows"}
                    self._run.log(values, step=_position(record), commit=True)

    def _finish(self, summary: dict[str, Any]) -> None:
        self._check_signal()
        with _within(self._timeout_s):
            # A resumed run keeps its summary, with the error of the launch before.
            self._run.summary.update({"error": None} | summary if self._resumes else summary)
            self._run.finish(exit_code=0 if summary.get("status") == "finished" else 1)
        self._check_signal()
        self._state.unfinished = ""
        self._state.save(self._folder)

    def _check_signal(self) -> None:
        if self.signalled:
            raise _SignalledError


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def _take_turn(path: Path, seconds: float) -> None:
    """Wait for the folder's previous client to end. The lock is held until this process ends."""
    lock, deadline = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.05)
        except OSError:
            return  # some network file systems have no locks
    print(f"Going on without {path}, which an earlier client still holds.", file=sys.stderr)


def _read_back(part: Path, seconds: float) -> dict[str, Any]:
    """What an offline folder really holds: its last position as "step", and an "exit_code" if it was closed."""
    command = [sys.executable, "-P", "-m", "wandb", "leet", "summary", str(part)]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=seconds))


def _read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n"):
                break  # cut short, or still being written
            try:
                record = json.loads(line)
            except ValueError:
                continue
            yield {key: math.nan if value is None else value for key, value in record.items()}


def main() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    replies = os.dup(1)
    os.dup2(2, 1)  # whatever the client prints goes to the log file

    def reply(**message: Any) -> None:
        with suppress(BrokenPipeError):  # the rank was killed, and what it has sent is still worth logging
            os.write(replies, json.dumps(message).encode() + b"\n")

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    status, session = 1, None
    try:
        session = _Session(json.loads(sys.stdin.readline()))
        session.serve(reply)
        status = 0
    except Exception as error:
        time.sleep(0.1)  # a job's processes are signalled one by one, and wandb-core may have been first
        if session and session.signalled:
            session.stop_service()
            status = REPLACE_ME
        else:
            traceback.print_exc()
            reply(error=str(error).strip().partition("\n")[0][:200] or type(error).__name__)
    finally:
        os._exit(status)  # the client's exit hooks would wait for the very service that failed


if __name__ == "__main__":
    main()
