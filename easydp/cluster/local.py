"""Ranks on this machine, started and watched by torchrun's elastic agent."""

import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from easydp.cluster.failures import RunFailed, root_cause
from easydp.cluster.loopback import LOOPBACK, default_environment, loopback_store
from easydp.config_file import load_config
from easydp.fast.cpu import environment as allocator_environment
from easydp.memory import exhausted
from easydp.memory.hardware import MAPPED_ALLOCATOR
from easydp.memory.plan import Plan

AGENT_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
SHOW_CURSOR = "\x1b[?25h"


def run_ranks(folder: Path, device_type: str, nproc: int, cpu_tuning: bool, mapped: bool = False) -> None:
    """Run `nproc` ranks on the config in `folder` to their end. Raises `RunFailed` unless all succeed."""
    with (
        _environment(_rank_environment(folder, device_type, nproc, cpu_tuning, mapped)),
        _signal_handlers_restored(),
        _stderr_to(folder / "logs" / "launcher.log"),
        TemporaryDirectory(prefix="easydp-agent-") as scratch,
    ):
        store, largest_before = loopback_store(), _largest_child()
        agent = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            run_id="easydp",
            rdzv_backend="static",
            rdzv_endpoint=f"{LOOPBACK}:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr=LOOPBACK,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )
        try:
            elastic_launch(agent, sys.executable)("-u", "-m", "easydp.worker")
        except SignalException as stop:
            _tidy_terminal()
            report = f"Interrupted by {stop.sigval.name}. The run so far is in {folder}"
            raise RunFailed(report, 128 + stop.sigval, interrupted=True) from None
        except ChildFailedError as error:
            _tidy_terminal()
            exits = {rank: (end.exitcode, float(end.timestamp)) for rank, end in error.failures.items()}
            raise root_cause(folder, nproc, exits, _memory_report(folder, device_type, largest_before)) from None
        finally:
            del store


def _largest_child() -> int:
    """The peak resident size of any process that this one has started and seen end."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_report(folder: Path, device_type: str, largest_before: int) -> str | None:
    """A GPU that runs out raises an error, so a rank that was killed on one lacked the host's memory."""
    if device_type != "cpu" or (plan := Plan.load(folder / "plan.json")) is None:
        return None
    used = {"total": _largest_child()} if _largest_child() > largest_before else {}
    return exhausted.compare(plan, used, load_config(folder / "config.yaml"))


def _rank_environment(folder: Path, device_type: str, nproc: int, cpu_tuning: bool, mapped: bool) -> dict[str, str]:
    defaults = default_environment(nproc)
    if device_type == "cpu" and (mapped or cpu_tuning):
        defaults |= MAPPED_ALLOCATOR if mapped else allocator_environment()
    # The folder is not an argument, because the agent expands `$` in those.
    return {**defaults, **os.environ, "EASYDP_RUN_DIR": str(folder), "EASYDP_LAUNCHER_PID": str(os.getpid())}


def _tidy_terminal() -> None:
    """A rank that is killed under its progress bar leaves the cursor hidden, in the middle of a line."""
    if sys.stdout.isatty():
        with suppress(OSError):  # after SIGHUP the terminal is gone
            print(SHOW_CURSOR, flush=True)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Ranks inherit the launcher's environment, and the next job of a sweep must not inherit this one's."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _signal_handlers_restored() -> Iterator[None]:
    """The agent installs handlers of its own and leaves them in place."""
    before = {number: signal.getsignal(number) for number in AGENT_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    """Keep the agent's warnings, from Python and from C++, off the terminal."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with path.open("a") as log:
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(terminal, 2)
        os.close(terminal)
