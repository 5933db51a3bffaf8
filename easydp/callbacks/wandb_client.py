"""The W&B client, as a process of its own: it can hang, crash or print without a rank noticing.

Run as a script by `WandbLogger`, and speaks JSON lines with it:

    in    the run's settings    {"log": records} ...    {"summary": summary}
    out   {"online": ...}    {"started": ...}    or at any point {"error": ...}

An alarm ends the process when a call takes too long, so it also ends if its rank was killed.
"""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def _start(request: dict[str, Any], reply: Callable[..., None]) -> Any:
    # Read when the client's service starts, before it is known whether the user has an account at all.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ["WANDB_SILENT"] = "true"
    if request["offline"]:
        os.environ["WANDB_MODE"] = "offline"
    import wandb

    mode, logged_out = wandb.setup().settings.mode, False
    if mode not in ("offline", "dryrun", "disabled"):
        reply(online=True)  # whatever fails from here on may still work offline
        if not wandb.login(prompt=False, verify=False):
            mode, logged_out = "offline", True
    run = wandb.init(
        dir=request["dir"],
        project=request["project"],
        name=request["name"],
        config=request["config"],
        settings=wandb.Settings(mode=mode, console="off", program="easydp"),
    )
    # W&B's own step must rise with every call, while a step has a training and an evaluation record.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    if run.disabled:
        reply(started={})
    elif run.offline:
        reply(started={"folder": str(Path(run.dir).parent), "logged_out": logged_out})
    else:
        reply(started={"url": run.url})
    return run


def _serve(reply: Callable[..., None]) -> None:
    request = json.loads(sys.stdin.readline())
    with _within(request["timeout_s"]):
        run = _start(request, reply)
    summary = {}
    for line in sys.stdin:
        if not line.endswith("\n"):
            break  # the rank was killed as it wrote
        message = json.loads(line)
        summary = message.get("summary", {})
        with _within(request["timeout_s"]):
            for record in message.get("log", []):
                run.log(record)
    with _within(request["timeout_s"]):
        run.summary.update(summary)
        run.finish(exit_code=0 if summary.get("status") == "finished" else 1)
        sys.modules["wandb"].teardown()


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # whatever the client prints goes to the log file

    def reply(**message: Any) -> None:
        os.write(replies, json.dumps(message).encode() + b"\n")

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    status = 1
    try:
        _serve(reply)
        status = 0
    except Exception as error:
        traceback.print_exc()
        reply(error=str(error).strip().partition("\n")[0][:200] or type(error).__name__)
    finally:
        os._exit(status)  # the client's exit hooks would wait for the very service that failed


if __name__ == "__main__":
    main()
