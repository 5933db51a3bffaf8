"""Why a run ended early: what a rank writes down as it fails, and how the launcher picks the root cause.

One failure brings the other ranks down too, with a lost connection or the launcher's SIGTERM. Those are
reported only when nothing better is known.
"""

import json
import re
import signal
import time
import traceback
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from easydp.errors import UsageError

SHOWN_FRAMES = 4
SHOWN_MESSAGE_LINES = 8
LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|communicator was aborted")


class RunFailed(Exception):
    """The ranks did not finish. The message is the whole report for the user."""

    def __init__(self, report: str, exit_status: int = 1, interrupted: bool = False) -> None:
        super().__init__(report)
        self.exit_status = exit_status
        self.interrupted = interrupted


class RankFailed(RuntimeError):
    """A rank of `easydp.spawn` died, or raised an error that cannot be raised again in the caller."""


class Kind(IntEnum):
    """How a rank ended, from the likeliest root cause to the least."""

    RAISED = 0
    DIED = 1
    STOPPED = 2
    LOST_PEER = 3


@dataclass(frozen=True, order=True)
class Ending:
    """The end of one rank. The smallest of a run's endings is its root cause."""

    kind: int
    time: float
    rank: int
    text: str


def log_path(folder: Path, rank: int) -> Path:
    """Where a rank's output goes."""
    return folder / "logs" / f"rank-{rank}.log"


def kind_of(error: BaseException) -> Kind:
    if isinstance(error, KeyboardInterrupt):
        return Kind.STOPPED
    return Kind.LOST_PEER if isinstance(error, RuntimeError) and LOST_PEER.search(str(error)) else Kind.RAISED


def death(code: int, to_save_memory: str) -> str:
    """What to say of a rank that left nothing but its exit code."""
    if code >= 0:
        return f"exited with status {code}."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if code == -signal.SIGKILL:
        return f"was killed by {name}. If memory ran out, {to_save_memory}."
    return f"was killed by {name}."


def record_error(folder: Path, rank: int, error: BaseException, memory_report: str | None = None) -> None:
    """In a rank: leave a short account of `error` for the launcher."""
    kind = kind_of(error)
    if kind == Kind.STOPPED:
        text = "was told to stop by a signal."
    elif memory_report:
        text = f"ran out of memory:\n{last_frames(error)}\n{memory_report}"
    elif isinstance(error, UsageError):
        text = f"failed: {error}"
    else:
        text = f"failed:\n{last_frames(error)}"
    _record_path(folder, rank).write_text(json.dumps(asdict(Ending(kind, time.time(), rank, text))))


def root_cause(
    folder: Path, world_size: int, exits: dict[int, tuple[int, float]], memory_report: str | None = None
) -> RunFailed:
    """In the launcher: the report, given the exit code and time of each rank that was seen to fail.

    `memory_report` is shown for a rank that was killed, as the kernel does when memory runs out.
    """
    endings = []
    for rank in range(world_size):
        try:
            endings.append(Ending(**json.loads(_record_path(folder, rank).read_text())))
        except (OSError, ValueError):
            if rank in exits:
                code, when = exits[rank]
                # SIGTERM is how the launcher ends the survivors, and one that is still starting dies of it.
                kind = Kind.STOPPED if code == -signal.SIGTERM else Kind.DIED
                text = death(code, "lower train.micro_batch_size or launch.nproc")
                killed = memory_report and code == -signal.SIGKILL
                endings.append(Ending(kind, when, rank, f"{text}\n{memory_report}" if killed else text))
    first = min(endings)
    report = f"Rank {first.rank} {first.text}\nIts log: {log_path(folder, first.rank)}"
    if first.kind == Kind.STOPPED:
        return RunFailed(report, 128 + signal.SIGTERM, interrupted=True)
    return RunFailed(report)


def _record_path(folder: Path, rank: int) -> Path:
    return log_path(folder, rank).with_suffix(".error.json")


def last_frames(error: BaseException, hidden: tuple[str, ...] = ()) -> str:
    """`hidden` holds the starts of the paths of files to leave out."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(hidden)]
    # torch's own frames, such as Module.__call__, would crowd out the line that made the call.
    callers = [frame for frame in frames[:-1] if "torch" not in Path(frame.filename).parts[:-1]]
    lines = [
        f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
        for frame in (callers + frames[-1:])[-SHOWN_FRAMES:]
    ]
    message = "".join(traceback.format_exception_only(error)).splitlines()
    return "\n".join(lines + message[:SHOWN_MESSAGE_LINES])
