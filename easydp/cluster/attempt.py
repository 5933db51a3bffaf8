"""Watches one start of the ranks to its end: passes a stop on, ends a stall, and clears up after a failure."""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from easydp.cluster import frames, stalls
from easydp.cluster.agent import Agent
from easydp.cluster.board import Life, Mark, Phase, Progress
from easydp.cluster.failures import Ending, Kind, how_it_died, log_path
from easydp.cluster.signals import STACK_SIGNAL
from easydp.cluster.stalls import Limits, Stall, StallWatch

POLL_SECONDS = 0.05
_LONGEST_TICK = 0.5  # a longer gap means that the launcher was suspended, perhaps with all its ranks
_SECONDS_FOR_STACKS = 0.3
_SECONDS_TO_CLOSE = 60  # for a rank that has raised to complete a save and close the loggers
_SECONDS_TO_NOTICE = 1  # for the others to find that a rank is gone. Under NCCL they never do
_SECONDS_TO_FOLLOW = 10  # for those that did
_SECONDS_AFTER_STALL = 2
_SECONDS_AFTER_KILL = 5  # a rank inside a driver may not die at all


@dataclass
class Outcome:
    failure: Ending | None = None
    interrupted: bool = False
    at_once: bool = False  # the ranks were given no time to save


class Attempt:
    """`signals` grows as the launcher gets them, and `say` prints a line for the user."""

    def __init__(
        self, agent: Agent, board: list[Progress], folder: Path, signals: list[int], say: Callable[[str], None]
    ) -> None:
        self._agent, self._board, self._folder, self._signals, self._say = agent, board, folder, signals, say
        self._clock = 0.0
        self._gone: dict[int, float] = {}  # with the time of day
        self._killed: set[int] = set()
        self._signals_seen = 0
        self._outcome = Outcome()
        self._deadlines: dict[Life, float] = {}  # from when a rank that is RUNNING, or ENDING, is killed

    def watch(self, limits: Limits) -> Outcome:
        watch, before = StallWatch(len(self._board), limits), time.monotonic()
        on_ctrl_z = signal.signal(signal.SIGTSTP, lambda *_: self._suspend())
        try:
            while not self._agent.ended(POLL_SECONDS):
                now = time.monotonic()
                seconds, before = min(now - before, _LONGEST_TICK), now
                self._clock += seconds
                if self._clock > self._deadlines.get(Life.ENDING, self._clock) + _SECONDS_AFTER_KILL:
                    break
                if self._agent.pids and (marks := self._living()):
                    self._look(marks, watch, seconds)
        finally:
            signal.signal(signal.SIGTSTP, on_ctrl_z)
            self._kill(self._living())
        return self._conclude()

    def _look(self, marks: dict[int, Mark], watch: StallWatch, seconds: float) -> None:
        if len(self._signals) > self._signals_seen:
            self._stop(marks)
        if any(self._board[rank].now.life < Life.FINISHED for rank in self._gone):
            self._limit(_SECONDS_TO_NOTICE, _SECONDS_TO_FOLLOW)
        elif any(self._board[rank].failure for rank in marks):
            self._limit(_SECONDS_TO_CLOSE, _SECONDS_TO_CLOSE)
        frozen = [rank for rank in marks if _is_frozen(self._agent.pids[rank])]
        if self._deadlines:
            closing = {rank for rank, mark in marks.items() if mark.life != Life.RUNNING and rank not in frozen}
            self._kill(
                r for r in marks if self._clock >= self._deadlines[Life.ENDING if r in closing else Life.RUNNING]
            )
        elif stall := watch.look(marks, frozen, seconds):
            self._end_stall(stall, marks)

    def _suspend(self) -> None:
        """The ranks have sessions of their own, which the terminal's signal does not reach."""
        ranks = self._agent.pids.keys() - self._gone.keys()
        self._send(ranks, signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self._send(ranks, signal.SIGCONT)

    def _limit(self, running: float, ending: float) -> None:
        for life, seconds in ((Life.RUNNING, running), (Life.ENDING, ending)):
            self._deadlines[life] = min(self._deadlines.get(life, float("inf")), self._clock + seconds)

    def _stop(self, marks: dict[int, Mark]) -> None:
        """Signals within one poll count as one, as `timeout` sends one to the process and one to its group."""
        new, self._signals_seen = self._signals[self._signals_seen :], len(self._signals)
        again = len(new) < len(self._signals)
        starting = any(mark.phase == Phase.START_UP and mark.life == Life.RUNNING for mark in marks.values())
        if starting or (again and signal.SIGINT in new):
            self._outcome.interrupted, self._outcome.at_once = True, not starting
            self._limit(0, 0)
        elif not again:
            self._say(f"{signal.Signals(new[0]).name}: stopping after this step. Ctrl-C now stops at once.")
            self._send(marks, signal.SIGTERM)

    def _end_stall(self, stall: Stall, marks: dict[int, Mark]) -> None:
        threads = self._stacks(marks, stall.suspects if stall.frozen else [])
        behind = stalls.culprits(stall, marks, threads)
        rank, mark = behind[0], marks[behind[0]]
        self._kill(behind)
        self._limit(_SECONDS_TO_NOTICE, _SECONDS_AFTER_STALL)
        brief = f"stalled {mark if mark.life == Life.RUNNING else 'while it was ending'}"
        headline = f"Rank {rank} {brief}, with no progress within {stall.setting} s:"
        self._say("\n".join([headline, *stalls.describe(stall, behind, marks, threads)]))
        text = f"{brief}, and was killed. If it was only slow, raise {stall.setting.partition('=')[0]}."
        self._outcome.failure = Ending(Kind.RAISED, time.time(), rank, text, mark.step, f"stall {mark.position}", brief)

    def _stacks(self, marks: dict[int, Mark], frozen: list[int]) -> dict[int, list[frames.Stack]]:
        """Each rank writes them to its log. A frozen one has to run for that moment."""
        logs = {rank: log_path(self._folder, rank) for rank in marks}
        starts = {rank: _size(log) for rank, log in logs.items()}
        asked = [rank for rank, mark in marks.items() if mark.count]  # before its first mark the signal would kill it
        self._send(asked, STACK_SIGNAL)
        self._send(frozen, signal.SIGCONT)
        deadline = time.monotonic() + _SECONDS_FOR_STACKS
        while time.monotonic() < deadline and any(_size(logs[rank]) == starts[rank] for rank in asked):
            time.sleep(0.01)
        time.sleep(POLL_SECONDS)  # for the rest of what they have begun to write
        return {rank: frames.threads_in(_text(log, starts[rank])) for rank, log in logs.items()}

    def _conclude(self) -> Outcome:
        outcome, lives = self._outcome, [progress.now.life for progress in self._board]
        if min(lives) >= Life.FINISHED:  # whatever befell a rank on its way out, its work was done
            return Outcome(interrupted=Life.INTERRUPTED in lives)
        if not outcome.failure and not outcome.interrupted:
            self._agent.check()
            outcome.failure = min(self._ending(rank) for rank in range(len(lives)) if lives[rank] < Life.FINISHED)
            outcome.interrupted = outcome.failure.kind == Kind.STOPPED
        return outcome

    def _ending(self, rank: int) -> Ending:
        if failure := self._board[rank].failure:
            return failure
        mark, code = self._board[rank].now, self._agent.exit_codes.get(rank, 0)
        brief = f"{how_it_died(code)} {mark}"
        crash = _text(log_path(self._folder, rank), -(2**16)).rpartition("Fatal Python error")[2] if code < 0 else ""
        crashed = code in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)
        stack = frames.threads_in("Current thread" + crash.partition("Current thread")[2])[:1] if crashed else []
        text = "\n".join([f"{brief}:", *frames.show(stack[0])]) if stack and stack[0] else f"{brief}."
        # SIGTERM is how the agent ends the others, and one that has only just started dies of it.
        kind = Kind.LOST_PEER if rank in self._killed else Kind.STOPPED if code == -signal.SIGTERM else Kind.DIED
        return Ending(kind, self._gone.get(rank, time.time()), rank, text, mark.step, how_it_died(code), brief)

    def _living(self) -> dict[int, Mark]:
        for rank, pid in self._agent.pids.items():
            if rank not in self._gone and _has_exited(pid):
                self._gone[rank] = time.time()
                _signal_group(pid, signal.SIGKILL)  # its data workers
        return {rank: self._board[rank].now for rank in self._agent.pids if rank not in self._gone}

    def _send(self, ranks: Iterable[int], number: int) -> None:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(self._agent.pids[rank], number)

    def _kill(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._killed.add(rank)
            _signal_group(self._agent.pids[rank], signal.SIGKILL)


def _signal_group(pid: int, number: int) -> None:
    """The agent makes each rank the leader of a group."""
    with suppress(ProcessLookupError, PermissionError):  # macOS says the second of an empty group
        os.killpg(pid, number)


def _has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        return _state(pid) == "Z"  # the agent may be busy waiting for another
    except ProcessLookupError:
        return True


def _is_frozen(pid: int) -> bool:
    return _state(pid) == "T"


def _state(pid: int) -> str | None:
    """On Linux."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _text(path: Path, start: int) -> str:
    """From that byte on. A negative one counts from the end."""
    try:
        with path.open("rb") as file:
            file.seek(max(_size(path) + start, 0) if start < 0 else start)
            return file.read().decode(errors="replace")
    except OSError:
        return ""
